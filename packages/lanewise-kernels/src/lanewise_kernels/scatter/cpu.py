"""Scatter-accumulate on the CPU: the call into the C++ core."""

from collections.abc import Iterable, Sequence
from typing import Literal

import torch

from lanewise_kernels.cpu_core import DTYPE_NAMES, address
from lanewise_kernels.devices import host_cpu
from lanewise_kernels.native import core
from lanewise_kernels.scatter.cpu_plan import ScatterCpuTuning

Strategy = Literal["private_copies", "row_owners", "interleaved_slices", "sorted_segments"]


def scatter_add_(
    dest: torch.Tensor,
    indices: Sequence[torch.Tensor],
    bounds: Sequence[int],
    source: torch.Tensor,
    *,
    alpha: float = 1.0,
    wrap_negative: bool = False,
    skip: int | None = None,
    dims: Sequence[int] | None = None,
    strategy: Strategy | None = None,
) -> None:
    """``dest[o, row[i], :] += alpha * source[o, i, :]``, where ``row`` ravels the indices.

    Row ``skip`` receives nothing. An index out of range raises ``IndexError``, naming its entry
    of ``dims``, before anything is written. Rows that no index names are not written.
    The core chooses the ``strategy`` unless one is given.
    """
    columns = [
        (address(index), index.dtype == torch.int64, index.stride(0), bound, dim)
        for index, bound, dim in zip(indices, bounds, dims or range(len(bounds)), strict=True)
    ]
    for dest_part, source_part in _with_adjacent_columns(dest, source):
        outer, rows, width = dest_part.shape
        core.scatter_add(
            DTYPE_NAMES[dest.dtype],
            (outer, rows, source_part.shape[1], width),
            dest_part.data_ptr(),
            dest_part.stride()[:2],
            address(source_part),
            source_part.stride(),
            columns,
            alpha,
            wrap_negative,
            -1 if skip is None else skip,
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            ScatterCpuTuning.on(host_cpu()).parallel_from,
            strategy,
        )


def _with_adjacent_columns(
    dest: torch.Tensor, source: torch.Tensor
) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """Views that cover both, in which a row of ``dest`` is one piece of memory, as the core needs.

    Working on a copy would write back rows that no index names, which are not ours to write.
    """
    if dest.shape[2] <= 1 or dest.stride(2) == 1:
        return ((dest, source),)
    # The outer axis and the columns play the same part, so they may change places.
    if dest.stride(0) == 1 or dest.shape[0] < dest.shape[2]:
        dest, source = dest.transpose(0, 2), source.transpose(0, 2)
    if dest.shape[2] <= 1 or dest.stride(2) == 1:
        return ((dest, source),)
    return zip(dest.split(1, 2), source.split(1, 2), strict=True)
