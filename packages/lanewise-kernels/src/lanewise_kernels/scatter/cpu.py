"""Scatter-accumulate on the CPU: the call into the C++ core."""

from collections.abc import Sequence
from typing import Literal

import torch

from lanewise_kernels.cpu_core import DTYPE_NAMES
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
    of ``dims``, before anything is written. The core chooses the ``strategy`` unless one is given.
    """
    target = dest
    if dest.shape[2] > 1 and dest.stride(2) != 1:
        if dest.shape[0] == 1:  # A transposed matrix: its columns are the outer slices.
            target = dest = dest.transpose(0, 2)
            source = source.transpose(0, 2)
        else:
            target = dest.contiguous()
    outer, rows, width = target.shape
    core.scatter_add(
        DTYPE_NAMES[dest.dtype],
        (outer, rows, source.shape[1], width),
        target.data_ptr(),
        target.stride()[:2],
        source.data_ptr(),
        source.stride(),
        [
            (index.data_ptr(), index.dtype == torch.int64, index.stride(0), bound, dim)
            for index, bound, dim in zip(indices, bounds, dims or range(len(bounds)), strict=True)
        ],
        alpha,
        wrap_negative,
        -1 if skip is None else skip,
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        ScatterCpuTuning.on(host_cpu()).parallel_from,
        strategy,
    )
    if target is not dest:
        dest.copy_(target)
