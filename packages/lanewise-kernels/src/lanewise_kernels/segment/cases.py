"""The segment kernels' launch cases: see ``lanewise_kernels.gpu.cases``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lanewise_kernels.gpu.cases import LaunchCase
from lanewise_kernels.gpu.launch import Launch
from lanewise_kernels.segment import gpu
from lanewise_kernels.segment.segments import Segments


class _Graph(NamedTuple):
    x: Tensor
    messages: Tensor
    weight: Tensor
    source: Segments
    target: Segments


_Step = Callable[[_Graph], Sequence[Tensor]]


def _gather_sum(graph: _Graph) -> Sequence[Tensor]:
    x, _, weight, source, target = graph
    result, _ = gpu.reduce(x, target, "sum", gather=source.keys, weight=weight)
    return result, gpu.dots(x, source.keys, target, result, weight.shape[1])


def _gather_max(graph: _Graph) -> Sequence[Tensor]:
    x, _, _, source, target = graph
    result, ties = gpu.reduce(x, target, "max", gather=source.keys, tally="ties")
    assert ties is not None
    return result, gpu.reduce_winners(x, source, target.keys, ties.float(), result)


def _max(graph: _Graph) -> Sequence[Tensor]:
    result, ties = gpu.reduce(graph.messages, graph.target, "max", tally="ties")
    assert ties is not None
    return result, gpu.spread(
        ties.float(), graph.target.keys, values=graph.messages, extremes=result
    )


def _softmax(graph: _Graph) -> Sequence[Tensor]:
    output = gpu.softmax(graph.messages, graph.target)
    return output, gpu.softmax_backward(output, graph.messages, graph.target)


_STEPS: list[tuple[str, _Step, int, torch.dtype]] = [
    ("gather-sum", _gather_sum, 128, torch.float32),
    ("gather-max-bf16", _gather_max, 128, torch.bfloat16),
    ("segment-max", _max, 64, torch.float32),
    ("segment-softmax", _softmax, 8, torch.float32),
]


def benchmark_cases() -> list[LaunchCase]:
    """Each forward with the kernels of its backward, on the benchmarks' graph."""
    return [_case(170_000, 1_200_000, *step) for step in _STEPS]


def small_cases() -> list[LaunchCase]:
    return [_case(70, 300, *step) for step in _STEPS]


def _case(
    nodes: int, edges: int, name: str, step: _Step, width: int, dtype: torch.dtype
) -> LaunchCase:
    return LaunchCase(
        name,
        lambda device: partial(step, _graph(nodes, edges, width, dtype, device)),
        main_kernels=("reduce_segments",),
        bytes_read=edges * width * dtype.itemsize,
        wide_rows=width >= 64,
        rows_summed=_most_rows,
    )


def _most_rows(launch: Launch) -> int | None:
    arguments = launch.arguments
    if launch.name != "reduce_segments":
        return None
    return int(arguments["GROUPS"] * 2 * arguments["TILE"] * (1 + arguments["levels"]))


def _graph(nodes: int, edges: int, width: int, dtype: torch.dtype, device: torch.device) -> _Graph:
    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        if device.type == "meta":
            return torch.empty(shape, device=device)
        return torch.rand(shape, generator=random).to(device)

    source, target = (
        gpu.prepare((draw(edges) ** 8 * nodes).long(), nodes, "index") for _ in range(2)
    )
    return _Graph(
        draw(nodes, width).to(dtype), draw(edges, width).to(dtype), draw(edges, 1), source, target
    )
