"""A job on a graph: its tensors, stock's way of doing it, and the float64 answer."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from benchmarks.families.scatter.problem import normal
from benchmarks.harness import Contestant, relative_error
from lanewise_kernels.scatter.workloads import Distribution, ScatterWorkload

Job = Callable[[Tensor], Tensor]

CHECKED = slice(None, None, 7)  # Columns are independent, and a float64 copy takes gigabytes.


def edge_index(kind: str, nodes: int, edges: int, device: str) -> Tensor:
    """Sources over targets: uniform, power-law at both ends, or sorted by target."""
    distribution: Distribution = "zipf" if kind == "power-law" else "uniform"
    ends = ScatterWorkload(kind, (nodes, nodes), 1, edges, distribution).indices()
    index = torch.stack([torch.from_numpy(end) for end in ends])
    return (index[:, index[1].argsort()] if kind == "sorted" else index).to(device)


class Problem:
    """One job on one graph: ``"gather"`` and sum, ``"max"`` or ``"softmax"``."""

    def __init__(
        self, job: str, index: Tensor, nodes: int, width: int, dtype: torch.dtype, backward: bool
    ) -> None:
        self.job, self.nodes, self.backward = job, nodes, backward
        self.source, self.target = index
        edges, device = index.shape[1], str(index.device)
        self.x = normal((nodes if job == "gather" else edges, width), dtype, device, seed=1)
        self.grad = normal((edges if job == "softmax" else nodes, width), dtype, device, seed=2)

    def stock(self, x: Tensor) -> Tensor:
        """As PyTorch Geometric writes it."""
        if self.job == "gather":
            return self._scatter(x.index_select(0, self.source), "sum")
        if self.job == "max":
            return self._scatter(x, "amax")
        terms = (x - self._scatter(x.detach(), "amax").index_select(0, self.target)).exp()
        return terms / self._scatter(terms, "sum").index_select(0, self.target)

    def _scatter(self, rows: Tensor, reduce: str) -> Tensor:
        out, index = rows.new_zeros(self.nodes, rows.shape[1]), self.target[:, None].expand_as(rows)
        if reduce == "sum":
            return out.scatter_add_(0, index, rows)
        return out.scatter_reduce_(0, index, rows, reduce, include_self=False)

    def contestant(self, name: str, job: Job) -> Contestant:
        def call() -> Sequence[Tensor]:
            return self._results(job, self.x, self.grad)

        return Contestant(name, call, lambda: self.error(call()))

    def error(self, results: Sequence[Tensor]) -> float:
        return max(map(relative_error, (each[:, CHECKED] for each in results), self._exact))

    def _results(self, job: Job, x: Tensor, grad: Tensor) -> Sequence[Tensor]:
        x = x.detach().requires_grad_(self.backward)
        out = job(x)
        return (out, *torch.autograd.grad(out, x, grad)) if self.backward else (out,)

    @cached_property
    def _exact(self) -> Sequence[Tensor]:
        x, grad = (each[:, CHECKED].double() for each in (self.x, self.grad))
        return self._results(self.stock, x, grad)
