"""Primitives that lower to the C++ core on the CPU, and to plain ``lax`` everywhere else.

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
    """JAX cannot call the C++ core, so the CPU runs the slower ``lax`` kernels."""


@functools.cache
def core_is_usable() -> bool:
    """Register the handlers, or warn once."""
    handlers = {} if native.WHY_MISSING else native.core.xla_handlers()
    reason = native.WHY_MISSING or "lanewise-kernels was built without jaxlib's headers"
    if handlers:
        try:
            # Until the backend has started, JAX only queues a handler, and a refusal would then
            # surface as a failure of the backend itself.
            jax.devices("cpu")
            for name, handler in handlers.items():
                jax.ffi.register_ffi_target(name, handler, platform="cpu")
        except RuntimeError as error:
            reason = f"JAX {jax.__version__} refused the CPU kernels ({error})"
        else:
            return True
    warnings.warn(
        f"{reason}. Lanewise uses plain lax instead, which is as accurate but slower. To rebuild "
        "it for this JAX, install scikit-build-core and nanobind, then reinstall lanewise-kernels "
        "from source with pip's --no-build-isolation and --no-cache-dir.",
        FallbackWarning,
        stacklevel=1,
    )
    return False


def define(
    name: str,
    *,
    result: Rule,
    in_lax: Rule,
    batch: Rule,
    in_core: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """A primitive, from its abstract ``result``, its ``lax`` function and its CPU lowering."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(result)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    batching.primitive_batchers[primitive] = batch
    portable = mlir.lower_fun(in_lax, multiple_results=multiple_results)
    mlir.register_lowering(primitive, portable)
    if in_core is not None:

        def on_cpu(*args: Any, **params: Any) -> Any:
            return (in_core if core_is_usable() else portable)(*args, **params)

        mlir.register_lowering(primitive, on_cpu, platform="cpu")
    return primitive


def like(operand: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """An abstract result that varies over the same mesh axes as the abstract ``operand``."""
    sharding = operand.sharding.update(spec=PartitionSpec())
    return operand.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def batch_size(operands: tuple[jax.Array, ...], axes: tuple[int | None, ...]) -> int:
    return next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
