"""The same results from torch's own operators: for TorchScript, ONNX and what no kernel serves."""

import torch
from torch import Tensor

from lanewise_kernels.torch._operator import widened


def size_of(index: Tensor, size: int | None) -> int:
    """As given, or else up to the largest index, which makes a GPU wait."""
    if size is not None:
        return size
    return max(int(index.max()) + 1, 0) if index.numel() > 0 else 0


def _leading(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.reshape(list(tensor.shape) + [1] * (like.dim() - tensor.dim()))


def segment_reduce(
    src: Tensor, index: Tensor, size: int | None = None, reduce: str = "sum"
) -> Tensor:
    wide, index = widened(src), index.long()
    spread = _leading(index, wide).expand_as(wide)
    start = wide.new_zeros([size_of(index, size)] + list(src.shape[1:]))  # noqa: RUF005
    if reduce == "sum":
        return start.scatter_add(0, spread, wide).to(src.dtype)
    name = reduce if reduce == "mean" else "a" + reduce
    if reduce == "mean" or not src.is_floating_point():
        return start.scatter_reduce(0, spread, wide, name, include_self=False).to(src.dtype)
    # From zeros, torch would give a share of the gradient to the start wherever the result is 0.
    start = start - float("inf") if reduce == "max" else start + float("inf")
    named = index.new_zeros(start.shape[0]).scatter(0, index, torch.ones_like(index))
    result = start.scatter_reduce(0, spread, wide, name)
    return result.masked_fill(_leading(named, wide) == 0, 0).to(src.dtype)


def segment_softmax(src: Tensor, index: Tensor, size: int | None = None) -> Tensor:
    wide, size = widened(src), size_of(index, size)
    terms = (wide - segment_reduce(wide.detach(), index, size, "max").index_select(0, index)).exp()
    return (terms / segment_reduce(terms, index, size, "sum").index_select(0, index)).to(src.dtype)


def gather_reduce(
    x: Tensor,
    source: Tensor,
    target: Tensor,
    size: int | None = None,
    weight: Tensor | None = None,
    reduce: str = "sum",
) -> Tensor:
    messages, dtype = widened(x).index_select(0, source), x.dtype
    if weight is not None:
        messages, dtype = messages * _leading(weight, x), torch.promote_types(dtype, weight.dtype)
    if reduce == "max" or reduce == "min":
        messages = messages.to(dtype)
    return segment_reduce(messages, target, size, reduce).to(dtype)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    result = widened(input).scatter_reduce(
        dim, index, widened(src), reduce, include_self=include_self
    )
    return result.to(input.dtype)


def scatter_reduce_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    return input.copy_(scatter_reduce(input.clone(), dim, index, src, reduce, include_self))
