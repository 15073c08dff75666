"""The primitive of a max. It is never differentiated: its caller has a derivative of its own."""

from typing import Any

import jax
from jax import Array

from lanewise_kernels.jax._primitive import define, like


def scatter_max(start: Array, index: Array, updates: Array) -> Array:
    """``start.at[index].max(updates)``, without the entries whose index is ``len(start)``."""
    result: Array = _SCATTER_MAX.bind(start, index, updates)
    return result


def _in_lax(start: Array, index: Array, updates: Array) -> Array:
    return start.at[index].max(updates, mode="drop")


def _batch(operands: Any, axes: Any) -> Any:
    return jax.vmap(_in_lax, in_axes=tuple(axes))(*operands), 0


def _in_core(context: Any, *operands: Any) -> Any:
    lowering = jax.ffi.ffi_lowering("lanewise_scatter_max", operand_output_aliases={0: 0})
    return lowering(context, *operands)


_SCATTER_MAX = define(
    "lanewise_scatter_max",
    result=lambda start, index, updates: like(start, start.shape, start.dtype),
    in_lax=_in_lax,
    in_core=_in_core,
    batch=_batch,
)
