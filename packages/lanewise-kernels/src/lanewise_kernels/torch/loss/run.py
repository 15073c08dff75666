"""Run a loss, or its backward, on a backend. Everything here is below autograd.

A forward returns the loss, the total weight and the softmax statistics. With ``widen`` a
half-precision loss stays float32.
"""

import math
from types import ModuleType

import torch
from torch import Tensor

from lanewise_kernels.loss import cpu
from lanewise_kernels.loss.tensors import (
    MEAN,
    NONE,
    SUM,
    Options,
    Outputs,
    empty_gradient,
    empty_outputs,
    wide_dtype,
)
from lanewise_kernels.routing import Backend
from lanewise_kernels.torch import _backends, _compat
from lanewise_kernels.torch._memory import may_overwrite, require_storage
from lanewise_kernels.torch._report import count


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


def forward(
    options: Options, input: Tensor, target: Tensor, weight: Tensor | None, widen: bool
) -> Outputs:
    """Compute and count the loss."""
    check(options, input, target, weight)
    require_storage(options.loss.value, input, target, weight)
    return forward_on(backend_of(input), options, input, target, weight, widen)


def forward_on(
    backend: Backend,
    options: Options,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    widen: bool,
) -> Outputs:
    """The same for arguments that have been checked."""
    name, outputs = options.loss.value, empty_outputs(input, target, options, widen)
    with _compat.profiled_as(f"lanewise::{name}"):
        if target.numel() == 0:
            outputs.loss.fill_(math.nan if options.reduction == MEAN else 0)
            outputs.total_weight.zero_()
        else:
            kernels_of(backend).forward(input, *_dense(input, target, weight), options, outputs)
        if input.dim() == 1 and input.is_cuda and not options.smoothing:
            # For one unbatched row that is ignored, torch's mean is NaN on the CPU but 0 on a GPU.
            outputs.loss.masked_fill_(target.long() == options.ignore_index, 0)
    count(name, backend, input)
    return outputs


def backward(
    options: Options,
    upstream: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    total_weight: Tensor,
    statistics: Tensor,
) -> Tensor:
    """The gradient of the scores."""
    check(options, input, target, weight)
    name = f"{options.loss.value}_backward"
    if not (
        upstream.shape == (target.shape if options.reduction == NONE else ())
        and statistics.shape == (2 * options.softmax, *target.shape)
        and (statistics.dtype, total_weight.shape) == (wide_dtype(input.dtype), ())
        and statistics.device == total_weight.device == input.device
    ):
        raise ValueError(f"{name}: the arguments are not those of a forward")
    require_storage(name, input if options.softmax else None, upstream, target, weight)
    return backward_on(
        backend_of(input),
        options,
        upstream,
        input,
        target,
        weight,
        total_weight,
        statistics.contiguous(),
    )


def backward_on(
    backend: Backend,
    options: Options,
    upstream: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    total_weight: Tensor,
    statistics: Tensor,
) -> Tensor:
    """The same for arguments that have been checked."""
    # A GPU's snapshot of the logits is a real copy, so it must become the gradient to cost nothing.
    reuse = backend == "triton" and may_overwrite(input) and input.is_contiguous()
    gradient = input.detach() if reuse else empty_gradient(input)
    if target.numel():
        with _compat.profiled_as(f"lanewise::{options.loss.value}_backward"):
            kernels_of(backend).backward(
                # Autograd lets a scalar gradient stay on the CPU.
                upstream if upstream.is_cpu == input.is_cpu else upstream.to(input.device),
                input,
                *_dense(input, target, weight),
                total_weight,
                statistics,
                options,
                gradient,
            )
    return gradient


def backend_of(input: Tensor) -> Backend:
    """Never stock."""
    backend, why = _backends.place_of(input)
    if backend == "stock":
        raise RuntimeError(f"Lanewise's loss operators cannot run here: {why}")
    return backend


def kernels_of(backend: Backend) -> ModuleType:
    """The module with its ``forward`` and ``backward``."""
    return cpu if backend == "cpu" else _backends.gpu_launcher("loss")


def _dense(input: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if weight is not None:
        weight = weight.to(wide_dtype(input.dtype)).contiguous()
    return target.contiguous(), weight
