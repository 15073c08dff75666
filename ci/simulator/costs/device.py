"""What the Triton kernels execute: launches, instructions, bytes and cache lines."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import lanewise_kernels.torch as lw
from ci.simulator.costs.calls import Call, indices, values
from ci.simulator.library import configured
from ci.simulator.triton_driver import ExecutedLaunch, executed_launches

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def measure() -> dict[str, Any]:
    small, small_sorts = _index_add(4096, 2000, 64)
    (keys, *sums), _ = _index_add(20_000, 4000, 64)
    table_bytes = 4 * 20_000 * 64
    figures = {
        "launches-small-scatter": len(small),
        "sorts-small-scatter": small_sorts,
        "instructions-small-scatter": _instructions(small),
        "instructions-sorted-scatter": _instructions([keys, *sums]),
        "lines-keys": _line_ratio(keys),
        "stores-embedding-gradient": _embedding_gradient(8192, 20_000, 64) / table_bytes,
    }
    for name, scores in {
        "few-classes": values(50_000, 10),
        "few-classes-bf16": values(50_000, 10, dtype=torch.bfloat16),
        "spatial": values(2, 21, 96, 96),
        "vocabulary-bf16": values(16, 50_257, dtype=torch.bfloat16),
    }.items():
        launches = _cross_entropy(scores)
        passes = [launch for launch in launches if launch.counts.bytes_loaded >= scores.nbytes]
        figures[f"lines-{name}"] = max(map(_line_ratio, passes))
        figures[f"instructions-{name}"] = _instructions(launches)
    return figures


def _instructions(launches: list[ExecutedLaunch]) -> float:
    return sum(launch.counts.instructions for launch in launches)


def _line_ratio(launch: ExecutedLaunch) -> float:
    return launch.counts.line_bytes / (launch.counts.bytes_loaded + launch.counts.bytes_stored)


def _run(call: Call, exact: Tensor) -> tuple[list[ExecutedLaunch], list[Any]]:
    """Our launches and torch's operators, for a call whose result must be right."""
    with (
        lw.use_backend("triton"),
        configured(count_lines=True),
        executed_launches() as launches,
        torch.autograd.profiler.profile(record_shapes=True) as profile,
    ):
        result = call()
    error = float((result - exact).abs().max() / exact.abs().max())
    if not error <= TOLERANCES[result.dtype]:
        raise AssertionError(f"a result is wrong by {error:.1e}, so its costs mean nothing")
    return launches, list(profile.function_events)


def _index_add(count: int, rows: int, width: int) -> tuple[list[ExecutedLaunch], int]:
    dest, index, source = values(rows, width), indices(rows, count), values(count, width)
    exact = dest.double().index_add(0, index, source.double())
    launches, operators = _run(lambda: lw.index_add_(dest, 0, index, source), exact)
    return launches, sum(operator.name == "aten::sort" for operator in operators)


def _embedding_gradient(count: int, rows: int, width: int) -> int:
    """The bytes stored, by our kernels and by any fill of the table that torch is asked for."""
    upstream, index = values(count, width), indices(rows, count)
    backward = torch.ops.aten.embedding_dense_backward.default
    exact = backward(upstream.double(), index, rows, -1, False)
    with lw.enabled(only="embedding"):
        launches, operators = _run(lambda: backward(upstream, index, rows, -1, False), exact)
    fills = [operator for operator in operators if operator.name == "aten::zero_"]
    filled = sum(torch.Size(fill.input_shapes[0]).numel() for fill in fills) * upstream.itemsize
    return int(filled + sum(launch.counts.bytes_stored for launch in launches))


def _cross_entropy(scores: Tensor) -> list[ExecutedLaunch]:
    target = indices(scores.shape[1], scores.shape[0], *scores.shape[2:])

    def gradient(loss: Any, at: Tensor) -> Tensor:
        at = at.detach().requires_grad_()
        return torch.autograd.grad(loss(at, target), at)[0]

    exact = gradient(F.cross_entropy, scores.double())
    return _run(lambda: gradient(lw.cross_entropy, scores), exact)[0]
