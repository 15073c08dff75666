"""A tensor that is computed only if somebody reads it.

A ``Deferred`` has the real shape, strides, dtype and ``grad_fn``, but no memory. Its ``Recipe``
says how to compute it, and which operators can do without. Three rules keep it equal to the plain
tensor.

1. A recipe owns copies of its operands. Fused optimizers and ``.data`` write without a trace, so
   no check could tell that a borrowed one had changed.
2. The laziness is below autograd. Views, in-place operators, hooks and custom functions are
   therefore PyTorch's own. An operator that the recipe does not know gives it memory, and runs.
3. A fused consumer is a ``short_cut`` past the tensor's graph. The backward takes the long way
   instead if anybody has asked for the tensor's gradient.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lanewise_kernels.torch import _compat
from lanewise_kernels.torch._operator import leaves_python
from lanewise_kernels.torch._report import count
from lanewise_kernels.torch.fusing.compiling import UnlessFusable

aten = torch.ops.aten

_VIEWS = {
    *(aten.view.default, _compat.unsafe_view, aten.alias.default, aten.detach.default),
    *(aten.slice.Tensor, aten.select.int, aten.unsqueeze.default, aten.expand.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.transpose.int, aten.permute.default, aten.t.default),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
}
# These reach the memory without an operator.
_RAW_READERS = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "numpy", "tolist", "__array__"),
    *("__dlpack__", "__reduce_ex__", "__deepcopy__", "__repr__", "__format__", "share_memory_"),
    *("is_shared", "apply_", "map_", "map2_"),
    *("__float__", "__complex__"),  # As `torch.tensor([z[0], z[1]])` calls them.
}
_GRADIENT_READERS = {
    *(Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward),
    Tensor.grad_fn.__get__,  # type: ignore[union-attr]
}
_NO_MEMORY = (
    "lanewise_kernels.torch.fuse has put off computing this tensor, and C++ code has reached for "
    "its memory without an operator. Call tensor.data_ptr() first, which computes it."
)
_REPLAYED = (
    "lanewise_kernels.torch.fuse put off computing this tensor during a graph capture, so it can "
    "be read but has no memory to write to. Clone it, or call tensor.data_ptr() in the capture."
)


@dataclass
class Watch:
    """Shared by a deferred tensor and all that are made from it."""

    region: Any = field(default_factory=_compat.checkpointed_region)
    wanted: bool = False
    """Whether anybody has asked for the gradient of one of them."""
    captured: bool = False
    """Whether the operands belong to a captured graph, whose every replay writes them anew."""


class Recipe(ABC):
    """A contiguous buffer that has not been computed. The views of a tensor share one."""

    operation: ClassVar[str]
    """The row of ``report()`` that says who needed the buffer."""
    noun: ClassVar[str]
    """What the buffer is called there, in the plural."""

    def __init__(self, operands: Sequence[Tensor | None], watch: Watch | None = None) -> None:
        self.operands = tuple(operands)
        """Private copies, with their history. The first gives the device."""
        self.watch = watch or Watch()
        self.value: Tensor | None = None

    @abstractmethod
    def compute(self) -> Tensor:
        """The buffer, in memory of its own. Autograd and autocast are off."""

    def below_autograd(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An ATen operator's result without the buffer, or ``NotImplemented``.

        It may be a ``Deferred`` with a new recipe that shares ``watch``. Autograd records torch's
        own derivative for it, and nothing that is done here. Views never arrive.
        """
        return NotImplemented

    def above_autograd(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A torch function's result without the buffer, or ``NotImplemented``.

        One that is computed from ``operands`` needs ``may_fuse``, and goes through ``short_cut``.
        """
        return NotImplemented


class Deferred(Tensor):
    """A view of a recipe's buffer. Of an operator's pending arguments, the first one is asked."""

    recipe: Any
    """None once the tensor has memory."""
    watch: Watch
    _like: Tensor
    _direct: bool

    @staticmethod
    def __new__(cls, recipe: Recipe, like: Tensor) -> "Deferred":
        """``like`` is on the meta device, and gives the layout and the dtype."""
        first: Any = recipe.operands[0]
        layout = like.shape, like.stride(), like.storage_offset()
        self: Deferred = _compat.wrapper_subclass(
            cls, *layout, dtype=like.dtype, device=first.device
        )
        self.recipe, self.watch, self._like, self._direct = recipe, recipe.watch, like, True
        with _compat.without_subclass_functions():
            _compat.refuse_pointers(self, _NO_MEMORY)
        return self

    @classmethod
    @_compat.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_dynamo_compiling():  # It has been computed: see `_flatten`.
            with _compat.without_subclass_functions():
                return func(*args, **kwargs)
        if any(kind not in (cls, Tensor) for kind in types):  # Another subclass must have its say.
            args, kwargs = replaced(cls, lambda each: each.plain(name), (args, kwargs))
            return func(*args, **kwargs)
        with _compat.without_subclass_functions():
            if name in _RAW_READERS:
                args = replaced(cls, lambda each: each.plain(name), args)
            elif name == "__set__":
                args[0].fill("setting an attribute")
            elif asks_for_gradient(func, args):
                for each in _deferred_among(args, kwargs):
                    each.watch.wanted = True
            elif name == "__get__" or _compat.is_tracing():
                pass  # A trace would record a recipe's operands as constants.
            elif _enters_a_checkpoint(name, args, kwargs):
                args, kwargs = replaced(
                    cls, lambda each: each.plain("a checkpoint"), (args, kwargs)
                )
            elif pending := _pending_among(args, kwargs):
                result = pending[0].recipe.above_autograd(func, args, kwargs)
                if result is not NotImplemented:
                    return result
            return func(*args, **kwargs)

    @classmethod
    @_compat.untraced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with _compat.without_subclass_functions():
            pending = _pending_among(args, kwargs)
            is_view = func in _VIEWS and not torch.is_inference_mode_enabled()
            if not is_view and any(each._is_replayed() for each in pending):
                return _on_snapshots(func, args, kwargs)
            if pending and not torch.is_inference_mode_enabled():
                result = _lazily(pending, func, args, kwargs)
                if result is not NotImplemented:
                    return result
            if any(kind is not cls for kind in types):
                args, kwargs = replaced(cls, lambda each: each.plain(str(func)), (args, kwargs))
                return func(*args, **kwargs)
            for each in _deferred_among(args, kwargs):
                each.fill(str(func))
            with _compat.without_python_dispatch():
                return func(*args, **kwargs)

    def _flatten(self) -> Any:
        self.fill("compiled code")  # The compiler's guards call this before every run.
        return ["_for_compiler"], None

    __tensor_flatten__ = UnlessFusable(_flatten, lambda self: self.may_fuse())

    @property
    def _for_compiler(self) -> Tensor:
        with _compat.without_python_dispatch():  # The compiler's own modes may be on.
            return self.plain("compiled code").detach()

    def _is_view(self) -> bool:
        return False  # The compiler would replay the view on a stand-in of this class.

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *layout: Any) -> Tensor:
        return inner["_for_compiler"]  # Once it has memory, it is as good as a plain tensor.

    def as_subclass(self, cls: Any) -> Any:
        """Torch's own bypasses ``__torch_function__``."""
        return self.plain("as_subclass").as_subclass(cls)

    def plain(self, reader: str) -> Tensor:
        """A view of no subclass."""
        if self._is_replayed():
            with _compat.without_subclass_functions():
                vars(self)["_latest"] = snapshot = self.clone()  # Its pointer may be kept.
            return snapshot
        self.fill(reader)
        with _compat.without_python_dispatch():
            return Tensor.as_subclass(self, Tensor)

    def _is_replayed(self) -> bool:
        pending = self.watch.captured and is_pending(self)
        return pending and not torch.cuda.is_current_stream_capturing()

    def _snapshot(self, reader: str) -> Tensor:
        with _compat.without_subclass_functions():
            layout = self.shape, self.stride(), self.storage_offset()
            return self._computed(reader).as_strided(*layout)

    def _computed(self, reader: str) -> Tensor:
        recipe: Recipe = self.recipe
        count(recipe.operation, "stock", self, f"{reader} needed the whole {recipe.noun}")
        with torch.no_grad(), _compat.without_autocast():
            return recipe.compute()

    def fill(self, reader: str) -> None:
        """Give the tensor its memory."""
        if (recipe := self.recipe) is None:
            return
        if self._is_replayed():
            raise RuntimeError(_REPLAYED)
        with _compat.without_subclass_functions(), torch.inference_mode(False), torch.no_grad():
            if recipe.value is None:
                recipe.value = self._computed(reader)
            layout = self.shape, self.stride(), self.storage_offset()
            with _compat.without_python_dispatch():
                # `set_` would read the old pointer, which a GPU's torch has been told to refuse.
                self.data = recipe.value.as_strided(*layout)
        self.recipe = None

    def may_fuse(self) -> bool:
        """Whether a consumer may work from the recipe's operands instead."""
        return self.may_skip() and (not torch.is_grad_enabled() or self._is_direct())

    def may_skip(self) -> bool:
        """The same, for one who knows that the tensor's history is the recipe's."""
        # By a checkpoint's second run, a tensor from outside it might have been computed.
        if not is_pending(self) or self.watch.region != _compat.checkpointed_region():
            return False
        if _compat.transforms_active() or _compat.forward_ad_active():
            return False
        return not (torch.is_grad_enabled() and self.watch.wanted)

    def _is_direct(self) -> bool:
        """Whether its gradient would reach the operands through the recipe and nothing else."""
        if (node := self.grad_fn) is None:
            tensors = self, *self.recipe.operands
            return not any(each is not None and each.requires_grad for each in tensors)
        foreign = isinstance(node, BackwardCFunction) and not hasattr(node, "deferred_gradients")
        return self._direct and not foreign and _compat.writes_to(self) == 0


Gradients = Callable[..., Sequence[Tensor | None]]


def defer(
    recipe: Recipe,
    shape: Sequence[int],
    dtype: torch.dtype,
    gradients: Gradients,
    saved: Sequence[Tensor] | None = None,
) -> Tensor:
    """The recipe's tensor, in autograd's graph. Ask ``why_not_now`` and ``is_plain`` first.

    ``gradients(upstream, needed, *operands)`` serves the uses that were not fused. It must be
    differentiable, and must not hold the recipe, which a kept graph would then keep. It gets
    ``saved`` in place of the operands, if that is all it needs.
    """
    _listen_for_data()
    first: Any = recipe.operands[0]
    recipe.watch.captured = first.is_cuda and torch.cuda.is_current_stream_capturing()
    like = torch.empty(shape, dtype=dtype, device="meta")
    backward = gradients, recipe.operands if saved is None else saved
    made: Tensor = _Origin.apply(recipe, like, backward, *recipe.operands)  # type: ignore[no-untyped-call]
    return made


@functools.cache
def _listen_for_data() -> torch.library.Library:
    def fill(tensor: Tensor) -> None:
        if isinstance(tensor, Deferred):
            tensor.fill("another tensor's data")

    return _compat.before_setting_data(fill)


class _Origin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, like: Tensor, backward: Any, *operands: Any) -> Tensor:
        ctx.deferred_gradients, saved = backward
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return Deferred(recipe, like)

    @staticmethod
    @_compat.untraced
    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        needed = ctx.needs_input_grad[3:]
        if upstream is None:
            return (None,) * (3 + len(needed))
        return None, None, None, *ctx.deferred_gradients(upstream, needed, *ctx.saved_tensors)


