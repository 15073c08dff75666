"""The host's work, which is what is left under ``--no-execute``: its time, and its compilations."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from triton import knobs

import lanewise_kernels.torch as lw
from ci.simulator.costs.calls import Call, embedding_gradient, index_add, loss_with_backward, values

ROUNDS, CALLS_PER_ROUND, CHANGING_CALLS = 15, 40, 1500
HALF = torch.bfloat16


def measure() -> dict[str, Any]:
    torch.set_num_threads(1)
    return {**host_times(), **compilations()}


def host_times() -> dict[str, Any]:
    """Seconds in each round, beside those of stock's smallest loss on the CPU in the same round."""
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


def compilations() -> dict[str, int]:
    """The distinct kernels that each loop launches, all of which a cold process would compile."""
    size = random.Random(0).randint

    def cross_entropy(*shape: int, dtype: torch.dtype = HALF) -> Call:
        return loss_with_backward(lw.cross_entropy, values(*shape, dtype=dtype))

    def graph() -> Call:
        nodes = size(1, 1000) * size(1, 100)
        return index_add(10 * nodes, nodes, 128)

    loops: dict[str, Callable[[], Call]] = {
        "embedding": lambda: embedding_gradient(8 * size(16, 2048), 50_257, 768),
        "graph": graph,
        "language-model": lambda: cross_entropy(size(1, 4) * size(16, 2048), 50_257),
        "contrastive": lambda: cross_entropy(*[size(2, 2048)] * 2),
        "segmentation": lambda: cross_entropy(size(1, 8), 21, size(200, 520), size(200, 520)),
        "nll": lambda: loss_with_backward(lw.nll_loss, values(size(1, 20_000), 1000)),
    }
    return {f"compilations-{name}": _distinct_kernels(draw) for name, draw in loops.items()}


def _distinct_kernels(draw_call: Callable[[], Call]) -> int:
    functions = set()

    def note(launch: Any) -> None:
        functions.add(launch.get()["function"])

    knobs.runtime.launch_enter_hook.add(note)
    try:
        with lw.use_backend("triton"), lw.enabled(only="embedding"):
            for _ in range(CHANGING_CALLS):
                draw_call()()
    finally:
        knobs.runtime.launch_enter_hook.remove(note)
    return len(functions)
