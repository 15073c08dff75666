"""The losses in Triton: the launches of a plan. Nothing here waits for the device."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from lanewise_kernels.devices import Device
from lanewise_kernels.gpu.arguments import (
    ALIGNMENT,
    ReadOnly,
    Revealed,
    address_to_read,
    reveal_if_one,
)
from lanewise_kernels.gpu.launch import Launcher, launch_device
from lanewise_kernels.loss.backward_kernels import loss_gradient
from lanewise_kernels.loss.forward_kernels import loss_finish, loss_reduce_rows
from lanewise_kernels.loss.plan import LossGpuTuning, Pass, Shape, plan_backward, plan_forward
from lanewise_kernels.loss.scan_kernels import cross_entropy_scan_columns, cross_entropy_scan_wide
from lanewise_kernels.loss.tensors import MEAN, NONE, SUM, Options, Outputs, wide_dtype

_REDUCTIONS = {NONE: "none", MEAN: "mean", SUM: "sum"}
_FINISH_LANES = 1024
# Below this, a row or unit number plus a tile or a grid's length still fits in 32 bits.
_NARROW_INDEX_BELOW = 2**30


def forward(
    scores: Tensor, target: Tensor, weight: Tensor | None, options: Options, outputs: Outputs
) -> None:
    """Fill ``outputs``. ``target`` and ``weight`` are contiguous, and ``weight`` is wide."""
    scores, gpu = _with_one_spatial_stride(scores), launch_device(scores)
    dtypes = target.dtype, None if weight is None else weight.dtype, outputs.loss.dtype
    prepared = _prepare_forward(
        _layout(scores), dtypes, options, scores.device, gpu, LossGpuTuning.on(gpu)
    )
    _launch_forward(prepared, scores, target, weight, options, outputs)


def _launch_forward(
    prepared: Any,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: Options,
    outputs: Any,
) -> None:
    scan, reduce, finish, partial_size, sums_size, shift, complaint = prepared
    (loss, total_weight, statistics), device = outputs, scores.device
    source, partial = ReadOnly(scores, shift), None
    smoothed_weight = weight if options.smoothing else None
    if scan:
        partial = torch.empty(partial_size, dtype=statistics.dtype, device=device)
        scan(source, target, smoothed_weight, partial)
    in_range = torch.empty((), dtype=torch.int32, device=device)
    # A lone workgroup leaves no sums, and needs only a pointer of their type.
    sums = torch.empty(sums_size, dtype=torch.float64, device=device) if finish else total_weight
    reduce(
        source, target, weight, None if smoothed_weight is None else smoothed_weight.sum(), partial,
        statistics if options.softmax else None, loss, total_weight, in_range, sums,
    )  # fmt: skip
    if finish:
        finish(sums, loss, total_weight, in_range)
    torch._assert_async(in_range, complaint)


def backward(
    upstream: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    total_weight: Tensor,
    statistics: Tensor,
    options: Options,
    gradient: Tensor,
) -> None:
    """Fill ``gradient``, which comes from ``empty_gradient``."""
    softmax, gpu = options.softmax, launch_device(gradient)
    scores = _with_one_spatial_stride(scores) if softmax else gradient
    dtypes = (
        target.dtype,
        None if weight is None else weight.dtype,
        upstream.dtype,
        total_weight.dtype,
    )
    launcher, shift = _prepare_backward(
        _layout(scores),
        _layout(gradient),
        dtypes,
        options,
        gradient.device,
        gpu,
        LossGpuTuning.on(gpu),
    )
    launcher(
        gradient, upstream.contiguous(), ReadOnly(scores, shift), target, weight, total_weight,
        statistics if softmax else None,
    )  # fmt: skip


class Launches:
    """Both directions, for contiguous and aligned tensors like these, with no class weights."""

    def __init__(
        self, scores: Tensor, target: Tensor, options: Options, loss_dtype: torch.dtype
    ) -> None:
        self._options, self._device, self._gpu = options, scores.device, launch_device(scores)
        self._tuning, self._softmax = LossGpuTuning.on(self._gpu), options.softmax
        flat = _with_one_spatial_stride(scores)
        layout, where = (
            (flat.shape, flat.stride(), flat.dtype, 0, True),
            (scores.device, self._gpu, self._tuning),
        )
        self._forward = _prepare_forward(layout, (target.dtype, None, loss_dtype), options, *where)
        dtypes = target.dtype, None, loss_dtype, torch.float64
        self._backward, _ = _prepare_backward(layout, layout, dtypes, options, *where)
        self._outputs = [
            (target.shape if options.reduction == NONE else (), loss_dtype),
            ((), torch.float64),
            ((2 * options.softmax, *target.shape), wide_dtype(scores.dtype)),
        ]

    def are_current(self) -> bool:
        """False once the device's profile has changed."""
        return LossGpuTuning.on(self._gpu) is self._tuning

    def forward(self, scores: Tensor, target: Tensor) -> list[Tensor]:
        device = self._device
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._outputs]
        _launch_forward(self._forward, scores, target, None, self._options, outputs)
        return outputs

    def backward(self, upstream: Tensor, scores: Tensor, *rest: Any) -> None:
        """With the arguments of ``backward``, less the options."""
        target, _, total_weight, statistics, gradient = rest
        if scores.data_ptr() % ALIGNMENT or not target.is_contiguous():  # A hook has moved them.
            backward(
                upstream,
                scores,
                target.contiguous(),
                None,
                total_weight,
                statistics,
                self._options,
                gradient,
            )
            return
        self._backward(
            gradient, upstream.contiguous(), scores if self._softmax else gradient, target, None,
            total_weight, statistics if self._softmax else None,
        )  # fmt: skip