def why_not_now() -> str | None:
    """Why nothing can be deferred in this call. Compiled code must ask before it gets here."""
    if leaves_python() or _compat.transforms_active() or _compat.forward_ad_active():
        return "an export, torch.func or forward-mode autograd needs plain tensors"
    if torch.is_inference_mode_enabled():
        return "inference mode needs plain tensors"
    return _compat.WHY_NO_DEFERRAL


def is_plain(item: Any) -> bool:
    """Whether it is a dense tensor of no subclass, which no recorder or transform is following."""
    if type(item) not in _compat.PLAIN_TYPES or item.is_nested or item.layout != torch.strided:
        return False
    return not _compat.is_recording(item)


def is_pending(item: Any) -> bool:
    """Whether it is a deferred tensor whose buffer nobody has needed yet."""
    return isinstance(item, Deferred) and item.recipe is not None and item.recipe.value is None


def _lazily(pending: list[Deferred], func: Any, args: Any, kwargs: Any) -> Any:
    first = pending[0]
    if func in _VIEWS:
        like = func(first._like, *args[1:], **kwargs)
        several = isinstance(like, (list, tuple))
        result: Any = [Deferred(first.recipe, each) for each in (like if several else [like])]
        result = result if several else result[0]
    else:
        result = first.recipe.below_autograd(func, args, kwargs)
    if made := _deferred_among(result):
        followed = torch.is_grad_enabled() and func is not aten.detach.default
        direct = followed and all(each._is_direct() for each in pending)
        for each in made:
            each._direct = direct
    return result


