"""The same reductions over the ranges between neighbours in ``indptr``. ``out`` is overwritten."""

import torch
from torch import Tensor

from lanewise_kernels.torch_scatter.segment_coo import (
    gather_coo,
    segment_max_coo,
    segment_mean_coo,
    segment_min_coo,
    segment_sum_coo,
)
from lanewise_kernels.torch_scatter.utils import deliver


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each range."""
    index, size = _as_index(indptr, src.size(indptr.dim() - 1))
    return deliver(_ranges(segment_sum_coo(src, index, None, size + 1), indptr), out)


def segment_add_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Another name for ``segment_sum_csr``."""
    return segment_sum_csr(src, indptr, out)


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each range, rounded towards 0 for integers."""
    index, size = _as_index(indptr, src.size(indptr.dim() - 1))
    return deliver(_ranges(segment_mean_coo(src, index, None, size + 1), indptr), out)


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As ``scatter_min``."""
    index, size = _as_index(indptr, src.size(indptr.dim() - 1))
    values, positions = segment_min_coo(src, index, None, size + 1)
    return deliver(_ranges(values, indptr), out), _ranges(positions, indptr)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """As ``scatter_max``."""
    index, size = _as_index(indptr, src.size(indptr.dim() - 1))
    values, positions = segment_max_coo(src, index, None, size + 1)
    return deliver(_ranges(values, indptr), out), _ranges(positions, indptr)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """The function that ``reduce`` names, without positions."""
    if reduce in ("sum", "add"):
        return segment_sum_csr(src, indptr, out)
    if reduce == "mean":
        return segment_mean_csr(src, indptr, out)
    if reduce == "min":
        return segment_min_csr(src, indptr, out)[0]
    if reduce == "max":
        return segment_max_csr(src, indptr, out)[0]
    raise ValueError(f"reduce must be sum, mean, min or max, not {reduce}")


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each row of ``src``, repeated over its range. What no range covers is 0."""
    dim, count = indptr.dim() - 1, 0
    if out is not None:
        count = out.size(dim)
    elif indptr.numel() > 0:
        count = int(indptr.max())
    index, size = _as_index(indptr, count)
    if src.size(dim) != size:
        raise ValueError(f"indptr has {size} ranges, but src has {src.size(dim)} rows")
    shape = list(src.shape)
    shape[dim] = 1
    return deliver(gather_coo(torch.cat([src, src.new_zeros(shape)], dim), index), out)


def _as_index(indptr: Tensor, count: int) -> tuple[Tensor, int]:
    """Each entry's range, and their number. What none covers goes to one more, at the end."""
    size, pointers = max(indptr.size(-1) - 1, 0), indptr.long().contiguous()
    # On a GPU a look would wait for the device. Bad pointers reach no memory there either.
    if indptr.is_cpu and indptr.numel() > 0:
        ordered = bool((pointers.diff() >= 0).all())
        if not (ordered and int(pointers.min()) >= 0 and int(pointers.max()) <= count):
            raise IndexError(f"indptr must ascend, and lie between 0 and {count}")
    entries = torch.arange(count, device=indptr.device).repeat(list(indptr.shape[:-1]) + [1])
    index = torch.searchsorted(pointers, entries, right=True) - 1
    return index.masked_fill(index < 0, size), size


def _ranges(result: Tensor, indptr: Tensor) -> Tensor:
    """Without the extra one."""
    return result.narrow(indptr.dim() - 1, 0, max(indptr.size(-1) - 1, 0)).contiguous()
