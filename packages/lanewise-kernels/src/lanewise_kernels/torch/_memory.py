"""What the kernels must know about a tensor's memory before they touch it."""

from torch import Tensor

from lanewise_kernels.cpu_core import READS_WITHOUT_COPYING, address
from lanewise_kernels.routing import Backend
from lanewise_kernels.torch import _compat

_PRIVATE = "_lanewise_private_copy"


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
    start, other_start = address(one), address(other)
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


def snapshot(tensor: Tensor, backend: Backend, plain: bool) -> Tensor:
    """The tensor as it is now, for a backward that must not see what is written to it later.

    Autograd's version check cannot stand in: checkpointing, offloading and ``.data`` get past it.
    ``plain`` says that nothing intercepts the call, and that there are no tangents.
    """
    if plain and backend == "cpu" and _can_copy_on_write(tensor):
        lazy: Tensor = _compat.lazy_clone(tensor)
        return lazy
    # Copy on write is unsafe on a GPU. It moves the memory of a tensor that a captured graph may
    # still write to, copies outside the current stream, and makes `record_stream` do nothing.
    return as_private(tensor.clone()) if plain else tensor.clone()


def as_private(copy: Tensor) -> Tensor:
    """Mark a copy that only one node of the graph will save."""
    setattr(copy, _PRIVATE, True)
    return copy


def share(saved: Tensor) -> None:
    """Say that a second node saves this tensor, as one for a higher derivative does."""
    if hasattr(saved, _PRIVATE):
        delattr(saved, _PRIVATE)


def may_overwrite(saved: Tensor) -> bool:
    """Whether a backward may reuse a saved tensor's memory: it is ours, and is not read again."""
    return hasattr(saved, _PRIVATE) and not _compat.graph_is_kept()


def _can_copy_on_write(tensor: Tensor) -> bool:
    if not (_compat.lazy_clone and READS_WITHOUT_COPYING):
        return False
    storage = tensor.untyped_storage()
    # NumPy and other processes would write behind torch's back. And a write anywhere copies the
    # whole storage, which a loop that fills one buffer would pay for at every step.
    return storage.resizable() and not storage.is_shared() and 4 * tensor.nbytes > 3 * len(storage)
