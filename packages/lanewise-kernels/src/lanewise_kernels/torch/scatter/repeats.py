"""Skip the checks and the reshaping of a GPU call that has been made before.

They depend only on the tensors' layouts, and would cost the host more than the launches do. What
can differ between two such calls, the memory behind the tensors, is looked at every time.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lanewise_kernels.torch import _backends, _compat
from lanewise_kernels.torch._memory import span_bytes
from lanewise_kernels.torch._report import count
from lanewise_kernels.torch.scatter.forms import Scatter
from lanewise_kernels.torch.scatter.run import serve

_MOST_REMEMBERED = 4096
_ALIGNMENT = 16


class _Known(NamedTuple):
    launches: Any
    spans: list[int]
    """The bytes that each tensor covers."""


_known: dict[Hashable, _Known] = {}


def add(
    operation: str,
    dest: Tensor,
    inputs: Sequence[Tensor | None],
    form: Callable[[], Scatter | None],
    settings: Hashable,
) -> str | None:
    """``serve`` the scatter that ``form`` makes from these tensors and ``settings`` alone."""
    if not (dest.is_cuda or _backends.forced == "triton"):
        return serve(operation, dest, form(), inputs)
    tensors = [dest, *[tensor for tensor in inputs if tensor is not None]]
    try:
        starts = [tensor.data_ptr() for tensor in tensors]
        layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]
    except RuntimeError:  # Sparse, nested or freed.
        return serve(operation, dest, form(), inputs)
    aligned = (starts[0] | starts[-1]) % _ALIGNMENT == 0
    key = operation, settings, _backends.forced, aligned, *layouts
    known = _known.get(key)
    if known and known.launches.are_current() and _memory_is_sound(tensors, starts, known.spans):
        with _compat.profiled_as(f"lanewise::{operation}"):
            known.launches(dest, tensors[-1], tuple(tensors[1:-1]))
        count(operation, "triton", tensors[-1])
        return None

    made: list[Any] = []
    why = serve(operation, dest, form(), inputs, made.append)
    if made and [tensor.data_ptr() for tensor in made[0][1:]] == starts:  # No tensor was copied.
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        _known[key] = _Known(made[0][0], [span_bytes(tensor) for tensor in tensors])
    return why


def _memory_is_sound(tensors: list[Tensor], starts: list[int], spans: list[int]) -> bool:
    """Whether every storage is whole, and no input overlaps the destination."""
    first, last, inputs = starts[0], starts[0] + spans[0], False
    for tensor, start, span in zip(tensors, starts, spans, strict=True):
        storage = tensor.untyped_storage()
        if start + span > storage.data_ptr() + storage.nbytes() or (
            inputs and first < start + span and start < last
        ):
            return False
        inputs = True
    return True
