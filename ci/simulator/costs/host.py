"""The host's time for a call, which is what is left under ``--no-execute``."""

import statistics
import time
from typing import Any

import torch
import torch.nn.functional as F

import lanewise_kernels.torch as lw
from ci.simulator.costs.calls import Call, embedding_gradient, index_add, loss_with_backward, values

ROUNDS, CALLS_PER_ROUND = 15, 40
HALF = torch.bfloat16


def measure() -> dict[str, Any]:
    """Seconds in each round, beside those of stock's smallest loss on the CPU in the same round."""
    torch.set_num_threads(1)
    unit = _stock_unit()
    # Small tensors that take the plans of large ones, since a GPU's allocator maps no fresh pages.
    calls = {
        "host-index-add": index_add(512, 64, 64, HALF),
        "host-sorted-index-add": index_add(16_384, 1000, 8),
        "host-embedding-gradient": embedding_gradient(16_384, 1000, 8),
        "host-nll": loss_with_backward(lw.nll_loss, values(8192, 2)),
        "host-cross-entropy": loss_with_backward(lw.cross_entropy, values(16, 1000, dtype=HALF)),
    }
    times: dict[str, Any] = {name: {"ours": [], "unit": []} for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            times[name]["unit"].append(_median_seconds(unit))
            with lw.use_backend("triton"), lw.enabled(only="embedding"):
                times[name]["ours"].append(_median_seconds(call))
    return times


def _stock_unit() -> Call:
    scores, target = torch.zeros(2, 2, requires_grad=True), torch.zeros(2, dtype=torch.int64)
    upstream = torch.ones(())
    return lambda: torch.autograd.grad(F.cross_entropy(scores, target), scores, upstream)[0]


def _median_seconds(call: Call) -> float:
    seconds = []
    for _ in range(CALLS_PER_ROUND):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
