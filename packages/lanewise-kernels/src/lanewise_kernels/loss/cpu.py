"""The losses on the CPU, through the C++ core."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lanewise_kernels.cpu_core import DTYPE_NAMES, address, on_huge_pages, on_reused_pages
from lanewise_kernels.loss.tensors import MEAN, NONE, Options, Outputs, as_planes, wide_dtype
from lanewise_kernels.native import core

_LARGEST_FLOAT16 = torch.finfo(torch.float16).max


def out_of_bounds(target: int, classes: int) -> IndexError:
    return IndexError(f"Target {target} is out of bounds. The input has {classes} classes.")


def prepare_forward(scores: Tensor, options: Options) -> Callable[..., None]:
    return partial(_forward, options)


def prepare_backward(scores: Tensor, gradient: Tensor, options: Options) -> Callable[..., None]:
    return partial(_backward, options)


def _forward(
    options: Options, scores: Tensor, target: Tensor, weight: Any, outputs: Outputs, copy: Any
) -> None:
    if copy is not None:
        on_reused_pages(copy)
    planes = as_planes(scores)
    loss, total_weight, statistics = outputs
    row_losses = None
    if options.reduction == NONE:
        wide = wide_dtype(scores.dtype)
        row_losses = on_huge_pages(
            loss if loss.dtype == wide else torch.empty_like(loss, dtype=wide)
        )
    totals = _problem(planes, target, weight, options).forward(
        address(row_losses),
        address(on_huge_pages(statistics)),
        address(copy),
        torch.get_num_threads(),
    )
    if totals.bad_target is not None:
        raise out_of_bounds(totals.bad_target, planes.shape[1])
    total_weight.fill_(totals.weight)
    if row_losses is None:
        _set(loss, totals.mean if options.reduction == MEAN else totals.loss)
    elif row_losses is not loss:
        loss.copy_(row_losses)


def _backward(options: Options, upstream: Tensor, scores: Tensor, *rest: Any) -> None:
    target, weight, total_weight, statistics, gradient = rest
    if not options.softmax or gradient.data_ptr() != scores.data_ptr():
        on_reused_pages(gradient)
    gradient = as_planes(gradient)
    planes = as_planes(scores) if options.softmax else gradient
    per_row, uniform = None, 1.0
    if options.reduction == NONE:
        per_row = upstream.to(wide_dtype(scores.dtype)).contiguous()
    else:
        uniform = upstream.item()
    bad_target = _problem(planes, target, weight, options).backward(
        address(statistics),
        address(per_row),
        uniform,
        total_weight.item() if options.reduction == MEAN else 1.0,
        gradient.data_ptr(),
        gradient.stride(),
        torch.get_num_threads(),
    )
    if bad_target is not None:  # It was written since the forward, behind autograd's back.
        raise out_of_bounds(bad_target, planes.shape[1])


def _set(scalar: Tensor, value: float) -> None:
    if abs(value) <= _LARGEST_FLOAT16:
        scalar.fill_(value)
    else:  # `fill_` refuses a number that overflows the dtype.
        scalar.copy_(scalar.new_full((), value, dtype=torch.float64))


def _problem(
    planes: Tensor, target: Tensor, weight: Tensor | None, options: Options
) -> "core.LossProblem":
    """It holds bare addresses, so the caller keeps the tensors alive."""
    return core.LossProblem(
        DTYPE_NAMES[planes.dtype],
        planes.shape,
        address(planes),
        planes.stride(),
        target.itemsize,
        address(target),
        address(weight),
        options.ignore_index,
        options.softmax,
        options.smoothing,
    )
