"""Every private name of torch that we use, each with a fallback or an error that names it.

Nothing here fails at import. ``PRIVATE_NAMES`` lists them all, for the tests that take each away.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

_COMPILING = "Routing inside torch.compile"

PRIVATE_NAMES = ["torch._assert_async"]  # The GPU's kernels call it, and cannot run without.
MISSING_NAMES: list[str] = []


class UnsupportedTorchError(RuntimeError):
    """This torch lacks something that a feature needs."""

    def __init__(self, name: str, feature: str) -> None:
        super().__init__(
            f"{feature} needs {name}, which torch {torch.__version__} lacks. Upgrade "
            "lanewise-kernels; plain calls such as lw.index_add and lw.cross_entropy still work."
        )


def _find(name: str, fallback: Any = None) -> Any:
    """Something that ``import torch`` has loaded."""
    PRIVATE_NAMES.append(name)
    found: Any = torch
    for part in name.split(".")[1:]:
        found = getattr(found, part, None)
    if found is None:
        MISSING_NAMES.append(name)
    return fallback if found is None else found


def _need(name: str, feature: str) -> Any:
    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedTorchError(name, feature)

    return _find(name, missing)


def _later(name: str) -> Callable[[], Any]:
    """Part of the compiler, which takes seconds to load and so is looked up when it runs."""
    PRIVATE_NAMES.append(name)

    def find() -> Any:
        module, _, attribute = name.rpartition(".")
        try:
            return getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError):
            raise UnsupportedTorchError(name, _COMPILING) from None

    return find


def _member(name: str) -> Callable[..., Any]:
    """Of an object. It takes the feature that needs it, or else a default."""
    PRIVATE_NAMES.append(name)
    attribute = name.rpartition(".")[2]

    def find(owner: Any, feature: str = "", default: Any = None) -> Any:
        found = getattr(owner, attribute, default)
        if found is None and feature:
            raise UnsupportedTorchError(name, feature)
        return found

    return find


# What surrounds a call ----------------------------------------------------------------------------

_keys_of = _find("torch._C._dispatch_keys")
_thread_keys = _find("torch._C._dispatch_tls_local_include_set")
_key_bits = _find("torch._C.DispatchKeySet.raw_repr")
_dispatch_mode = _find("torch._C._get_dispatch_mode")
_mode_keys = _find("torch._C._TorchDispatchModeKey")
_pre_hooks = _member("Module._forward_pre_hooks")
_dispatch_modes = _find("torch.utils._python_dispatch._get_current_dispatch_mode_stack", list)
transforms_active = _find("torch._C._are_functorch_transforms_active", lambda: True)
without_torch_function = _find("torch._C.DisableTorchFunction", nullcontext)
graph_is_kept = _find("torch._C._autograd._get_current_graph_task_keep_graph", lambda: True)
profiled_as = _find("torch._C._profiler._RecordFunctionFast", torch.profiler.record_function)
in_legacy_batch = _find("torch._C._functorch.is_legacy_batchedtensor", lambda tensor: False)
_forward_level = _member("torch.autograd.forward_ad._current_level")
is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]
_NO_DISPATCH = _find("torch.Tensor.__torch_dispatch__")
_STAND_INS = tuple(
    _find(f"torch._subclasses.{name}")
    for name in ("fake_tensor.FakeTensor", "functional_tensor.FunctionalTensor")
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
TRACEABLE_TYPES = (*PLAIN_TYPES, *filter(None, _STAND_INS))
"""Other subclasses with a dispatch of their own, such as DTensor, know only torch's operators."""


def _bits(*names: str) -> int:
    bits = 0
    for name in names:
        if _key_bits and (key := getattr(torch.DispatchKey, name, None)) is not None:
            bits |= _key_bits(torch.DispatchKeySet(key))
    return bits


_DENSE = _bits("CPU", "CUDA")
_ORDINARY = _DENSE | _bits(
    "BackendSelect", "ADInplaceOrView", "AutogradCPU", "AutocastCPU", "AutocastCUDA"
)
_MODES = _bits("Python", "PythonTLSSnapshot")
_RECORDERS = _bits("PreDispatch", "Functionalize")


