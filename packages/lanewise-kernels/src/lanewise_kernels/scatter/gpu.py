"""The GPU scatter: one launch for few entries, and for many a sort and then sums of equal tiles."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lanewise_kernels.devices import Device
from lanewise_kernels.frameworks import require
from lanewise_kernels.scatter.plan import (
    DROPPED,
    KEYS_PER_LANE,
    MAX_32_BIT_SPAN,
    Pass,
    Problem,
    ScatterGpuTuning,
    ScatterPlan,
    plan_scatter,
)

require("triton")

import triton.language as tl  # noqa: E402

from lanewise_kernels.gpu.arguments import ALIGNMENT, reveal_if_one  # noqa: E402
from lanewise_kernels.gpu.launch import Launcher, launch_device  # noqa: E402
from lanewise_kernels.scatter.kernels.keys import make_keys  # noqa: E402
from lanewise_kernels.scatter.kernels.sorted_runs import sum_runs  # noqa: E402
from lanewise_kernels.scatter.kernels.unsorted import sum_unsorted  # noqa: E402

MAX_SORTED = 2**31 - 1
"""The most entries that torch sorts at once on a GPU."""


def scatter_add_(
    dest: Tensor,
    indices: Sequence[Tensor],
    bounds: Sequence[int],
    source: Tensor,
    *,
    alpha: float = 1.0,
    wrap_negative: bool = False,
    skip: int | None = None,
    overwrite: bool = False,
    plan: ScatterPlan | None = None,
) -> "Launches | None":
    """``dest[:, row] += alpha * source[:, i]``, where ``row`` ravels the i-th of each index.

    ``dest`` is (outer, rows, width) and ``source`` (outer, count, width), with any strides and no
    empty dimension. Sums are in float32, or float64 for float64, and are rounded once. What goes to
    row ``skip`` is dropped. An index out of range is dropped too, and fails a device-side assert.
    With ``overwrite``, ``dest`` is taken for zeros and never read, and every row is written once.
    Returns the launches, for a caller that wants to repeat them.
    """
    layout = _layout(dest, source)
    if layout[1] > MAX_SORTED:
        _add_in_parts(
            dest.zero_() if overwrite else dest, indices, bounds, source,
            alpha=alpha, wrap_negative=wrap_negative, skip=skip,
        )  # fmt: skip
        return None
    gpu = launch_device(dest)
    tuning = ScatterGpuTuning.on(gpu)
    naming = tuple([(index.dtype, index.stride()) for index in indices]), tuple(bounds)
    prepared = _prepare(
        layout, naming, wrap_negative, skip, overwrite, dest.device, gpu,
        plan or tuning,
    )  # fmt: skip
    launches = Launches(prepared, float(alpha), gpu, tuning, dest.device)
    launches(dest, source, tuple(indices))
    return launches


class Launches(NamedTuple):
    """Of one scatter. They take any tensors with the same layouts in memory, however shaped."""

    prepared: "Launcher | _SortedScatter"
    alpha: float
    gpu: Device
    tuning: ScatterGpuTuning
    device: torch.device

    def are_current(self) -> bool:
        """False once the device's profile has changed."""
        return ScatterGpuTuning.on(self.gpu) is self.tuning

    def __call__(self, dest: Tensor, source: Tensor, indices: tuple[Tensor, ...]) -> None:
        valid = torch.empty((), dtype=torch.int32, device=self.device)
        self.prepared(dest, source, indices, valid, self.alpha)
        torch._assert_async(valid, "lanewise: index out of range")


def describe_problem(dest: Tensor, source: Tensor, overwrite: bool = False) -> Problem:
    """All that a plan depends on."""
    return _Layout(*_layout(dest, source)).problem(overwrite)


def _layout(dest: Tensor, source: Tensor) -> tuple[Any, ...]:
    """The fields of a ``_Layout``, which as a plain tuple are quicker to make."""
    aligned = (dest.data_ptr() | source.data_ptr()) % ALIGNMENT == 0
    strides = dest.stride(), source.stride()
    return dest.shape, source.shape[1], *strides, dest.dtype, source.dtype, aligned


