"""Primitives that lower to the C++ core on the CPU, to Pallas on a GPU, or to plain ``lax``.

The choice waits for lowering, since only then is the platform known. ``custom_vjp`` would have no
forward mode and ``ffi_call`` cannot be transposed, hence primitives of our own. They take arrays of
any rank, because XLA's CPU compiler copies a bfloat16 array to reshape it.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from lanewise_kernels import native

Rule = Callable[..., Any]


class FallbackWarning(UserWarning):
    """JAX cannot use the C++ core or a Pallas kernel, so the slower ``lax`` kernels run."""


@functools.cache
def core_is_usable() -> bool:
    """Register the handlers, or warn once."""
    reason = _register_handlers()
    if reason:
        warnings.warn(
            f"{reason}. On the CPU, Lanewise uses plain lax instead: as accurate, but slower.",
            FallbackWarning,
            stacklevel=1,
        )
    return not reason


def _register_handlers() -> str | None:
    """Why they cannot be used, if they cannot."""
    if native.WHY_MISSING:
        return f"lanewise-kernels has no CPU core: {native.WHY_MISSING}"
    try:
        # Until the backend has started, JAX only queues a handler, and a refusal would then
        # surface as a failure of the backend itself.
        jax.devices("cpu")
        for name, handler in native.core.xla_handlers().items():
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
    except RuntimeError as error:
        return f"JAX {jax.__version__} refused the CPU kernels of this lanewise-kernels ({error})"
    return None


def _is_for_export(context: Any) -> bool:
    """An exported program must run where our handlers are not registered."""
    parameters = getattr(context.module_context, "lowering_parameters", None)
    return bool(getattr(parameters, "for_export", False))


def define(
    name: str,
    *,
    result: Rule,
    in_lax: Rule,
    batch: Rule,
    in_core: Rule | None = None,
    in_pallas: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """A primitive, from its abstract ``result``, its ``lax`` function and its faster forms."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(result)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    batching.primitive_batchers[primitive] = batch
    portable = mlir.lower_fun(in_lax, multiple_results=multiple_results)
    mlir.register_lowering(primitive, portable)
    if in_core is not None:

        def on_cpu(context: Any, *operands: Any, **params: Any) -> Any:
            usable = not _is_for_export(context) and core_is_usable()
            return (in_core if usable else portable)(context, *operands, **params)

        mlir.register_lowering(primitive, on_cpu, platform="cpu")
    if in_pallas is not None:
        kernel = mlir.lower_fun(in_pallas, multiple_results=multiple_results)
        for platform in ("rocm", "cuda"):
            lowering = functools.partial(_lower_for_gpu, kernel, portable)
            mlir.register_lowering(primitive, lowering, platform=platform)
    return primitive


def _lower_for_gpu(
    kernel: Rule, portable: Rule, context: Any, *operands: Any, **params: Any
) -> Any:
    if not _is_for_export(context) and jax.default_backend() == "gpu":
        try:
            return kernel(context, *operands, **params)
        except Exception as error:  # Pallas is experimental, and raises whatever it likes.
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            warnings.warn(
                f"JAX {jax.__version__} refused Lanewise's Pallas kernel ({cause}). On the GPU, "
                "Lanewise uses plain lax instead: as accurate, but slower.",
                FallbackWarning,
                stacklevel=1,
            )
    return portable(context, *operands, **params)


def like(operand: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """An abstract result that varies over the same mesh axes as the abstract ``operand``."""
    sharding = operand.sharding.update(spec=PartitionSpec())
    return operand.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def batch_size(operands: tuple[jax.Array, ...], axes: tuple[int | None, ...]) -> int:
    return next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