_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int, bool]


def _layout(tensor: Tensor) -> _Layout:
    """Ends with the bytes since a 128-bit boundary, and whether the storage reaches back to it."""
    past = address_to_read(tensor) % ALIGNMENT
    reaches = not past or tensor.storage_offset() * tensor.itemsize >= past
    return tensor.shape, tensor.stride(), tensor.dtype, past, reaches


def _with_one_spatial_stride(scores: Tensor) -> Tensor:
    """It copies only spatial axes that no one stride can describe."""
    return scores.flatten(2) if scores.dim() > 3 else scores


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
    def of(cls, layout: _Layout) -> "_Planes":
        shape, strides, dtype, past, reaches = layout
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
        usable = reaches and past % dtype.itemsize == 0
        return cls(sizes, steps, dtype.itemsize, past // dtype.itemsize if usable else None)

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


class _Forward(NamedTuple):
    scan: Launcher | None
    reduce: Launcher
    finish: Launcher | None
    partial_size: int
    sums_size: int
    shift: int
    complaint: str


@functools.lru_cache(maxsize=4096)
def _prepare_forward(
    layout: _Layout,
    dtypes: tuple[Any, ...],
    options: Options,
    device: torch.device,
    gpu: Device,
    tuning: LossGpuTuning,
) -> _Forward:
    """``dtypes`` only tells apart the calls that need different compilations."""
    planes = _Planes.of(layout)
    shape, reduction = planes.shape, _REDUCTIONS[options.reduction]
    plan = plan_forward(shape, options.softmax, gpu, tuning)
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
        scan = Launcher(kernel, plan.scan.workgroups, device, ["scores"] * aligned, **arguments)

    rows = plan.reduce
    aligned = planes.dense if rows.layout == "tile" else _columns_in_vectors(rows, planes)
    reduce = Launcher(
        loss_reduce_rows,
        rows.workgroups,
        device,
        ["scores"] * aligned,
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
    return _Forward(scan, reduce, finish, partial_size, 3 * rows.workgroups, shift, complaint)


@functools.lru_cache(maxsize=4096)
def _prepare_backward(
    scores_layout: _Layout,
    gradient_layout: _Layout,
    dtypes: tuple[Any, ...],
    options: Options,
    device: torch.device,
    gpu: Device,
    tuning: LossGpuTuning,
) -> tuple[Launcher, int]:
    planes, gradient = _Planes.of(scores_layout), _Planes.of(gradient_layout)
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
        plan.workgroups,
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
    return launcher, shift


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