class _Layout(NamedTuple):
    dest_shape: tuple[int, ...]
    entries: int
    dest_strides: tuple[int, ...]
    source_strides: tuple[int, ...]
    dest_dtype: torch.dtype
    source_dtype: torch.dtype
    aligned: bool

    def strides(self) -> tuple[tuple[int, int, int], ...]:
        """A dimension of one has an arbitrary stride, which must not cost alignment."""
        outer, rows, width = self.dest_shape
        return tuple(
            (strides[0] * (outer > 1), strides[1] * (length > 1), strides[2] if width > 1 else 1)
            for strides, length in ((self.dest_strides, rows), (self.source_strides, self.entries))
        )

    def problem(self, overwrite: bool) -> Problem:
        (outer, rows, width), (dest, source) = self.dest_shape, self.strides()
        alignment = (
            math.gcd(8, width, *dest[:2], *source[:2]) if dest[2] == self.aligned == 1 else 1
        )
        span = 1 + max(
            (outer - 1) * strides[0] + (length - 1) * strides[1] + (width - 1) * strides[2]
            for strides, length in ((dest, rows), (source, self.entries))
        )
        itemsize = self.source_dtype.itemsize
        return Problem(outer, rows, width, self.entries, itemsize, alignment, span, overwrite)


@functools.lru_cache(maxsize=4096)
def _prepare(
    fields: tuple[Any, ...],
    naming: tuple[Any, tuple[int, ...]],
    wrap_negative: bool,
    skip: int | None,
    overwrite: bool,
    device: torch.device,
    gpu: Device,
    plan_or_tuning: ScatterPlan | ScatterGpuTuning,
) -> "Launcher | _SortedScatter":
    layout, (index_layouts, bounds) = _Layout(*fields), naming
    problem = layout.problem(overwrite)
    plan = plan_or_tuning
    if not isinstance(plan, ScatterPlan):
        plan = plan_scatter(problem, gpu, plan)
    elif plan.problem != problem:
        raise ValueError(f"the plan is for {plan.problem}, and the tensors are {problem}")

    index_strides = tuple(stride for _, (stride,) in index_layouts)
    far = plan.offset_dtype == "int64" or max(index_strides) * problem.count > MAX_32_BIT_SPAN
    for_indices = {
        "index_strides": index_strides,
        "bounds": bounds,
        "skip": DROPPED if skip is None else skip,
        "count": problem.count,
        "WRAP_NEGATIVE": wrap_negative,
        "OFFSET": tl.int64 if far else tl.int32,
    }
    if plan.unsorted is None:
        return _SortedScatter(plan, layout, device, for_indices)
    dest, source = layout.strides()
    return Launcher(
        sum_unsorted,
        plan.unsorted.workgroups,
        device,
        ("dest", "source") if problem.alignment > 1 else (),
        **for_indices,
        **_for_rows(problem, dest, source, plan.unsorted.vector),
        pieces=plan.unsorted.pieces,
        clearing=tuple(plan.clearing),
        SUM=tl.float64 if layout.dest_dtype == torch.float64 else tl.float32,
        THREADS=plan.unsorted.waves * plan.device.wave_size,
        num_warps=plan.unsorted.waves,
        num_stages=1,
    )


