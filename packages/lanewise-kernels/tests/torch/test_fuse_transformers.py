"""lw.fuse on Hugging Face's causal language models."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernel_testing import counted
from torch.testing import assert_close

import lanewise_kernels.torch as lw

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 61,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def batch():
    tokens = torch.randint(3, 61, (2, 9), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 3 == 0, -100)}


def step(model, **extra):
    torch.manual_seed(0)
    model.zero_grad()
    loss = model(**batch(), **extra)[0]
    loss.backward()
    return loss, {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "settings", "extra"),
    [
        ("gpt2", {}, {}),
        ("llama", {}, {"num_items_in_batch": torch.tensor(23)}),
        ("llama", {"tie_word_embeddings": True}, {"return_dict": False}),
        ("llama", {}, {"shift_labels": torch.arange(18).view(2, 9), "num_items_in_batch": 5}),
        ("phi", {}, {}),  # Its head has a bias.
        ("gemma2", {"final_logit_softcapping": 0.5}, {}),
        ("mixtral", {"num_local_experts": 2, "output_router_logits": True}, {}),
    ],
)
def test_the_loss_and_gradients_are_the_models_own(kind, settings, extra):
    model, stock = make(kind, **settings), make(kind, **settings)
    random = torch.get_rng_state()
    fused = lw.fuse(model)
    assert (list(fused.changed), fused.left) == ([""], {})
    assert torch.equal(random, torch.get_rng_state())
    with counted("linear_cross_entropy") as calls:
        assert_close(step(model, **extra), step(stock, **extra))
    assert calls == {"cpu": 1}


@pytest.mark.parametrize(
    ("kind", "settings", "why"),
    [
        ("cohere", {"logit_scale": 0.25}, "something else to its logits (mul)"),
        ("granite", {"logits_scaling": 4.0}, "something else to its logits (div)"),
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2}, "in its own way"),
    ],
)
def test_a_model_that_needs_its_logits_is_left_alone(kind, settings, why):
    model = make(kind, **settings)
    fused = lw.fuse(model)
    assert (fused.changed, why in fused.left[""]) == ({}, True), fused
    assert model(**batch()).logits.shape == (2, 9, 61)


def test_a_second_use_of_the_logits_in_training_is_seen():
    class WithZLoss(transformers.LlamaForCausalLM):
        def forward(self, **arguments):
            output = super().forward(**arguments)
            if self.training:
                output.loss = output.loss + output.logits.logsumexp(-1).mean()
            return output

    assert "logsumexp" in lw.fuse(WithZLoss(make("llama").config).eval()).left[""]


def test_evaluation_generation_saving_and_copying_are_as_before(tmp_path):
    model, stock = make("llama"), make("llama")
    assert lw.fuse(model) == lw.fuse(model)
    assert model(**batch()).logits is None
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with counted("linear_cross_entropy") as calls:
            assert_close(step(twin), step(stock))
        assert calls == {"cpu": 1}
    prompt = batch()["input_ids"]
    assert torch.equal(model(prompt).logits, stock(prompt).logits)
    assert torch.equal(model.eval()(**batch()).logits, stock.eval()(**batch()).logits)
    assert torch.equal(*(each.generate(prompt, max_new_tokens=3) for each in (model, stock)))
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["architectures"] == ["LlamaForCausalLM"]
    assert_close(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())


def test_a_head_that_changes_after_fuse_is_honoured():
    model, stock = make("llama"), make("llama")
    lw.fuse(model)
    for each in (model, stock):
        each.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 2)
    with counted("linear_cross_entropy") as calls:
        assert_close(step(model), step(stock))
    assert calls == {"stock": 1}


def test_it_compiles_and_a_half_precision_model_has_a_float32_loss():
    model, stock = make("llama").bfloat16(), make("llama").bfloat16()
    lw.fuse(model)
    with counted("linear_cross_entropy") as calls:
        loss = torch.compile(model, backend="aot_eager", fullgraph=True)(**batch()).loss
    assert_close(loss, stock(**batch()).loss, rtol=1e-2, atol=0)
    assert calls == {"cpu": 1}


def test_trainer_has_stocks_loss_curve_with_gradient_accumulation(tmp_path):
    pytest.importorskip("accelerate")
    tokens = torch.randint(3, 61, (16, 9))
    data = [
        {"input_ids": row, "labels": row.masked_fill(row < 3 * i, -100)}
        for i, row in enumerate(tokens)
    ]

    def curve(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            learning_rate=0.02,
            logging_steps=1,
            num_train_epochs=2,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    model = make("llama")
    lw.fuse(model)
    with counted("linear_cross_entropy") as calls:
        ours = curve(model)
    assert ours == pytest.approx(curve(make("llama")), rel=1e-3)
    assert (calls, ours[-1] < ours[0]) == ({"cpu": 16}, True)


def test_ddp_and_fsdp2(tmp_path):
    command = [sys.executable, Path(__file__).with_name("fused_rank.py"), (tmp_path / "r").as_uri()]
    ranks = [
        subprocess.Popen(
            [*command, str(rank)],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        printed = [rank.communicate(timeout=300)[0].split() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert printed == [["ddp:cpu", "fsdp:cpu", "fsdp-head-apart:stock"]] * 2
