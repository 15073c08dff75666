"""Shapes. Like the other modules here, this keeps to what TorchScript can compile."""

import torch
from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """``src`` in the shape of ``other``. A vector lies along ``dim``, anything else starts at 0."""
    leading = (dim + other.dim()) % other.dim() if src.dim() == 1 and other.dim() > 0 else 0
    trailing = max(other.dim() - src.dim() - leading, 0)
    return src.view([1] * leading + list(src.shape) + [1] * trailing).expand(other.shape)


def axis_of(src: Tensor, dim: int) -> int:
    """``dim``, counted from the front."""
    if not -src.dim() <= dim < src.dim():
        raise IndexError(f"dim {dim} is out of range for src with {src.dim()} dimensions")
    return (dim + src.dim()) % src.dim()


def result_shape(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None
) -> list[int]:
    """With as many segments as ``out`` has, or ``dim_size``, or the largest index needs."""
    if out is not None:
        return list(out.shape)
    shape = list(src.shape)
    if dim_size is not None:
        shape[dim] = dim_size
    else:
        shape[dim] = int(index.max()) + 1 if index.numel() > 0 else 0
    return shape


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """The result, in ``out`` if there is one."""
    return result if out is None else out.copy_(result)


def counts(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """The entries of each segment, at least 1, in a shape that broadcasts against the result."""
    spread = broadcast(index, src, dim)
    for axis in range(src.dim()):
        if axis != dim and spread.stride(axis) == 0 and spread.size(axis) > 0:
            spread = spread.narrow(axis, 0, 1)
    shape = list(spread.shape)
    shape[dim] = size
    spread = spread.long()
    return spread.new_zeros(shape).scatter_add(dim, spread, torch.ones_like(spread)).clamp(min=1)