def _for_rows(
    problem: Problem, dest: Sequence[int], source: Sequence[int], vector: int
) -> dict[str, Any]:
    def in_vectors(strides: Sequence[int]) -> tuple[int, int, int]:
        return strides[0] // vector, strides[1] // vector, reveal_if_one(strides[2])

    return {
        "sizes": (problem.outer, problem.width // vector),
        "dest_strides": in_vectors(dest),
        "source_strides": in_vectors(source),
        "VECTOR": vector,
        "SLICED": problem.outer > 1,
        "OVERWRITE": problem.overwrite,
    }


class _SortedScatter:
    """The launches, and the scratch memory, of a scatter that sorts."""

    def __init__(
        self, plan: ScatterPlan, layout: _Layout, device: torch.device, for_indices: dict[str, Any]
    ) -> None:
        self._plan, self._device = plan, device
        self._count, self._key_dtype = plan.problem.count, getattr(torch, plan.keys.dtype)
        self._sum_dtype = _sum_dtype(layout.dest_dtype)
        self._offset_dtype = getattr(torch, plan.offset_dtype)
        threads = plan.waves * plan.device.wave_size
        self._make_keys = Launcher(
            make_keys,
            -(-self._count // (threads * KEYS_PER_LANE)),
            device,
            **for_indices,
            BIAS=plan.keys.bias,
            THREADS=threads,
            STEPS=KEYS_PER_LANE,
            num_warps=plan.waves,
        )
        (outer, _, width), (dest, source) = layout.dest_shape, layout.strides()
        self._passes = []
        for step in plan.passes:
            # No run crosses the edges of a lone tile, so it can be given the memory that it reads.
            slots = 2 * step.tiles if step.tiles > 1 or step is plan.passes[0] else 0
            self._passes.append((self._launchers(step, dest, source), slots, outer * slots * width))
            source = (slots * width, width, 1)

    def __call__(
        self, dest: Tensor, source: Tensor, indices: tuple[Tensor, ...], valid: Tensor, alpha: float
    ) -> None:
        keys = torch.empty(self._count, dtype=self._key_dtype, device=self._device)
        self._make_keys(keys, indices)
        # Stability fixes the order of the additions, and keeps each run's reads ascending.
        keys, order = torch.sort(keys, stable=True)
        first_pass_only: tuple[Tensor | None, ...] = order.view(torch.int32), valid
        for launchers, slots, elements in self._passes:
            if slots:
                partials = torch.empty(elements, dtype=self._sum_dtype, device=self._device)
                partial_rows = torch.empty(slots, dtype=self._offset_dtype, device=self._device)
            for launcher in launchers:
                launcher(dest, source, keys, *first_pass_only, partials, partial_rows, alpha)
            source, keys, first_pass_only = partials, partial_rows, (None, None)

    def _launchers(self, step: Pass, dest: Sequence[int], source: Sequence[int]) -> list[Launcher]:
        plan = self._plan
        main = step is plan.passes[0]
        clears = main and plan.problem.overwrite
        workgroups = step.workgroups + (plan.clearing.units if clears else 0)
        longest = plan.device.max_workgroups(plan.waves)
        return [
            Launcher(
                sum_runs,
                min(workgroups - first, longest),
                self._device,
                ("dest", "source", "partials") if plan.problem.alignment > 1 else (),
                **_for_rows(plan.problem, dest, source, step.vector),
                first_program=first,
                summing_programs=step.workgroups,
                count=step.count,
                chunk=step.chunk,
                tiles=step.tiles,
                strips=step.strips,
                may_be_distinct=int(step.one_duplicate),
                clearing=tuple(plan.clearing),
                BIAS=plan.keys.bias if main else 0,
                GROUPS=step.groups,
                MAX_CHUNK=step.max_chunk,
                SLICES=step.slices,
                COLUMNS=step.columns,
                UNROLL=plan.unroll,
                ONE_DUPLICATE=main and plan.one_duplicate,
                num_warps=plan.waves,
                num_stages=1,
            )
            for first in range(0, workgroups, longest)
        ]


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _add_in_parts(
    dest: Tensor, indices: Sequence[Tensor], bounds: Sequence[int], source: Tensor, **options: Any
) -> None:
    sums = dest.to(_sum_dtype(dest.dtype))
    for part, *index_parts in zip(
        source.split(MAX_SORTED, 1), *(index.split(MAX_SORTED) for index in indices), strict=True
    ):
        scatter_add_(sums, index_parts, bounds, part, **options)
    if sums is not dest:
        dest.copy_(torch.where(dest.isnan(), dest, sums.to(dest.dtype)))
