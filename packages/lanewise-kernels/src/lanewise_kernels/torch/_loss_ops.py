"""``torch.ops.lanewise.nll_loss``, ``cross_entropy`` and their backwards, below autograd.

The two losses have one schema, so that one set of rules serves both. A forward returns the loss,
the total weight and the softmax statistics. With ``widen`` a half-precision loss stays float32.
"""

import math
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lanewise_kernels.loss import cpu
from lanewise_kernels.loss.tensors import (
    MEAN,
    NONE,
    SUM,
    Loss,
    Options,
    Outputs,
    empty_gradient,
    empty_outputs,
    wide_dtype,
)
from lanewise_kernels.torch._dispatch import FLOAT_DTYPES, Backend, backend_for, count
from lanewise_kernels.torch._untraced import untraced

NAMES = {False: "nll_loss", True: "cross_entropy"}  # By ``Options.softmax``.


def well_formed(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Whether the kernels can read these tensors without leaving them."""
    if input.dim() == 0 or input.dtype not in FLOAT_DTYPES or target.device != input.device:
        return False
    shape = input.shape
    classes, rows = (shape[0], ()) if len(shape) == 1 else (shape[1], (shape[0], *shape[2:]))
    return (
        classes > 0
        and target.shape == rows
        and target.dtype in (torch.int64, torch.uint8)
        and (weight is None or (weight.shape == (classes,) and weight.device == input.device))
    )


def _checked(softmax: bool, input: Tensor, target: Tensor, weight: Any, *rest: Any) -> Options:
    options = Options(Loss(NAMES[softmax]), *rest)
    if not well_formed(input, target, weight):
        described = [
            None if t is None else f"{t.dtype} {tuple(t.shape)} on {t.device}"
            for t in (input, target, weight)
        ]
        raise ValueError(f"{NAMES[softmax]}: input, target and weight do not fit: {described}")
    if options.reduction not in (NONE, MEAN, SUM) or not 0 <= options.smoothing <= softmax:
        raise ValueError(f"{NAMES[softmax]}: bad reduction or label smoothing in {options}")
    return options


def _implementation(backend: Backend) -> ModuleType:
    if backend == "cpu":
        return cpu
    from lanewise_kernels.loss import gpu  # Imports Triton, which CPU users may not have.

    return gpu


def _dense(input: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if weight is not None:
        weight = weight.to(wide_dtype(input.dtype)).contiguous()
    return target.contiguous(), weight


def _fake_forward(
    softmax: bool, input: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
) -> Outputs:
    options = _checked(softmax, input, target, weight, *rest[:-1])
    return empty_outputs(input, target, options, widen=rest[-1])


@untraced
def _forward(
    softmax: bool, input: Tensor, target: Tensor, weight: Tensor | None, *rest: Any
) -> Outputs:
    options = _checked(softmax, input, target, weight, *rest[:-1])
    outputs = empty_outputs(input, target, options, widen=rest[-1])
    backend = backend_for(input)
    if target.numel() == 0:
        outputs.loss.fill_(math.nan if options.reduction == MEAN else 0)
        outputs.total_weight.zero_()
    else:
        _implementation(backend).forward(input, *_dense(input, target, weight), options, outputs)
    if input.dim() == 1 and input.is_cuda and not options.smoothing:
        # For one unbatched row that is ignored, torch's mean is NaN on the CPU but 0 on a GPU.
        outputs.loss.masked_fill_(target.long() == options.ignore_index, 0)
    count(NAMES[softmax], backend)
    return outputs


@untraced
def _backward(
    softmax: bool,
    upstream: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    total_weight: Tensor,
    statistics: Tensor,
    *rest: Any,
) -> Tensor:
    options = _checked(softmax, input, target, weight, *rest)
    if not (
        upstream.shape == (target.shape if options.reduction == NONE else ())
        and statistics.shape == (2 * softmax, *target.shape)
        and (statistics.dtype, total_weight.shape) == (wide_dtype(input.dtype), ())
        and statistics.device == total_weight.device == input.device
    ):
        raise ValueError(f"{NAMES[softmax]}_backward: the arguments are not those of a forward")
    gradient = empty_gradient(input)
    if target.numel():
        _implementation(backend_for(input)).backward(
            upstream.to(input.device),  # Autograd lets a scalar gradient stay on the CPU.
            input,
            *_dense(input, target, weight),
            total_weight,
            statistics.contiguous(),
            options,
            gradient,
        )
    return gradient


def _fake_backward(softmax: bool, upstream: Tensor, input: Tensor, *rest: Any) -> Tensor:
    return empty_gradient(input)


library = torch.library.Library("lanewise", "FRAGMENT")


def _define(name: str, schema: str, kernel: Any, fake: Any, softmax: bool) -> Any:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CPU", "CUDA"):
        library.impl(name, partial(kernel, softmax), key)
    torch.library.register_fake(f"lanewise::{name}", partial(fake, softmax), lib=library)
    return getattr(torch.ops.lanewise, name).default


_TENSORS = "Tensor input, Tensor target, Tensor? weight"
_OPTIONS = "int reduction, int ignore_index, float label_smoothing"
_FORWARD = f"({_TENSORS}, {_OPTIONS}, bool widen) -> (Tensor, Tensor, Tensor)"
_BY_PRODUCTS = "Tensor total_weight, Tensor statistics"
_BACKWARD = f"(Tensor grad_output, {_TENSORS}, {_BY_PRODUCTS}, {_OPTIONS}) -> Tensor"
FORWARD = {
    softmax: _define(name, _FORWARD, _forward, _fake_forward, softmax)
    for softmax, name in NAMES.items()
}
BACKWARD = {
    softmax: _define(f"{name}_backward", _BACKWARD, _backward, _fake_backward, softmax)
    for softmax, name in NAMES.items()
}
