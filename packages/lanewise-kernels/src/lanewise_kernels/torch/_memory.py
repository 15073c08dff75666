"""What the kernels must know about a tensor's memory before they touch it."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from lanewise_kernels.prepared import prepared
from lanewise_kernels.torch import _compat

ALIGNMENT = 16
_Call = TypeVar("_Call")


def prepared_for(
    settings: Hashable, tensors: Iterable[Tensor | None], prepare: Callable[..., _Call], *args: Any
) -> _Call:
    """``prepare(*args)``, once for all calls with these settings and the tensors' layouts."""
    signature: list[Any] = [prepare, settings]
    try:
        for tensor in tensors:
            if tensor is None:
                signature.append(None)
                continue
            if type(tensor) not in _compat.PLAIN_TYPES:
                raise RuntimeError
            # A kernel may reach back to the boundary before a tensor, if its storage does.
            past = tensor.data_ptr() % ALIGNMENT
            start = past and (past, tensor.storage_offset() * tensor.itemsize >= past)
            signature += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, start
    except RuntimeError:  # It has no strides or no memory.
        return prepare(*args)
    return prepared(tuple(signature), prepare, *args)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may lie at one address."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def may_overlap(one: Tensor, other: Tensor) -> bool:
    """Whether the address ranges of two tensors meet."""
    start, other_start = one.data_ptr(), other.data_ptr()
    if start > other_start:
        return start < other_start + span_bytes(other)
    return other_start < start + span_bytes(one)


def torch_refuses_overlap(one: Tensor, other: Tensor) -> bool:
    """Of two tensors that may overlap, torch only judges those without gaps or repeats."""
    return one is other or all(
        span_bytes(tensor) == tensor.nbytes and not overlaps_itself(tensor)
        for tensor in (one, other)
    )


def span_bytes(tensor: Tensor) -> int:
    """From the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def require_storage(operation: str, *tensors: Tensor | None) -> None:
    """FSDP and offloaders free a tensor's storage and keep its shape."""
    for tensor in tensors:
        if tensor is None:
            continue
        needed = tensor.nbytes if tensor.is_contiguous() else span_bytes(tensor)
        if offset := int(tensor.storage_offset()):
            needed += offset * tensor.itemsize
        if (held := tensor.untyped_storage().nbytes()) < needed and tensor.numel():
            raise RuntimeError(
                f"{operation}: the storage of a tensor of shape {tuple(tensor.shape)} was freed "
                f"or shrunk: it holds {held} bytes of the {needed} that the tensor covers"
            )
