"""``index_add`` and ``take``."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lanewise_kernels.jax._sharding import call_sharded, spec_of, vary_together, without
from lanewise_kernels.jax._types import (
    FLOAT_NAMES,
    FLOATS,
    as_array,
    as_traced,
    is_integer,
    is_static,
    signed,
    static_integer,
)
from lanewise_kernels.jax.scatter.in_lax import Layout, bounded
from lanewise_kernels.jax.scatter.rules import gather, scatter_add
from lanewise_kernels.native import MAX_SCATTER_INDICES


def index_add(x: ArrayLike, index: ArrayLike, updates: ArrayLike, axis: int = 0) -> Array:
    """``x.at[:, ..., index].add(updates)`` along ``axis``, summed in a fixed order.

    Half precision sums in float32 and rounds once. A negative index counts from the end, and an
    update whose index is still out of range is dropped. ``updates`` broadcasts to the shape of
    ``take(x, index, axis)``. Under ``jax.jit``, a donated ``x`` is updated in place.
    """
    axis = static_integer("axis", axis)
    result: Array = _index_add(as_array(x), as_array(index), as_array(updates), axis)
    return result


def take(x: ArrayLike, index: ArrayLike, axis: int = 0) -> Array:
    """``jnp.take(x, index, axis)``, whose gradient is :func:`index_add`.

    A negative index counts from the end. One that is still out of range gives NaN, and no gradient.
    """
    result: Array = _take(as_array(x), as_array(index), static_integer("axis", axis))
    return result


@partial(jax.jit, static_argnums=3)
def _index_add(x: Array, index: Array, updates: Array, axis: int) -> Array:
    x, index, updates = as_traced(x, index, updates)
    axis = _checked_axis(x, index, axis)
    layout = Layout(x.shape, axis)
    shape = layout.selected(index.shape)
    if updates.ndim > len(shape) or any(
        have not in (1, want) for have, want in zip(updates.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"updates of shape {updates.shape} do not broadcast to {shape}, which an index of "
            f"shape {index.shape} selects along axis {axis} of x, of shape {x.shape}"
        )
    dtype = jnp.result_type(x.dtype, updates)
    if (x.dtype in FLOATS and dtype not in FLOATS) or (is_integer(x) and dtype != x.dtype):
        raise TypeError(f"cannot add {updates.dtype} updates to x, which is {x.dtype}")

    def add(x: Array, index: Array, updates: Array) -> Array:
        if is_integer(x):  # Exact in any order.
            where = (*[slice(None)] * axis, bounded(signed(index), x.shape[axis]))
            return x.at[where].add(updates, mode="drop")
        # Wider updates are summed as they are, so that the result is still rounded once.
        updates = jnp.broadcast_to(updates.astype(dtype), shape)
        operands = vary_together(updates, signed(index), x.astype(dtype))
        return scatter_add(*operands, layout=layout).astype(x.dtype)

    return call_sharded(add, spec_of(x), x, index, updates)


@partial(jax.jit, static_argnums=2)
def _take(x: Array, index: Array, axis: int) -> Array:
    x, index = as_traced(x, index)
    axis = _checked_axis(x, index, axis)

    def select(x: Array, index: Array) -> Array:
        if is_integer(x):  # It has no gradient.
            return jnp.take(x, bounded(signed(index), x.shape[axis]), axis)
        operands = vary_together(x, signed(index))
        return gather(*operands, layout=Layout(x.shape, axis), nan_outside=True)

    around = without(spec_of(x), taken=spec_of(index))
    return call_sharded(select, (*around[:axis], *spec_of(index), *around[axis + 1 :]), x, index)


def _checked_axis(x: Array, index: Array, axis: int) -> int:
    if x.dtype not in FLOATS and not is_integer(x):
        raise TypeError(f"x must hold integers, {FLOAT_NAMES}, not {x.dtype}")
    if not is_integer(index):
        raise TypeError(f"index must hold integers, not {index.dtype}")
    if is_static(index.size) and index.size > MAX_SCATTER_INDICES:
        raise ValueError(f"index has {index.size} entries; the limit is {MAX_SCATTER_INDICES}")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for x, of shape {x.shape}")
    return axis % x.ndim
