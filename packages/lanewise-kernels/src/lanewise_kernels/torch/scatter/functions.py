"""``index_add``, ``index_put`` and their in-place forms."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lanewise_kernels.torch import _compat
from lanewise_kernels.torch._operator import (
    REFUSED,
    Operator,
    leaves_python,
    needs_derivative,
    scripted_as,
    why_not_ours,
    widened,
)
from lanewise_kernels.torch._report import count_stock
from lanewise_kernels.torch.scatter.operators import INDEX_ADD, INDEX_ADD_, INDEX_PUT, INDEX_PUT_

aten = torch.ops.aten

_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)


# What TorchScript and ONNX get: torch's own operators, in float32 for half precision.


def _portable_index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1.0
) -> Tensor:
    return widened(input).index_add(dim, index, widened(source), alpha=alpha).to(input.dtype)


def _portable_index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1.0
) -> Tensor:
    return input.copy_(_portable_index_add(input, dim, index, source, alpha))


def _portable_index_put(
    input: Tensor, indices: list[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    result: Tensor = torch.ops.aten.index_put(widened(input), indices, widened(values), accumulate)
    return result.to(input.dtype)


def _portable_index_put_(
    input: Tensor, indices: list[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    return input.copy_(_portable_index_put(input, indices, values, accumulate))


@scripted_as(_portable_index_add)
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """A copy of ``input`` with ``alpha * source`` added at ``index`` along ``dim``.

    The arguments are those of ``torch.index_add``. Repeated indices are summed in float32 or
    wider, in a repeatable order, and the result is rounded once.
    """
    dim, alpha = _number(dim), _number(alpha)
    if leaves_python():
        return _portable_index_add(input, dim, index, source, alpha)
    if why := _why_not_added(input, dim, index, source, alpha):
        count_stock("index_add", source, why)
        return torch.index_add(input, dim, index, source, alpha=alpha)
    return cast(Tensor, INDEX_ADD(input, dim, index, source, alpha))


@scripted_as(_portable_index_add_)
def index_add_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """``index_add`` in place. Returns ``input``."""
    dim, alpha = _number(dim), _number(alpha)
    if leaves_python():
        return _portable_index_add_(input, dim, index, source, alpha)
    if why := _why_not_added(input, dim, index, source, alpha):
        count_stock("index_add", source, why)
        return input.index_add_(dim, index, source, alpha=alpha)
    return _in_place(INDEX_ADD_, INDEX_ADD, input, dim, index, source, alpha)


@scripted_as(_portable_index_put)
def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """A copy of ``input`` with ``values`` added (``accumulate=True``) or stored at ``indices``.

    The arguments are those of ``torch.index_put``, and ``None`` among the indices means ``:``.
    Sums are as in ``index_add``. Storing has nothing to sum, and runs torch's kernel.
    """
    indices = _as_list(indices)
    if leaves_python():
        return _portable_index_put(input, cast(Any, indices), values, accumulate)
    if why := _why_not_put(input, indices, values):
        count_stock("index_put", values, why)
        return cast(Tensor, aten.index_put.default(input, indices, values, accumulate))
    if input.dtype != values.dtype and input.is_cuda and torch.is_autocast_enabled("cuda"):
        input, values = widened(input), widened(values)  # Autocast's rule for torch's operator.
    return cast(Tensor, INDEX_PUT(input, indices, values, bool(accumulate)))


@scripted_as(_portable_index_put_)
def index_put_(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """``index_put`` in place. Returns ``input``."""
    indices = _as_list(indices)
    if leaves_python():
        return _portable_index_put_(input, cast(Any, indices), values, accumulate)
    if why := _why_not_put(input, indices, values):
        count_stock("index_put", values, why)
        return cast(Tensor, aten.index_put_.default(input, indices, values, accumulate))
    return _in_place(INDEX_PUT_, INDEX_PUT, input, indices, values, bool(accumulate))


def _in_place(writing: Operator, copying: Operator, input: Tensor, *rest: Any) -> Tensor:
    compiling = torch.compiler.is_dynamo_compiling()
    if not compiling and input.is_inference() and not torch.is_inference_mode_enabled():
        # Torch makes this check only after it has written.
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed: use a clone"
        )
    direct = not compiling and _compat.nothing_intercepts(input, *rest)
    if not needs_derivative(input, *rest) and (direct or not _compat.transforms_active()):
        (writing.kernel if direct else writing)(input, *rest)
    elif direct and not _compat.forward_ad_active():
        input.copy_(input)  # Writes nothing, but raises now if autograd forbids a write here.
        assert copying.rules
        copying.rules.apply(writing.kernel, input, *rest)
    else:  # An operator that writes in place has no derivatives for a trace or a transform.
        input.copy_(copying(input, *rest))
    return input


def _why_not_added(input: Any, dim: Any, index: Any, source: Any, alpha: Any) -> str | None:
    if type(dim) is not int or not isinstance(alpha, _NUMBERS):
        return REFUSED
    return why_not_ours(input, index, source)


def _why_not_put(input: Any, indices: list[Tensor | None], values: Any) -> str | None:
    return why_not_ours(input, values, *[index for index in indices if index is not None])


def _number(value: Any) -> Any:
    """Torch takes a NumPy scalar, or a tensor without dimensions, for a number."""
    if type(value) is int or not isinstance(value, (np.generic, Tensor)):
        return value
    return value if value.ndim or getattr(value, "requires_grad", False) else value.item()


def _as_list(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    if not isinstance(indices, (tuple, list)):  # torch 2.9 cannot compile a union here.
        raise TypeError(f"indices must be a tuple of tensors, not {type(indices).__name__}")
    return list(indices)
