"""Prepare a loss, or its backward, and run it on a backend. Everything here is below autograd."""

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from lanewise_kernels import native
from lanewise_kernels.loss import cpu, plan
from lanewise_kernels.loss.tensors import (
    MEAN,
    NONE,
    SUM,
    Options,
    empty_gradient,
    empty_outputs,
    wide_dtype,
)
from lanewise_kernels.routing import Backend
from lanewise_kernels.torch import _backends, _compat
from lanewise_kernels.torch._memory import prepared_for, require_storage
from lanewise_kernels.torch._operator import REFUSED, SUBCLASS
from lanewise_kernels.torch._report import count

_INTEGERS = (int, torch.SymInt, np.integer)


def why_too_small(
    options: Options, input: Tensor, shape: Any, weighted: bool, explicit: bool = False
) -> str | None:
    """Why stock does better on this device at this size, or None."""
    backend, why = _backends.place_of(input)
    if backend == "stock":
        return why
    if _backends.forced or not shape:
        return None
    classes, spatial = shape[min(len(shape) - 1, 1)], len(shape) > 2
    widened_by_stock = backend == "cpu" and torch.is_autocast_enabled("cpu")
    divides_in_own_dtype = options.reduction == MEAN and not under_autocast(input)
    call = plan.LossCall(
        options.loss.value,
        max(input.itemsize, 4) if widened_by_stock else input.itemsize,
        math.prod(shape) // (classes or 1),
        classes,
        input.requires_grad and torch.is_grad_enabled(),
        spatial,
        not spatial or input.is_contiguous(),
        weighted and options.smoothing != 0,
        explicit,
        str(input.dtype).removeprefix("torch.") if divides_in_own_dtype else "",
    )
    return plan.why_stock(call, _backends.tuning_for(input, plan.LossCpuTuning, plan.LossGpuTuning))


def why_unfit(options: Options, input: Tensor, target: Tensor, weight: Tensor | None) -> str | None:
    """Why only stock can compute, or refuse, these arguments, or None."""
    for tensor in (input, target) if weight is None else (input, target, weight):
        if type(tensor) not in _compat.TRACEABLE_TYPES:
            return SUBCLASS if isinstance(tensor, Tensor) else REFUSED
        if tensor.layout != torch.strided or tensor.is_nested:
            return REFUSED
    if not (input.is_cuda or (input.is_cpu and (native.WHY_MISSING is None or _backends.forced))):
        return "there is no kernel for this device"
    if target.is_floating_point():
        return "the targets are class probabilities"
    if not well_formed(input, target, weight) or (target.dtype == torch.uint8 and input.dim() > 2):
        return REFUSED
    if not isinstance(options.ignore_index, _INTEGERS) or not 0 <= options.smoothing <= 1:
        return REFUSED
    return None if weight is None else _why_unfit_weight(weight, input)


def _why_unfit_weight(weight: Tensor, input: Tensor) -> str | None:
    if (weight.requires_grad and torch.is_grad_enabled()) or (
        _compat.forward_ad_active() and forward_ad.unpack_dual(weight).tangent is not None
    ):
        return "the class weights need a derivative"
    if weight.dtype != input.dtype:
        wide = (torch.float32, *_backends.HALF_DTYPES)
        if not (under_autocast(input) and weight.dtype in wide and input.dtype in wide):
            return REFUSED
    return None


