"""How a kernel becomes a torch operator. Every operation is bound this way.

An ``Operator`` is registered as ``torch.ops.lanewise.NAME``, with its derivatives at the Autograd
key, one level at a time like those of torch's own operators. So they compose with ``torch.func``
and ``torch.compile``, where ``torch.library.register_autograd`` has no forward mode. A plain eager
call skips the dispatcher, whose two trips through Python would cost more than a launch.
"""

import ast
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lanewise_kernels.torch import _compat

_Function = TypeVar("_Function", bound=Callable[..., Any])

_library = torch.library.Library("lanewise", "FRAGMENT")


class Rules(_compat.SingleLevelFunction):
    """An operator's derivatives. ``forward(ctx, run, *args)`` calls ``run`` and saves its needs."""

    @staticmethod
    def for_outer_tangents() -> Any:
        """``jvp`` runs with forward mode off, but a transform around this one needs it."""
        return _compat.set_forward_grad(True)


class Operator:
    """Called with every argument of its schema, by position.

    ``kernel`` works below autograd and counts the call, with the schema's defaults.
    ``fake`` gives the outputs' shapes. ``batch(size, dims, *args)`` is the rule for
    ``vmap``, and returns the outputs and their batch dimensions.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        kernel: Callable[..., Any],
        fake: Callable[..., Any] = lambda *args, **kwargs: None,
        rules: type[Rules] | None = None,
        batch: Callable[..., Any] | None = None,
    ) -> None:
        self.kernel, self.rules = _compat.untraced(kernel), rules
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.lanewise, name).default
        declared = _declared_arguments(schema)
        self._defaults = {name: default for name, default, _ in declared}
        self._keywords = tuple(name for name, _, keyword_only in declared if keyword_only)
        self._positional = len(declared) - len(self._keywords)

        _library.impl(name, self.kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, fake, lib=_library)
        if rules:
            _library.impl(name, self._at_autograd_key, "Autograd", with_keyset=True)
        if batch:

            @_compat.untraced
            def batched(info: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
                args = self._complete(args, kwargs)
                return batch(info.batch_size, (*dims, *[None] * (len(args) - len(dims))), *args)

            torch.library.register_vmap(self.op, batched, lib=_library)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _compat.nothing_intercepts(*args):
            return self.op(*args[: self._positional], **self._by_keyword(args))
        if self.rules and needs_derivative(*args):
            return self.rules.apply(self.kernel, *args)
        return self.kernel(*args)

    def one_by_one(self, size: int, dims: Any, args: Any) -> list[Any]:
        """The results for each member of a batch that cannot be folded into one call."""

        def member(argument: Any, dim: Any, i: int) -> Any:
            if isinstance(dim, list):
                return [member(*pair, i) for pair in zip(argument, dim, strict=True)]
            return argument if dim is None else argument.select(dim, i)

        pairs = list(zip(args, dims, strict=True))
        return [self(*(member(*pair, i) for pair in pairs)) for i in range(size)]

    def _by_keyword(self, args: tuple[Any, ...]) -> dict[str, Any]:
        return {name: args[self._positional + i] for i, name in enumerate(self._keywords)}

    def _complete(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The dispatcher leaves out the arguments that have their default."""
        omitted = list(self._defaults.items())[len(args) :]
        return *args, *(kwargs.get(name, default) for name, default in omitted)

    @_compat.untraced
    def _at_autograd_key(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        assert self.rules

        def below(*args: Any) -> Any:
            positional, by_keyword = args[: self._positional], self._by_keyword(args)
            return _compat.below_autograd(self.op, keys, positional, by_keyword)

        if not _compat.transforms_active():
            return self.rules.apply(below, *self._complete(args, kwargs))
        backward, forward = torch.is_grad_enabled(), _compat.forward_grad_enabled()

        def below_with_modes(*args: Any) -> Any:
            # A Function's forward runs with both modes off, but outer transforms need them.
            with torch.set_grad_enabled(backward), _compat.set_forward_grad(forward):
                return below(*args)

        with _compat.single_level_functions():
            return self.rules.apply(below_with_modes, *self._complete(args, kwargs))


def _declared_arguments(schema: str) -> list[tuple[str, Any, bool]]:
    """Each argument's name and default, and whether it is given by keyword only."""
    declared, keyword_only = [], False
    for argument in schema.rpartition(") ->")[0].removeprefix("(").split(", "):
        if argument == "*":
            keyword_only = True
        else:
            name, _, default = argument.rpartition(" ")[2].partition("=")
            declared.append((name, ast.literal_eval(default or "None"), keyword_only))
    return declared


def needs_derivative(*args: Any) -> bool:
    """Whether autograd, in either direction, may want to see a call with these arguments."""
    if torch.is_grad_enabled():
        for argument in args:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return _compat.forward_ad_active()


def with_batch_at(position: int, tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For a ``vmap`` rule: the tensor with its batch moved, or broadcast, to this position."""
    if dim is None:
        tensor, dim = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(dim, position)


def why_not_ours(*tensors: Any) -> str | None:
    """Why an explicit function must call torch's own, whatever the sizes."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            return REFUSED
        if _compat.has_own_dispatch(tensor):
            return SUBCLASS
        if tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
            return NOT_DENSE
    return None


def leaves_python() -> bool:
    """Whether the call is being exported to where only torch's own operators exist."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return _compat.is_tracing() or (
        torch.compiler.is_exporting() and _compat.is_exporting_to_onnx()
    )


def scripted_as(portable: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Let ``torch.jit.script`` compile another function in the place of the decorated one."""

    def mark(function: _Function) -> _Function:
        function.__prepare_scriptable__ = lambda: portable  # type: ignore[attr-defined]
        return function

    return mark


def widened(tensor: Tensor) -> Tensor:
    """Torch's operators are accurate for half precision if they get it as float32."""
    is_half = tensor.dtype == torch.float16 or tensor.dtype == torch.bfloat16
    return tensor.float() if is_half else tensor


REFUSED = "the arguments are empty, or not of a form that the kernels take"
NOT_DENSE = "the tensor is not dense"
SUBCLASS = "a tensor is of a subclass"