def nothing_intercepts(*arguments: Any, except_modes: bool = False) -> bool:
    """Whether the dispatcher would do nothing but autograd and autocast for these arguments.

    False if that cannot be told, which costs a trip through the dispatcher.
    """
    if not (_keys_of and _thread_keys and _key_bits):
        return False
    bits = _key_bits(_thread_keys()) & ~(_MODES * except_modes)
    for argument in arguments:
        kind = type(argument)
        if kind in PLAIN_TYPES:
            bits |= _key_bits(_keys_of(argument))
        elif kind is list:
            if not nothing_intercepts(*argument):
                return False
        elif kind is not int and isinstance(argument, Tensor):
            return False
    return not bits & ~_ORDINARY


def is_recording(tensor: Tensor) -> bool:
    """Whether this call is being written into a graph, or only its shapes worked out."""
    if type(tensor) in _STAND_INS or is_tracing():
        return True
    if _thread_keys and _key_bits and _key_bits(_thread_keys()) & _RECORDERS:
        return True
    if not (_dispatch_mode and _mode_keys):
        return bool(torch.compiler.is_compiling())
    return any(_dispatch_mode(key) is not None for key in (_mode_keys.PROXY, _mode_keys.FAKE))


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass that would not know our operators."""
    kind = type(tensor)
    if kind in TRACEABLE_TYPES:
        return False
    return _NO_DISPATCH is None or kind.__torch_dispatch__ is not _NO_DISPATCH


def forward_ad_active() -> bool:
    """Whether a tensor may carry a tangent."""
    return bool(_forward_level(torch.autograd.forward_ad, default=0) >= 0)


def pre_hooks_of(module: torch.nn.Module) -> Any:
    """An ordered dictionary."""
    return _pre_hooks(module, "fuse")


def running_flop_tables() -> list[dict[Any, Any]]:
    """The formulas of each ``FlopCounterMode`` around this call."""
    if "torch.utils.flop_counter" not in sys.modules:
        return []
    counters = [getattr(mode, "counter", None) for mode in _dispatch_modes()]
    return [each.flop_registry for each in counters if each and hasattr(each, "flop_registry")]


def is_exporting_to_onnx() -> bool:
    """Without importing the exporter."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


# Operators and their derivatives ------------------------------------------------------------------

_TRANSFORMS = "Calling Lanewise under torch.func"
_below_autograd = _need("torch._C._AutoDispatchBelowAutograd", "Tracing Lanewise's operators")
_after_autograd = _find("torch._C._after_autograd_keyset")
forward_grad_enabled = _find("torch._C._is_fwd_grad_enabled", lambda: True)
set_forward_grad = _need("torch.autograd.forward_ad._set_fwd_grad_enabled", _TRANSFORMS)
single_level_functions = _need(
    "torch._functorch.utils.enable_single_level_autograd_function", _TRANSFORMS
)
_exclude_keys = _find("torch._C._ExcludeDispatchKeyGuard")
_skip_frames, _strategy, _action = (
    _find(f"torch._C._dynamo.eval_frame.{name}")
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)


class SingleLevelFunction(torch.autograd.Function.__base__):  # type: ignore[misc, name-defined]
    """Its ``apply`` records the current level only, and leaves ``torch.func`` to the dispatcher."""

    _compiled_autograd_key = staticmethod(_find("torch.autograd.Function._compiled_autograd_key"))


