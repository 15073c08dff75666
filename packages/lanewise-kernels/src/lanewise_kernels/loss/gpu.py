"""The losses in Triton: the launches of a plan. Nothing here waits for the device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lanewise_kernels.gpu.arguments import ALIGNMENT, Revealed, Shifted, reveal_if_one
from lanewise_kernels.gpu.launch import Launcher, launch_device
from lanewise_kernels.loss.kernels.backward import loss_gradient
from lanewise_kernels.loss.kernels.forward import loss_finish, loss_reduce_rows
from lanewise_kernels.loss.kernels.scan import cross_entropy_scan_columns, cross_entropy_scan_wide
from lanewise_kernels.loss.plan import LossGpuTuning, Pass, Shape, plan_backward, plan_forward
from lanewise_kernels.loss.tensors import MEAN, NONE, SUM, Options, Outputs

_REDUCTIONS = {NONE: "none", MEAN: "mean", SUM: "sum"}
_FINISH_LANES = 1024
# Below this, a row or unit number plus a tile or a grid's length still fits in 32 bits.
_NARROW_INDEX_BELOW = 2**30


class _Planes(NamedTuple):
    """A tensor as (outer, classes, inner). Where there is one axis of rows, it is the inner."""

    sizes: tuple[int, int, int]
    strides: tuple[int, int, int]
    itemsize: int
    shift: int | None
    """The elements since a 128-bit boundary, or None if no pointer into the storage is on one.

    Triton vectorises only loads from an aligned pointer, and a slice such as ``logits[1:]`` has
    none. So the kernels are given that boundary, and add the shift back.
    """

    @classmethod
    def of(cls, tensor: Tensor) -> "_Planes":
        """One stride must describe its spatial axes."""
        shape, strides, itemsize = tuple(tensor.shape), tensor.stride(), tensor.itemsize
        if len(shape) == 1:
            shape, strides = (1, *shape), (0, *strides)
        classes, class_stride = shape[1], strides[1] if shape[1] > 1 else 1
        spatial = [stride for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
        if spatial:
            sizes = shape[0], classes, math.prod(shape[2:])
            steps = (
                strides[0] if shape[0] > 1 else sizes[2] * spatial[-1],
                class_stride,
                spatial[-1],
            )
        else:
            sizes, steps = (
                (1, classes, shape[0]),
                (0, class_stride, strides[0] if shape[0] > 1 else classes),
            )
        shift, odd_bytes = divmod(tensor.data_ptr() % ALIGNMENT, itemsize)
        usable = not odd_bytes and shift <= tensor.storage_offset()
        return cls(sizes, steps, itemsize, shift if usable else None)

    @property
    def shape(self) -> Shape:
        outer, classes, inner = self.sizes
        return Shape(outer * inner, classes, self.itemsize, self.strides[1] == 1)

    @property
    def flat(self) -> bool:
        """Whether rows are evenly spaced. One image counts as several, to spare a compilation."""
        outer_stride, class_stride, inner_stride = self.strides
        one_axis = self.sizes[0] == 1 and outer_stride == 0
        return one_axis or (class_stride == 1 and outer_stride == self.sizes[2] * inner_stride)

    @property
    def dense(self) -> bool:
        return self.flat and self.strides[1:] == (1, self.sizes[1]) and self.shift == 0


def prepare_forward(scores: Tensor, options: Options) -> Callable[..., None]:
    device, gpu = scores.device, launch_device(scores)
    tuning = LossGpuTuning.on(gpu)
    planes = _Planes.of(scores)
    shape, reduction = planes.shape, _REDUCTIONS[options.reduction]
    plan = plan_forward(shape, softmax := options.softmax, gpu, tuning)
    scan, finish, shift = None, None, 0
    if plan.scan:
        arguments = _common_arguments(plan.scan, options, planes)
        arguments.update(span=plan.scan.span, splits=plan.scan.splits, units=plan.scan.units)
        if plan.scan.layout == "wide":
            kernel, shift = cross_entropy_scan_wide, planes.shift or 0
            aligned = planes.shift is not None
            arguments.update(shift=shift, VECTOR=ALIGNMENT // planes.itemsize)
            del arguments["stride_class"]
        else:
            kernel, aligned = cross_entropy_scan_columns, _columns_in_vectors(plan.scan, planes)
            arguments.update(ROWS=plan.scan.tile_rows)
        scan = Launcher(kernel, plan.scan.grid, device, ["scores", "copy"] * aligned, **arguments)

    rows = plan.reduce
    aligned = planes.dense if rows.layout == "tile" else _columns_in_vectors(rows, planes)
    reduce = Launcher(
        loss_reduce_rows,
        rows.workgroups,
        device,
        ["scores", "copy"] * aligned,
        shift=shift if plan.scan else Revealed(0),
        splits=plan.scan.splits if plan.scan else 1,
        tiles=rows.tiles,
        **_common_arguments(rows, options, planes),
        **_row_arguments(rows, options, planes),
    )
    if rows.workgroups > 1:
        finish = Launcher(
            loss_finish,
            1,
            device,
            workgroups=rows.workgroups,
            LANES=_FINISH_LANES,
            REDUCTION=reduction,
            num_warps=4,
        )
    partial_size = plan.scan.splits * 3 * shape.rows if plan.scan else 0
    complaint = f"A target is out of bounds. The input has {shape.classes} classes."

    def forward(scores: Any, target: Tensor, weight: Any, outputs: Outputs, copy: Any) -> None:
        (loss, total_weight, statistics), partial = outputs, None
        scores = Shifted(scores, shift) if shift else scores
        smoothed = weight if options.smoothing else None
        if scan:
            partial = torch.empty(partial_size, dtype=statistics.dtype, device=device)
            scan(scores, copy, target, smoothed, partial)
        in_range = torch.empty((), dtype=torch.int32, device=device)
        # A lone workgroup leaves no sums, and needs only a pointer of their type.
        sums = total_weight.new_empty(3 * rows.workgroups) if finish else total_weight
        reduce(
            scores, None if scan else copy, target, weight,
            None if smoothed is None else smoothed.sum(), partial,
            statistics if softmax else None, loss, total_weight, in_range, sums,
        )  # fmt: skip
        if finish:
            finish(sums, loss, total_weight, in_range)
        torch._assert_async(in_range, complaint)

    return forward


def prepare_backward(scores: Tensor, out: Tensor, options: Options) -> Callable[..., None]:
    device, gpu, softmax = out.device, launch_device(out), options.softmax
    tuning = LossGpuTuning.on(gpu)
    planes, gradient = _Planes.of(scores if softmax else out), _Planes.of(out)
    vector = ALIGNMENT // planes.itemsize
    in_step = planes.shift == gradient.shift == 0 and all(
        size == 1 or (ours - theirs) % vector == 0
        for size, ours, theirs in zip(planes.sizes, gradient.strides, planes.strides, strict=True)
    )
    plan = plan_backward(planes.shape, gradient.strides[1] == 1, in_step, gpu, tuning)
    wide, shift = plan.layout == "wide", 0
    if wide:
        shift = planes.shift or 0
        aligned = ["scores"] * (planes.shift is not None) + ["gradient"] * in_step
    else:
        dense = plan.layout == "tile" and planes.dense and gradient.dense
        aligned = ["scores", "gradient"] * (dense or _columns_in_vectors(plan, planes, gradient))
    outer_stride, class_stride, inner_stride = _strides(plan, gradient, planes)
    launcher = Launcher(
        loss_gradient,
        plan.grid,
        device,
        aligned,
        shift=shift,
        gradient_outer=outer_stride,
        gradient_class=class_stride,
        gradient_inner=inner_stride,
        span=plan.span,
        splits=plan.splits,
        units=plan.units,
        VECTOR=vector,
        IN_STEP=wide and in_step,
        **_common_arguments(plan, options, planes, gradient),
        **_row_arguments(plan, options, planes, gradient),
    )

    def backward(upstream: Tensor, scores: Any, *rest: Any) -> None:
        target, weight, total_weight, statistics, gradient = rest
        if not softmax:
            scores, statistics = gradient, None
        scores = Shifted(scores, shift) if shift else scores
        launcher(gradient, upstream, scores, target, weight, total_weight, statistics)

    return backward


def _columns_in_vectors(plan: Pass, *tensors: _Planes) -> bool:
    """Whether a lane has several rows, and can fetch a class of them all at once."""
    return (
        plan.layout == "columns"
        and plan.rows_per_lane > 1
        and all(
            planes.shift == 0
            and planes.strides[2] == 1
            and math.gcd(planes.sizes[2], *planes.strides[:2]) % ALIGNMENT == 0
            for planes in tensors
        )
    )


def _strides(plan: Pass, planes: _Planes, *alongside: _Planes) -> tuple[int, ...]:
    if _columns_in_vectors(plan, planes, *alongside):
        return tuple(map(Revealed, planes.strides))
    outer, across_classes, inner = planes.strides
    if plan.layout == "columns":
        return outer, across_classes, reveal_if_one(inner)
    return outer, reveal_if_one(across_classes), inner


def _common_arguments(
    plan: Pass, options: Options, planes: _Planes, *alongside: _Planes
) -> dict[str, Any]:
    outer, classes, inner = planes.sizes
    stride_outer, stride_class, stride_inner = _strides(plan, planes, *alongside)
    size = Revealed if _columns_in_vectors(plan, planes, *alongside) else int
    narrow = max(outer * inner, plan.units) < _NARROW_INDEX_BELOW
    return {
        "rows": size(outer * inner),
        "classes": classes,
        "inner": size(inner),
        "stride_outer": stride_outer,
        "stride_class": stride_class,
        "stride_inner": stride_inner,
        "ignore_index": options.ignore_index,
        "CLASSES": plan.tile_classes,
        "FLAT": all(tensor.flat for tensor in (planes, *alongside)),
        "INDEX": tl.int32 if narrow else tl.int64,
        "SMOOTH": options.smoothing > 0,
        "num_warps": plan.waves,
    }


def _row_arguments(plan: Pass, options: Options, *tensors: _Planes) -> dict[str, Any]:
    tile = plan.layout == "tile"
    return {
        "lane_bits": plan.lanes_per_row.bit_length() - 1,
        "smoothing": float(options.smoothing),
        "LAYOUT": plan.layout,
        "ROWS": plan.tile_rows * plan.lanes_per_row,
        "DENSE": tile and all(planes.dense for planes in tensors),
        "WIDE": tl.float64 if tensors[0].itemsize == 8 else tl.float32,
        "REDUCTION": _REDUCTIONS[options.reduction],
    }
