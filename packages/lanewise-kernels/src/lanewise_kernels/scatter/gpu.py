"""The GPU scatter: sort the rows, sum equal tiles, then combine what crosses their edges."""

import math
from collections.abc import Sequence

import torch

from lanewise_kernels.frameworks import require
from lanewise_kernels.scatter.plan import (
    DROPPED,
    Problem,
    ScatterGpuTuning,
    ScatterPlan,
    plan_scatter,
)

require("triton")

from lanewise_kernels.gpu.launch import launch, launch_device  # noqa: E402
from lanewise_kernels.scatter import kernels  # noqa: E402

MAX_SORTED = 2**31 - 1
"""The most entries that torch sorts at once on a GPU."""

_KEYS_PER_WORKGROUP = 1024
# With eight, Triton 3.5 spills the 64-bit indices of x[i, j] on NVIDIA.
_KEYS_PER_LANE = 4


def scatter_add_(
    dest: torch.Tensor,
    indices: Sequence[torch.Tensor],
    bounds: Sequence[int],
    source: torch.Tensor,
    *,
    alpha: float = 1.0,
    wrap_negative: bool = False,
    skip: int | None = None,
    overwrite: bool = False,
    plan: ScatterPlan | None = None,
) -> None:
    """``dest[:, row] += alpha * source[:, i]``, where ``row`` ravels the i-th of each index.

    ``dest`` is (outer, rows, width) and ``source`` (outer, count, width), with any strides and no
    empty dimension. Sums are in float32, or float64 for float64, and are rounded once. What goes to
    row ``skip`` is dropped. An index out of range is dropped too, and fails a device-side assert.
    With ``overwrite``, what ``dest`` holds is taken for zeros.
    """
    if overwrite:
        dest.zero_()
    if source.shape[1] > MAX_SORTED:
        sums = dest.to(_sum_dtype(dest))
        for part, *index_parts in zip(
            source.split(MAX_SORTED, 1),
            *(index.split(MAX_SORTED) for index in indices),
            strict=True,
        ):
            scatter_add_(
                sums, index_parts, bounds, part, alpha=alpha, wrap_negative=wrap_negative, skip=skip
            )
        if sums is not dest:
            dest.copy_(torch.where(dest.isnan(), dest, sums.to(dest.dtype)))
        return

    problem = describe_problem(dest, source)
    if plan is None:
        device = launch_device(dest)
        plan = plan_scatter(problem, device, ScatterGpuTuning.on(device))
    elif plan.problem != problem:
        raise ValueError(f"the plan is for {plan.problem}, and the tensors are {problem}")

    keys = _make_keys(indices, bounds, plan, wrap_negative, skip)
    # Stability fixes the order of the additions, and keeps each run's reads ascending.
    keys, order = torch.sort(keys, stable=True)
    valid = keys.new_empty((), dtype=torch.int32)
    _sum_runs(dest, source, keys, order.view(torch.int32), valid, float(alpha), plan)
    torch._assert_async(valid, "lanewise: index out of range")


def describe_problem(dest: torch.Tensor, source: torch.Tensor) -> Problem:
    """All that a plan depends on."""
    outer, rows, width = dest.shape
    count = source.shape[1]
    dest_outer, dest_row, dest_column = _strides(dest)
    source_outer, source_row, source_column = _strides(source)
    alignment = 1
    if dest_column == 1 and (dest.data_ptr() | source.data_ptr()) % 16 == 0:
        alignment = math.gcd(8, width, dest_outer, dest_row, source_outer, source_row)
    span = 1 + max(
        (outer - 1) * dest_outer + (rows - 1) * dest_row + (width - 1) * dest_column,
        (outer - 1) * source_outer + (count - 1) * source_row + (width - 1) * source_column,
    )
    return Problem(outer, rows, width, count, source.itemsize, alignment, span)


def _strides(tensor: torch.Tensor) -> tuple[int, int, int]:
    """A dimension of one has an arbitrary stride, which must not cost alignment or a recompile."""
    (outer, rows, width), (outer_stride, row_stride, column_stride) = tensor.shape, tensor.stride()
    return outer_stride * (outer > 1), row_stride * (rows > 1), column_stride if width > 1 else 1


def _sum_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _make_keys(
    indices: Sequence[torch.Tensor],
    bounds: Sequence[int],
    plan: ScatterPlan,
    wrap_negative: bool,
    skip: int | None,
) -> torch.Tensor:
    count = indices[0].shape[0]
    keys = indices[0].new_empty(count, dtype=getattr(torch, plan.keys.dtype))
    launch(
        kernels.make_keys,
        (-(-count // _KEYS_PER_WORKGROUP),),
        keys,
        tuple(indices),
        tuple(index.stride(0) for index in indices),
        tuple(bounds),
        count,
        DROPPED if skip is None else skip,
        WRAP_NEGATIVE=wrap_negative,
        BIAS=plan.keys.bias,
        BLOCK=_KEYS_PER_WORKGROUP,
        num_warps=_KEYS_PER_WORKGROUP // (_KEYS_PER_LANE * plan.device.wave_size),
    )
    return keys


def _sum_runs(
    dest: torch.Tensor,
    source: torch.Tensor,
    keys: torch.Tensor,
    order: torch.Tensor,
    valid: torch.Tensor,
    alpha: float,
    plan: ScatterPlan,
) -> None:
    outer, _, width = dest.shape
    max_grid = plan.device.max_workgroups(plan.waves)
    dest_outer, dest_row, dest_column = _strides(dest)
    for step in plan.passes:
        main = step is plan.passes[0]
        tiles, workgroups, vector = step.tiles, step.workgroups, step.vector
        # No run crosses the edges of a lone tile, so its partial sums are never touched.
        shape = (outer, 2 * tiles, width) if tiles > 1 else (1,)
        partials = dest.new_empty(shape, dtype=_sum_dtype(dest))
        partial_rows = dest.new_empty(2 * tiles, dtype=getattr(torch, plan.offset_dtype))
        source_outer, source_row, source_column = _strides(source)
        for first in range(0, workgroups, max_grid):
            launch(
                kernels.sum_runs,
                (min(workgroups - first, max_grid),),
                *(dest, source, keys),
                *((order, valid) if main else (None, None)),
                *(partials, partial_rows, alpha),
                *(first, step.count, step.chunk, tiles, step.strips, outer, width // vector),
                *(dest_outer // vector, dest_row // vector, dest_column),
                *(source_outer // vector, source_row // vector, source_column),
                BIAS=plan.keys.bias if main else 0,
                GROUPS=step.groups,
                MAX_CHUNK=step.max_chunk,
                SLICES=step.slices,
                COLUMNS=step.columns,
                VECTOR=vector,
                UNROLL=plan.unroll,
                ONE_DUPLICATE=step.one_duplicate,
                num_warps=plan.waves,
                num_stages=1,
            )
        source, keys = partials, partial_rows
