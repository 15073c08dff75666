"""A scatter workload's tensors, and its float64 answer."""

import math
from collections.abc import Callable
from functools import cached_property

import torch

from lanewise_kernels.scatter.workloads import ScatterWorkload

# A prime, so that rows cut from the repeated block differ. Drawing every value would take seconds.
_RANDOM_BLOCK = 1_000_003
_CHUNK_ELEMENTS = 1 << 19
# Room for a float32 sum of four million terms; bfloat16 adds one rounding to that.
_TOLERANCE = {"float32": 2e-4, "bfloat16": 2e-4 + 2**-8}


def normal(shape: tuple[int, ...], dtype: torch.dtype, device: str, seed: int) -> torch.Tensor:
    block = torch.randn(_RANDOM_BLOCK, generator=torch.Generator().manual_seed(seed))
    block = block.to(device, dtype)
    tensor = torch.empty(shape, dtype=dtype, device=device)
    for piece in tensor.view(-1).split(_RANDOM_BLOCK):
        piece.copy_(block[: len(piece)])
    return tensor


class Problem:
    """``dest[indices] += values``, shaped as a user would have it: with no axes of length one."""

    def __init__(self, workload: ScatterWorkload, device: str) -> None:
        self.workload = workload
        self.tolerance = _TOLERANCE[workload.dtype]
        outer = (workload.outer,) if workload.outer > 1 else ()
        width = (workload.width,) if workload.width > 1 else ()
        dtype = getattr(torch, workload.dtype)
        self.dim = len(outer)
        self.flat_shape = (*outer, workload.rows, *width)
        self.start = normal((*outer, *workload.bounds, *width), dtype, device, seed=1)
        self.dest = self.start.clone()
        self.values = normal((*outer, workload.count, *width), dtype, device, seed=2)
        # Copied, because NumPy puts its arrays on huge pages and torch does not.
        self.arrays = [torch.tensor(array, device=device) for array in workload.indices()]
        self.indices: list[torch.Tensor | None] = [*[None] * self.dim, *self.arrays]
        self._flat_buffer = torch.empty_like(self.arrays[0])

    def flat_index(self) -> torch.Tensor:
        """The one index that `index_add_` and its like need; making it is part of their work."""
        index = self.arrays[0]
        for array, bound in zip(self.arrays[1:], self.workload.bounds[1:], strict=True):
            index = torch.add(array, index, alpha=bound, out=self._flat_buffer)
        return index

    def broadcast_index(self) -> torch.Tensor:
        """The same for `scatter_add_`."""
        along = [-1 if axis == self.dim else 1 for axis in range(self.values.ndim)]
        return self.flat_index().view(along).expand_as(self.values)

    def error_in_place(self, call: Callable[[], object]) -> float:
        """The error of a call that adds to `dest`."""
        self.dest.copy_(self.start)
        call()
        return self.error(self.dest)

    def error(self, result: torch.Tensor) -> float:
        """The worst error of any element, relative to its own sum.

        Against the largest element instead, one hot row would hide lost updates in all the others.
        A sum that happens to cancel is judged against the typical size of such a sum.
        """
        typical = (self._hits + 1).sqrt()[:, None]
        step = max(1, _CHUNK_ELEMENTS // (self.workload.outer * self.workload.width))
        got, worst = self._rows(result), 0.0
        for first in range(0, self.workload.rows, step):
            rows = slice(first, first + step)
            wanted = self._expected[:, rows]
            scale = torch.maximum(wanted.abs(), typical[rows])
            error = float((got[:, rows] - wanted).abs_().div_(scale).max())
            worst = max(worst, math.inf if math.isnan(error) else error)
        return worst

    def floor(self) -> Callable[[], object]:
        """Read the indices and values, and read and write as many rows as they touch."""
        row_bytes = self.workload.outer * self.workload.width * self.dest.element_size()
        touched = self.dest.new_ones(
            int(self._hits.count_nonzero()) * row_bytes // 4, dtype=torch.float32
        )
        # As float32 whatever they hold, since torch streams no other type as fast.
        inputs = [tensor.view(-1).view(torch.float32) for tensor in (self.values, *self.arrays)]
        return lambda: ([tensor.sum() for tensor in inputs], touched.neg_())

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(self.workload.outer, -1, self.workload.width)

    @cached_property
    def _hits(self) -> torch.Tensor:
        return torch.bincount(self.flat_index(), minlength=self.workload.rows).double()

    @cached_property
    def _expected(self) -> torch.Tensor:
        expected = self._rows(self.start).to(torch.float64, copy=True)
        step = max(1, _CHUNK_ELEMENTS // (self.workload.outer * self.workload.width))
        pieces = self.flat_index().split(step), self._rows(self.values).split(step, dim=1)
        for index, values in zip(*pieces, strict=True):
            expected.scatter_add_(1, index[None, :, None].expand_as(values), values.double())
        return expected