def under_autocast(input: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu")


def well_formed(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Whether the kernels can read these tensors without leaving them."""
    shape, device = input.shape, input.device
    if not shape or input.dtype not in _backends.FLOAT_DTYPES or target.device != device:
        return False
    classes, rows = (shape[0], ()) if len(shape) == 1 else (shape[1], (shape[0], *shape[2:]))
    return (
        classes > 0
        and target.shape == rows
        and target.dtype in (torch.int64, torch.uint8)
        and (weight is None or (weight.shape == (classes,) and weight.device == device))
    )


def check(options: Options, input: Tensor, target: Tensor, weight: Tensor | None) -> None:
    """For the operators, which anybody can call."""
    name = options.loss.value
    if not well_formed(input, target, weight):
        described = [
            None if t is None else f"{t.dtype} {tuple(t.shape)} on {t.device}"
            for t in (input, target, weight)
        ]
        raise ValueError(f"{name}: input, target and weight do not fit: {described}")
    if options.reduction not in (NONE, MEAN, SUM) or not 0 <= options.smoothing <= options.softmax:
        raise ValueError(f"{name}: bad reduction or label smoothing in {options}")


class Forward:
    """A prepared loss. It gives the loss, the total weight and the softmax statistics.

    With ``widen`` a half-precision loss stays float32. With ``copies`` a copy of the logits comes
    last, which must then be aligned and laid out like their gradient. ``owns`` says that the
    backward may overwrite the logits that it is given.
    """

    def __init__(
        self, options: Options, *tensors: Any, widen: bool, copies: bool = False, owns: bool = False
    ) -> None:
        check(options, *tensors)
        input, target, _ = tensors
        self.options, self.widen, self.copies, self.owns = options, widen, copies, owns
        self.name, self.backend = options.loss.value, backend_of(input)
        require_storage(self.name, input)
        kernels = _kernels(self.backend)
        self.launch = target.numel() and kernels.prepare_forward(_flat(input), options)

    def __call__(self, input: Tensor, target: Tensor, weight: Any, *settings: Any) -> Any:
        outputs = self.uncounted(input, target, weight)
        count(self.name, self.backend, input)
        return outputs

    def uncounted(self, input: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, ...]:
        require_storage(self.name, input, target, weight)
        options, copy = self.options, empty_gradient(input) if self.copies else None
        outputs = empty_outputs(input, target, options, self.widen)
        with _compat.profiled_as(f"lanewise::{self.name}"):
            if self.launch:
                self.launch(_flat(input), *_dense(input, target, weight), outputs, copy)
            else:
                outputs.loss.fill_(math.nan if options.reduction == MEAN else 0)
                outputs.total_weight.zero_()
            if input.dim() == 1 and input.is_cuda and not options.smoothing:
                # For one unbatched row that is ignored, torch's mean is NaN on a CPU, 0 on a GPU.
                outputs.loss.masked_fill_(target.long() == options.ignore_index, 0)
        return tuple(outputs) if copy is None else (*outputs, copy)


def prepare(options: Options, *tensors: Any, widen: bool) -> Forward:
    """For the scores, targets and class weights, at any size, and with no copy."""
    return prepared_for((options, widen), tensors, _forward, options, widen, tensors)


def _forward(options: Options, widen: bool, tensors: Any) -> Forward:
    return Forward(options, *tensors, widen=widen)


def backward(options: Options, upstream: Tensor, *saved: Any, overwrite: bool = False) -> Tensor:
    """The gradient of the scores. After them come the targets, weights and both by-products."""
    input, target, weight, total_weight, statistics = saved
    name = "cross_entropy_backward" if options.softmax else "nll_loss_backward"
    require_storage(name, input if options.softmax else None, upstream, target, weight)
    gradient = input.detach() if overwrite else empty_gradient(input)
    if upstream.is_cpu != input.is_cpu:  # Autograd lets a scalar gradient stay on the CPU.
        upstream = upstream.to(input.device)
    tensors = upstream, *saved
    launch = prepared_for(
        (options, overwrite), tensors, _prepare_backward, options, gradient, tensors
    )
    if launch:
        with _compat.profiled_as(f"lanewise::{name}"):
            launch(
                upstream.contiguous(), _flat(input) if options.softmax else input,
                *_dense(input, target, weight), total_weight, statistics.contiguous(), gradient,
            )  # fmt: skip
    return gradient


def _prepare_backward(options: Options, gradient: Tensor, tensors: Any) -> Any:
    upstream, input, target, weight, total_weight, statistics = tensors
    check(options, input, target, weight)
    if not (
        upstream.shape == (target.shape if options.reduction == NONE else ())
        and statistics.shape == (2 * options.softmax, *target.shape)
        and (statistics.dtype, total_weight.shape) == (wide_dtype(input.dtype), ())
        and statistics.device == total_weight.device == input.device
    ):
        raise ValueError(f"{options.loss.value}_backward: the arguments are not those of a forward")
    scores, kernels = _flat(input) if options.softmax else gradient, _kernels(backend_of(input))
    return target.numel() and kernels.prepare_backward(scores, gradient, options)


def backend_of(input: Tensor) -> Backend:
    """Never stock."""
    backend, why = _backends.place_of(input)
    if backend == "stock":
        raise RuntimeError(f"Lanewise's loss operators cannot run here: {why}")
    return backend


def _kernels(backend: Backend) -> ModuleType:
    return cpu if backend == "cpu" else _backends.gpu_launcher("loss")


def _flat(scores: Tensor) -> Tensor:
    """It copies only spatial axes that no one stride can describe."""
    return scores.flatten(2) if scores.dim() > 3 else scores


def _dense(input: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if weight is not None:
        weight = weight.to(wide_dtype(input.dtype)).contiguous()
    return target.contiguous(), weight
