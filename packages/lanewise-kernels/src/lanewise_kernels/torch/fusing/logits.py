"""Deferred logits: some rows and classes of a head's product, then a few elementwise steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lanewise_kernels.cpu_core import on_reused_pages
from lanewise_kernels.head import plan
from lanewise_kernels.torch import _backends, _compat
from lanewise_kernels.torch._operator import REFUSED
from lanewise_kernels.torch.fusing import logit_readers
from lanewise_kernels.torch.fusing.deferred import Deferred, Recipe, Watch, defer, is_plain
from lanewise_kernels.torch.fusing.logit_readers import Form
from lanewise_kernels.torch.head.linear import NOT_PLAIN, Linear, fits, product_dtype
from lanewise_kernels.torch.head.run import OPERATION

aten = torch.ops.aten

_SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_ROW_BY_ROW = {aten.argmax.default: 1, aten.max.dim: 1, aten.topk.default: 2}
"""With the position of the argument that gives the dimension."""
_SUMS = (Tensor.add, Tensor.__add__, torch.add)
_OWNED = "_lanewise_copy_for_logits"

Step = tuple[Any, ...]
"""A function of a matrix of logits, and its other arguments."""


def why_not_deferred(linear: Linear, classes: int | None = None) -> str | None:
    """Of this call. ``classes`` is the number to judge its size by, if not its own."""
    tensors: Any = [each for each in linear[:3] if each is not None]
    if not all(map(is_plain, tensors)):
        return NOT_PLAIN
    if not (fits(linear) and all(t.device == linear.input.device and t.numel() for t in tensors)):
        return REFUSED
    if not any(each.requires_grad for each in tensors):
        return "the logits need no gradient"
    why = _backends.place_of(linear.input).why_stock
    return why or why_too_small(linear.input, classes or len(linear.matrix))


def why_too_small(hidden: Tensor, classes: int) -> str | None:
    """The compiler can trace this."""
    if _backends.forced:
        return None
    width = hidden.shape[-1]
    return plan.why_not_deferred(hidden.numel() // width, width, classes, hidden.is_cuda)


def deferred_logits(linear: Linear) -> Tensor:
    """For a layer that fits. Under autocast, PyTorch would have made the same copies."""
    dtype = product_dtype(linear.input)
    copies = [
        None if t is None else on_reused_pages(t.new_empty(t.shape, dtype=dtype)).copy_(t)
        for t in linear[:3]
    ]
    whole = Selection(None, linear.input.shape[:-1], range(len(linear.matrix)))
    return defer(Logits(copies, whole), (*whole.shape, len(whole.classes)), dtype, _gradients)


def _gradients(
    upstream: Tensor, needed: Sequence[bool], hidden: Tensor, matrix: Tensor, _: Any
) -> Sequence[Tensor | None]:
    flat = upstream.reshape(-1, len(matrix))
    return (
        (flat @ matrix).view(hidden.shape) if needed[0] else None,
        flat.t() @ hidden.view(len(flat), -1) if needed[1] else None,
        flat.sum(0) if needed[2] else None,
    )


class Selection(NamedTuple):
    """A part of the head's product."""

    rows: Tensor | None
    """Which token each row comes from, or None for all in order."""
    shape: Sequence[int]
    """Of the rows."""
    classes: range