def below_autograd(op: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    """The rest of an operator's call, from its Autograd key."""
    with _below_autograd():
        if _after_autograd is None:
            return op(*args, **kwargs)
        return op.redispatch(keys & _after_autograd, *args, **kwargs)


without_autocast = _need("torch._C._DisableAutocast", "The fused head")
"""A context that an interrupt cannot leave behind."""


def without_cpu_autocast() -> Any:
    """A context that an interrupt cannot leave behind, where torch has one."""
    if _exclude_keys is None:
        return torch.autocast("cpu", enabled=False)
    return _exclude_keys(torch.DispatchKeySet(torch.DispatchKey.AutocastCPU))


def untraced(function: _Function) -> _Function:
    """Mark a function, and all that it calls, as not to be compiled.

    Around a graph break the compiler would otherwise take a kernel for the user's code.
    ``torch.compiler.disable`` does the same, but imports the compiler and slows every call.
    """
    if not (_skip_frames and _strategy and _action):
        disabled: _Function = torch.compiler.disable(function)
        return disabled
    _skip_frames(function.__code__, _strategy(_action.SKIP, _action.SKIP))
    return function


def never_the_outermost_frame(function: _Function) -> _Function:
    """Mark a wrapper that the compiler may inline, but must not compile for itself.

    It wraps many functions, which would then share one limit of recompilations.
    """
    if _skip_frames and _strategy and _action:
        _skip_frames(function.__code__, _strategy(_action.SKIP, _action.DEFAULT))
    return function


# Overriding ATen ----------------------------------------------------------------------------------

index_put_kernel = _find("torch.ops.aten._index_put_impl_.default")
"""What the backward of ``x[idx]`` calls. None if it is gone, and then ``enable()`` says so."""
embedding_bag_gradient = _find("torch.ops.aten._embedding_bag_dense_backward.default")
_kernel_at_key = _member("OpOverload._op_dk")
_remembered_kernels = _member("OpOverload._dispatch_cache")
_destroy = _find("torch.library.Library._destroy")


def unregister(library: torch.library.Library) -> None:
    """Without ``_destroy``, dropping the last reference to the library does this."""
    if _destroy:
        _destroy(library)


def forget_kernels_of(op: Any) -> None:
    """The compiler's dispatcher remembers which kernel each key led to, and would miss a change."""
    _remembered_kernels(op, default={}).clear()


def composite(op: Any) -> Callable[..., Any]:
    """The definition of an operator in terms of others."""
    return partial(_call_at_key, op, torch.DispatchKey.CompositeImplicitAutograd)


def with_autograd(op: Any) -> Callable[..., Any]:
    """Torch's own kernel that records an operator's derivatives, and then runs it."""
    return partial(_call_at_key, op, torch.DispatchKey.Autograd)


def _call_at_key(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel_at_key(op, "enable()")(*args, **kwargs)


# Deferred tensors ---------------------------------------------------------------------------------

_missing_before = len(MISSING_NAMES)
wrapper_subclass = _find("torch.Tensor._make_wrapper_subclass")
without_subclass_functions = _find("torch._C.DisableTorchFunctionSubclass")
without_python_dispatch = _find("torch._C._DisableTorchDispatch")
unsafe_view = _find("torch.ops.aten._unsafe_view.default")
copy_as = _find("torch.ops.aten._to_copy.default")
log_softmax = _find("torch.ops.aten._log_softmax.default")
_refuse_writable_pointers = _find("torch._C._set_throw_on_mutable_data_ptr")
_may_share_data = _find("torch.ops.aten._has_compatible_shallow_copy_type.default")
_saved_tensor_hooks = _find("torch._C._autograd._top_saved_tensors_default_hooks")
_version = _member("Tensor._version")
_storage_address = _member("UntypedStorage._cdata")
_local_tensor = _member("DTensor._local_tensor")
_refuse_all_pointers = _member("OnlyForGpus._set_storage_data_ptr_access_error_msg")
WHY_NO_DEFERRAL = next((f"this torch lacks {n}" for n in MISSING_NAMES[_missing_before:]), None)


def refuse_pointers(tensor: Tensor, message: str) -> None:
    """Make C++ raise this, where it would get a null pointer to the tensor's memory."""
    if refuse_all := _refuse_all_pointers(torch._C):
        refuse_all(_storage_address(Tensor.untyped_storage(tensor), "fuse"), message)
    else:  # It misses the untyped `const_data_ptr()`.
        _refuse_writable_pointers(tensor)


def before_setting_data(notify: Callable[[Tensor], None]) -> torch.library.Library:
    """``other.data = tensor`` asks no subclass, but it calls one operator, where this listens."""

    def may_share_data(other: Tensor, tensor: Tensor) -> Any:
        notify(tensor)
        return composite(_may_share_data)(other, tensor)

    library = torch.library.Library("aten", "IMPL")
    library.impl(_may_share_data, may_share_data, "PythonTLSSnapshot")  # Subclasses only.
    return library


def checkpointed_region() -> Any:
    """Equal for two calls if what autograd saves goes to the same place."""
    return _saved_tensor_hooks(True)


def local_tensor(distributed: Any) -> Any:
    """A DTensor's own, where ``to_local`` would give a new view."""
    return _local_tensor(distributed, "fuse")


def writes_to(tensor: Tensor) -> int:
    """How often it, or a view of it, has been changed in place."""
    return int(_version(tensor, "fuse"))


# The compiler -------------------------------------------------------------------------------------

InductorBackend = _find("torch._TorchCompileInductorWrapper")
"""What ``torch.compile`` calls with each graph by default. None if it is gone."""
OtherBackend = _find("torch._TorchCompileWrapper")
"""The same for any other backend."""
_reset_code_caches = _member("torch._dynamo.reset_code_caches")
_member("Marked._dynamo_marked_constant")
_schema = _member("OpOverload._schema")
_translator = _later("torch._dynamo.symbolic_convert.InstructionTranslator")
_attribute_source = _later("torch._dynamo.source.AttrSource")
_guards = _later("torch._dynamo.guards.GuardBuilder")
_install_guard = _later("torch._dynamo.guards.install_guard")
_detect_fake_mode = _later("torch._guards.detect_fake_mode")
_inductors_table = _later("torch._inductor.decomposition.select_decomp_table")
_table_in_use = _later("torch._inductor.compile_fx.select_decomp_table")
users_graph_pass = _later("torch._inductor.config.joint_custom_pre_pass")
graph_pass_base = _later("torch._inductor.custom_graph_pass.CustomGraphPass")
"""Inductor caches the result of a pass only if it derives from this."""
functional_call_of_mutation = _later(
    "torch._higher_order_ops.auto_functionalize.auto_functionalized"
)
"""Puts an operator that writes in place into a graph. Inductor then avoids the copy."""


def forget_compiled_code() -> None:
    """Make every function compile again, if any has."""
    if dynamo := sys.modules.get("torch._dynamo"):
        _reset_code_caches(dynamo, default=torch.compiler.reset)()


def guard_on(module: str, attribute: str) -> None:
    """Let the code that is being compiled run only while this attribute keeps its value."""
    source = _attribute_source()(_translator().current_tx().import_source(module), attribute)
    _install_guard()(source.make_guard(_guards().EQUALS_MATCH))


def constant_while_compiling(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_may_break() -> bool:
    """Whether the code that is being traced may be split. False if that cannot be told."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        strict = tracer.one_graph or tracer.output.current_tx.error_on_graph_break
        return bool(not strict and tracer.output.is_root_tracer())
    except (AttributeError, KeyError):
        return False


def certainly(condition: Any) -> bool:
    """Whether a condition on sizes always holds. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def example_of(size: Any) -> int | None:
    """What a dynamic size is in the call that is being compiled. Asking adds no guard."""
    return getattr(getattr(size, "node", None), "hint", None)


def schema_arguments(op: Any) -> Any:
    """Each has a ``name`` and a ``default_value``."""
    return _schema(op, _COMPILING).arguments


def fake_mode_of(tensors: Any) -> Any:
    """The mode in which to work out the shapes of a graph's new nodes."""
    return _detect_fake_mode()(tensors)


_decompositions: dict[Any, Callable[..., Any]] = {}


@contextmanager
def decomposing(replacements: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Try these before Inductor's own decompositions. They return ``NotImplemented`` to pass."""
    select = _table_in_use()
    module: Any = sys.modules["torch._inductor.compile_fx"]
    _decompositions.update(replacements)
    try:
        module.select_decomp_table = _select_decompositions
        yield
    finally:
        module.select_decomp_table = select


def _select_decompositions() -> dict[Any, Callable[..., Any]]:
    """No closure, because Inductor pickles it into its cache's key."""

    def first_of(ours: Callable[..., Any], theirs: Any, *args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        return theirs(*args, **kwargs) if result is NotImplemented and theirs else result

    table = _inductors_table()()
    chained = {op: partial(first_of, ours, table.get(op)) for op, ours in _decompositions.items()}
    return {**table, **chained}
