"""One of two ranks of test_fuse_transformers.py: a fused model's gradients are the plain one's."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import lanewise_kernels.torch as lw

rank = int(sys.argv[2])
dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
sizes = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def gradients(way, fuse):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=61, **sizes)).train()
    if fuse:
        lw.fuse(model)
    if way == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for part in (*model.model.layers, *[model.lm_head] * ("apart" in way), model):
            fully_shard(part, mesh=mesh)
    for step in range(2):
        tokens = (torch.arange(18).view(2, 9) + rank + step) % 61
        model(tokens, labels=tokens).loss.backward()
    return [p.grad if way == "ddp" else p.grad.full_tensor() for p in model.parameters()]


for way in ("ddp", "fsdp", "fsdp-head-apart"):
    before = lw.stats().get("linear_cross_entropy", {})
    torch.testing.assert_close(gradients(way, True), gradients(way, False))
    for where, calls in lw.stats()["linear_cross_entropy"].items():
        if calls > before.get(where, 0):
            print(f"{way}:{where}")
dist.destroy_process_group()