class Logits(Recipe):
    operation, noun = OPERATION, "logits"

    def __init__(
        self,
        operands: Sequence[Tensor | None],
        part: Selection,
        steps: tuple[Step, ...] = (),
        watch: Watch | None = None,
    ) -> None:
        super().__init__(operands, watch)
        self._part, self._steps = part, steps

    def compute(self) -> Tensor:
        return self._values(self._part)

    def above_autograd(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not (args and isinstance(args[0], Deferred) and args[0].recipe is self):
            return NotImplemented
        if func in _SUMS and len(args) == 2 and _is_bias(args[1], args[0]):
            copy = args[1].clone()  # Here, where a learned one keeps its history.
            setattr(copy, _OWNED, True)
            return func(args[0], copy, **kwargs)
        return logit_readers.read(func, args, kwargs)

    def below_autograd(self, func: Any, args: Any, kwargs: Any) -> Any:
        logits = args[0]
        if not (isinstance(logits, Deferred) and logits.recipe is self and logits.dim()):
            return NotImplemented
        if func in _ROW_BY_ROW:
            return self._row_by_row(func, logits, args, kwargs)
        if func in (aten.index.Tensor, aten.index_select.default):
            return self._chosen_rows(func, logits, *args[1:])
        dtype, step, needs_classes = logits.dtype, (func, *args[1:]), False
        if func is _compat.copy_as:
            dtype = kwargs.get("dtype") or dtype
            moved = kwargs.get("device") not in (None, logits.device) or kwargs.get("pin_memory")
            if moved or dtype not in _backends.FLOAT_DTYPES:
                return NotImplemented
            step = Tensor.to, dtype
        elif func is aten.add.Tensor and hasattr(args[1], _OWNED) and not kwargs:
            dtype, needs_classes = torch.promote_types(dtype, args[1].dtype), True
        elif func is _compat.log_softmax and _is_last(args[1], logits):
            dtype, needs_classes = torch.float32 if args[2] else dtype, True
            step = torch.log_softmax, -1, dtype
        elif func is aten.clone.default:
            step = ()
        elif not (func is aten.tanh.default or (func in _SCALINGS and _is_factor(args[1]))):
            return NotImplemented
        steps = (*self._steps, step) if step else self._steps
        layout = kwargs.get("memory_format") or torch.preserve_format
        if layout == torch.preserve_format and not needs_classes and self._is_all(logits):
            like = torch.empty_strided(logits.shape, logits.stride(), dtype=dtype, device="meta")
            return Deferred(Logits(self.operands, self._part, steps, self.watch), like)
        in_order = layout == torch.contiguous_format or (
            layout == torch.preserve_format and _is_in_order(logits)
        )
        part = self.part_of(logits, -1) if in_order else None
        return NotImplemented if part is None else self._derived(part, steps, dtype)

    def part_of(self, logits: Tensor, dim: int) -> Selection | None:
        """What a view of this buffer shows, if ``dim`` runs along classes and the rest do not."""
        own, sizes, strides = self._part, [*logits.shape], [*logits.stride()]
        size, stride, length = sizes.pop(dim), strides.pop(dim), len(own.classes)
        first_row, first = divmod(int(logits.storage_offset()), length)
        strides = [stride * (size > 1) for size, stride in zip(sizes, strides, strict=True)]
        if not logits.numel() or stride != 1 or first + size > length:
            return None
        # A bias and a log-softmax belong to all of the buffer's classes.
        by_class = any(step[0] in (aten.add.Tensor, torch.log_softmax) for step in self._steps)
        if any(each % length for each in strides) or (size < length and by_class):
            return None
        rows, count = own.rows, math.prod(own.shape)
        strides = [each // length for each in strides]
        if math.prod(sizes) != count or not _is_dense(sizes, strides):
            rows = torch.arange(count, device=logits.device) if rows is None else rows
            rows = rows.as_strided(sizes, strides, first_row).flatten().clone()
        return Selection(rows, sizes, own.classes[first : first + size])

    def form_of(self, logits: Tensor, dim: int) -> Form | None:
        """The head that would give these logits in one go, if there is one."""
        part, scale, cap, normalised = self.part_of(logits, dim), 1.0, None, False
        if part is None:
            return None
        hidden, matrix, bias = self._operands_of(part)[:3]
        for func, *others in self._steps:  # They come to `cap * tanh(scale * (product + bias))`.
            if func is torch.log_softmax or func is Tensor.to:
                lossless = (matrix.dtype, torch.promote_types(matrix.dtype, torch.float32))
                if others[-1] not in lossless or (normalised and func is torch.log_softmax):
                    return None
                normalised |= func is torch.log_softmax
            elif normalised or (cap is not None and func not in _SCALINGS):
                return None
            elif func in _SCALINGS:
                factor = others[0] ** _SCALINGS[func]
                scale, cap = (scale * factor, None) if cap is None else (scale, cap * factor)
            elif func is aten.tanh.default:
                cap = 1.0
            else:
                added = others[0].reshape(-1) / scale
                bias = (added if bias is None else bias + added).to(matrix.dtype)
        hidden = hidden.view(*part.shape, -1)
        return Form(Linear(hidden, matrix, bias, scale * (cap or 1), cap), normalised)

    def _operands_of(self, part: Selection) -> Linear:
        hidden, matrix, bias = list[Any](self.operands)
        hidden = hidden.view(-1, hidden.shape[-1])
        hidden = hidden if part.rows is None else hidden.index_select(0, part.rows)
        if len(part.classes) < len(matrix):
            span = slice(part.classes.start, part.classes.stop)
            matrix, bias = matrix[span], None if bias is None else bias[span]
        return Linear(hidden, matrix, bias)

    def _values(self, part: Selection) -> Tensor:
        value = F.linear(*self._operands_of(part)[:3])
        for func, *others in self._steps:
            value = func(value, *others)
        return value.view(-1, len(part.classes))

    def _derived(self, part: Selection, steps: tuple[Step, ...], dtype: torch.dtype) -> Tensor:
        like = torch.empty(*part.shape, len(part.classes), dtype=dtype, device="meta")
        return Deferred(Logits(self.operands, part, steps, self.watch), like)

    def _is_all(self, logits: Tensor) -> bool:
        size = math.prod(self._part.shape) * len(self._part.classes)
        return logits.numel() == size and 0 not in logits.stride()

    def _chosen_rows(self, func: Any, logits: Tensor, *how: Any) -> Any:
        """The same operator chooses among the rows' numbers."""
        if func is aten.index.Tensor:
            masks = torch.bool, torch.uint8
            used = sum(i.dim() if i is not None and i.dtype in masks else 1 for i in how[0])
            leaves_classes = used < logits.dim()
        else:
            leaves_classes = not _is_last(how[0], logits) and logits.dim() > 1
            how = how[0] + logits.dim() * (how[0] < 0), how[1]
        if not leaves_classes or (part := self.part_of(logits, -1)) is None:
            return NotImplemented
        rows = func(_numbers(part, logits).view(part.shape), *how)
        chosen = Selection(rows.flatten().clone(), rows.shape, part.classes)
        return self._derived(chosen, self._steps, logits.dtype)

    def _row_by_row(self, func: Any, logits: Tensor, args: Any, kwargs: Any) -> Any:
        """From the very values that a reader would get, a chunk of rows at a time."""
        at, others = _ROW_BY_ROW[func], list(args[1:])
        dim = args[at] if len(args) > at else -1 if func is aten.topk.default else None
        if dim is None or not _is_last(dim, logits) or (part := self.part_of(logits, -1)) is None:
            return NotImplemented
        others[at - 1 : at] = [-1]
        rows = _numbers(part, logits)
        step = plan.chunk_rows(len(rows), len(part.classes), 4, buffers=1 + bool(self._steps))
        with torch.no_grad(), _compat.without_autocast():
            found = [
                func(self._values(part._replace(rows=some)), *others, **kwargs)
                for some in rows.split(step)
            ]

        def joined(pieces: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(pieces)).view((*part.shape, *pieces[0].shape[1:])).clone()

        several = isinstance(found[0], tuple)
        return tuple(map(joined, zip(*found, strict=True))) if several else joined(found)


def _numbers(part: Selection, like: Tensor) -> Tensor:
    count = math.prod(part.shape)
    return torch.arange(count, device=like.device) if part.rows is None else part.rows


def _is_last(dim: int, tensor: Tensor) -> bool:
    return dim in (-1, tensor.dim() - 1)


def _is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    return all(strides[i] == math.prod(sizes[i + 1 :]) for i, n in enumerate(sizes) if n > 1)


def _is_in_order(tensor: Tensor) -> bool:
    """Whether an elementwise operator would give a contiguous result."""
    strides = [each for each, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def _is_factor(item: Any) -> bool:
    return isinstance(item, (int, float)) and 0 < item < math.inf


def _is_bias(item: Any, logits: Tensor) -> bool:
    if not (is_plain(item) and 0 < item.dim() <= logits.dim() and item.device == logits.device):
        return False
    alike = item.dtype in (logits.dtype, torch.float32)
    return bool(alike and item.numel() == item.shape[-1] == logits.shape[-1])