def _enters_a_checkpoint(name: str, *trees: Any) -> bool:
    """Its second run may get a plain tensor, and ``enable()`` must route both runs alike."""
    in_place = name.endswith("_") and not name.endswith("__")
    if in_place or (region := _compat.checkpointed_region()) is None:
        return False
    return any(each.watch.region != region for each in _deferred_among(*trees))


def _on_snapshots(func: Any, args: Any, kwargs: Any) -> Any:
    """Memory that a tensor got after its capture would miss the next replay."""
    made: list[Tensor] = []

    def snapshot(tensor: Deferred) -> Tensor:
        made.append(
            tensor._snapshot(str(func)) if tensor._is_replayed() else tensor.plain(str(func))
        )
        return made[-1]

    args, kwargs = replaced(Deferred, snapshot, (args, kwargs))
    result = func(*args, **kwargs)
    if any(result is each for each in made):
        raise RuntimeError(_REPLAYED)
    return result


def replaced(kind: type, replace: Callable[[Any], Any], tree: Any) -> Any:
    """A call's arguments, with something else for the instances."""
    if isinstance(tree, kind):
        return replace(tree)
    if type(tree) is dict:
        return {key: replaced(kind, replace, each) for key, each in tree.items()}
    if isinstance(tree, (list, tuple)) and among(kind, tree):
        items = [replaced(kind, replace, each) for each in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def among(kind: type, *trees: Any) -> list[Any]:
    """The instances in a call's arguments."""
    found = []
    for item in trees:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)):
            found += among(kind, *(item.values() if isinstance(item, dict) else item))
    return found


def _deferred_among(*trees: Any) -> list[Deferred]:
    return among(Deferred, *trees)


def _pending_among(*trees: Any) -> list[Deferred]:
    return [each for each in _deferred_among(*trees) if is_pending(each)]


def asks_for_gradient(func: Any, args: Any) -> bool:
    """FSDP does not: it hooks every output only to learn when the backward starts."""
    if func not in _GRADIENT_READERS:
        return False
    module = getattr(getattr(args[-1], "func", args[-1]), "__module__", None) or ""
    return not module.startswith("torch.distributed.fsdp.")
