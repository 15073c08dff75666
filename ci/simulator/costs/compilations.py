"""How many kernels a loop of changing sizes compiles. It runs under ``--no-execute``."""

import random
from collections.abc import Callable
from typing import Any

import torch
from triton import knobs

import lanewise_kernels.torch as lw
from ci.simulator.costs.calls import Call, embedding_gradient, index_add, loss_with_backward, values

CHANGING_CALLS = 1500


def measure() -> dict[str, int]:
    """The distinct kernels that each loop launches, all of which a cold process would compile."""
    torch.set_num_threads(1)
    size = random.Random(0).randint

    def cross_entropy(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Call:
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
