"""Statistics of each segment. Half precision is computed in float32."""

import math

import torch
from torch import Tensor

import lanewise_kernels.torch as lw
from lanewise_kernels.torch._operator import widened
from lanewise_kernels.torch_scatter._kernels import added, gathered, softmax
from lanewise_kernels.torch_scatter.scatter import scatter_mean
from lanewise_kernels.torch_scatter.utils import axis_of, broadcast, counts, deliver, result_shape


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax over each segment."""
    dim = _axis_of_floats(src, dim)
    shape = result_shape(src, index, dim, None, dim_size)
    return softmax(src, dim, broadcast(index, src, dim), shape)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Its logarithm. ``eps`` is added to each segment's sum."""
    dim = _axis_of_floats(src, dim)
    wide, spread = widened(src), broadcast(index, src, dim)
    start = wide.new_full(result_shape(src, index, dim, None, dim_size), -math.inf)
    shifted = wide - gathered(_peaks(start, dim, spread, wide), dim, spread)
    sums = added(torch.zeros_like(start), dim, spread, shifted.exp())
    return (shifted - gathered((sums + eps).log(), dim, spread)).to(src.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """``log(sum(exp(src)))`` of each segment, and of ``out``. With no terms it is 0, or ``out``."""
    dim = _axis_of_floats(src, dim)
    wide, spread = widened(src), broadcast(index, src, dim)
    start = wide.new_full(result_shape(src, index, dim, out, dim_size), -math.inf)
    start = start if out is None else widened(out).clone()
    peaks = _peaks(start, dim, spread, wide)
    sums = added((start - peaks).exp(), dim, spread, (wide - gathered(peaks, dim, spread)).exp())
    otherwise = torch.zeros_like(start) if out is None else start
    return deliver(torch.where(sums == 0, otherwise, (sums + eps).log() + peaks).to(src.dtype), out)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each segment. As in torch_scatter, the divisor has 1e-6 added."""
    dim = axis_of(src, dim)
    shape = result_shape(src, index, dim, out, dim_size)
    wide, spread = (
        widened(src) if src.is_floating_point() else src.float(),
        broadcast(index, src, dim),
    )
    deviations = wide - gathered(scatter_mean(wide, index, dim, None, shape[dim]), dim, spread)
    start = wide.new_zeros(shape) if out is None else widened(out)
    count = (counts(src, index, dim, shape[dim]) - int(unbiased)).clamp(min=1).to(wide.dtype)
    result = (added(start, dim, spread, deviations.square()) / (count + 1e-6)).sqrt()
    return deliver(result.to(src.dtype) if src.is_floating_point() else result, out)


def _peaks(start: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """What to subtract before ``exp``. It is finite, so that ``-inf`` gives 0 and not NaN."""
    peaks = lw.scatter_reduce(start.detach(), dim, index, src.detach(), "amax")
    return peaks.nan_to_num(0.0, 0.0, 0.0)


def _axis_of_floats(src: Tensor, dim: int) -> int:
    """``dim``, counted from the front."""
    if not src.is_floating_point():
        raise ValueError("src must be of a floating-point dtype")
    return axis_of(src, dim)
