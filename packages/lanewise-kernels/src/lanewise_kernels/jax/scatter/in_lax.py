"""Scatter-accumulate in plain ``lax``: sort, sum the runs of equal rows, write each row once.

No two updates meet in a scatter, so a GPU needs no atomics, and the order of the additions depends
on the indices alone. The work is linear in the updates, however skewed they are.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from lanewise_kernels.jax._types import is_static, wide_dtype

# A level makes log2(TILE) passes over its rows, and leaves the next level 1 / TILE of them.
TILE = 8


class Layout(NamedTuple):
    """A table is ``[batch..., outer..., rows, width...]`` and its index ``[batch..., count...]``.

    What the index selects is ``[batch..., outer..., count..., width...]``.
    """

    table: tuple[int, ...]
    axis: int
    """Of the rows."""
    batch_axes: int = 0

    def selected(self, index: tuple[int, ...]) -> tuple[int, ...]:
        return (*self.table[: self.axis], *index[self.batch_axes :], *self.table[self.axis + 1 :])


def bounded(index: Array, rows: int) -> Array:
    """JAX cuts an index to 32 bits before it checks the range, so bring a wider one near first."""
    return jnp.clip(index, -rows - 1, rows) if index.dtype.itemsize == 8 else index


def gather(table: Array, index: Array, *, layout: Layout, nan_outside: bool) -> Array:
    fill, rows = np.nan if nan_outside else 0, table.shape[layout.axis]
    if rows == 0:
        return jnp.full(layout.selected(index.shape), fill, table.dtype)
    take: Callable[[Array, Array], Array]
    take = partial(jnp.take, axis=layout.axis - layout.batch_axes, mode="fill", fill_value=fill)
    for _ in range(layout.batch_axes):
        take = jax.vmap(take)
    return take(table, bounded(index, rows))


def scatter_add(
    updates: Array,
    index: Array,
    *start: Array,
    layout: Layout,
    add_rows: Callable[[Array, Array, Array], Array] | None = None,
) -> Array:
    """Add to ``start``, or to zeros if there is none. ``add_rows`` does so for one matrix."""
    shape, axis, batch_axes = layout
    dest = start[0] if start else jnp.zeros(shape, updates.dtype)
    if updates.size == 0 or dest.size == 0:
        return dest
    batch, outer = math.prod(shape[:batch_axes]), math.prod(shape[batch_axes:axis])
    count, width = math.prod(index.shape[batch_axes:]), math.prod(shape[axis + 1 :])
    # The outer slices share one sort, because they share the index.
    add = jax.vmap(jax.vmap(add_rows or _add_rows, (0, None, 0)))
    return add(
        dest.reshape(batch, outer, shape[axis], width),
        index.reshape(batch, count),
        updates.reshape(batch, outer, count, width),
    ).reshape(shape)


def _add_rows(dest: Array, index: Array, updates: Array) -> Array:
    rows, count = dest.shape[0], index.shape[0]
    static = is_static(rows, count)
    # Narrow keys sort faster. The values from `rows` up stand for "nowhere".
    key_dtype: DTypeLike = np.uint32
    if not static:  # Without 64-bit types, a symbolic size is below 2^31.
        key_dtype = jax.dtypes.canonicalize_dtype(np.uint64)
        index = index.astype(int)
    elif rows + count >= 2**32:
        key_dtype = np.uint64
    positions = jnp.arange(count, dtype=key_dtype)
    nowhere = jnp.asarray(rows, key_dtype)
    if static and rows >= 2**31:
        index = index.astype(np.int64)
    index = jnp.where(index < 0, index + rows, index)
    keys = jnp.where((index >= 0) & (index < rows), index.astype(key_dtype), nowhere)
    keys, order = lax.sort((keys, positions), num_keys=1, is_stable=True)

    wide = wide_dtype(dest.dtype)
    running_sums = _running_sums if is_static(count) else _running_sums_of_any_length
    sums = running_sums(keys, _rows_at(updates, order).astype(wide))
    ends_run = jnp.append(keys[1:] != keys[:-1], True) & (keys < nowhere)
    # Even the entries that are dropped get an index of their own, as `unique_indices` promises.
    targets = jnp.where(ends_run, keys, nowhere + positions)
    if not static or rows > count:
        totals = (_rows_at(dest, keys).astype(wide) + sums).astype(dest.dtype)
        return dest.at[targets].set(totals, mode="drop", unique_indices=True)
    unnamed = jnp.asarray(count, key_dtype)
    ends = jnp.full(rows, unnamed).at[targets].set(positions, mode="drop", unique_indices=True)
    totals = (dest.astype(wide) + _rows_at(sums, ends)).astype(dest.dtype)
    return jnp.where((ends != unnamed)[:, None], totals, dest)


def _rows_at(matrix: Array, positions: Array) -> Array:
    return jnp.take(matrix, positions, axis=0, mode="clip")


def _running_sums(keys: Array, values: Array) -> Array:
    """For each row of ``values``, the sum of the rows up to it that have its (sorted) key."""
    count, width = values.shape
    padding = -count % TILE
    tiles = (count + padding) // TILE
    keys = jnp.pad(keys, (0, padding)).reshape(tiles, TILE, 1)
    sums = jnp.pad(values, ((0, padding), (0, 0))).reshape(tiles, TILE, width)
    step = 1
    while step < TILE:
        sums = _add_where_same(sums, keys, _shifted(sums, 1, step), _shifted(keys, 1, step))
        step *= 2
    if count > TILE:
        # A run that crosses tiles leaves a sum at the end of each: the same problem, smaller.
        last_keys = keys[:, -1:]
        carried = _running_sums(last_keys.ravel(), sums[:, -1])[:, None]
        sums = _add_where_same(sums, keys, _shifted(carried, 0, 1), _shifted(last_keys, 0, 1))
    return sums.reshape(tiles * TILE, width)[:count]


def _running_sums_of_any_length(keys: Array, values: Array) -> Array:
    """The same where the levels cannot be counted: a pass for each doubling of the longest run."""
    positions = jnp.arange(keys.shape[0], dtype=keys.dtype)
    starts = lax.cummax(jnp.where(keys != _shifted(keys, 0, 1), positions, 0))
    place_in_run = positions - starts

    def double(passes: Array, sums: Array) -> Array:
        step = jnp.ones((), keys.dtype) << passes.astype(keys.dtype)
        reaches = place_in_run >= step
        earlier = _rows_at(sums, jnp.where(reaches, positions - step, 0))
        return jnp.where(reaches[:, None], sums + earlier, sums)

    passes = 8 * keys.dtype.itemsize - lax.clz(place_in_run.max()).astype(np.int32)
    result: Array = lax.fori_loop(np.int32(0), passes, double, values)
    return result


def _add_where_same(sums: Array, keys: Array, earlier: Array, earlier_keys: Array) -> Array:
    # Selected rather than multiplied, so that a NaN stays in its own row.
    return jnp.where(keys == earlier_keys, sums + earlier, sums)


def _shifted(array: Array, axis: int, step: int) -> Array:
    """Moved ``step`` places along ``axis``. Zeros come in, which are harmless to add."""
    edges = [(step, -step, 0) if other == axis else (0, 0, 0) for other in range(array.ndim)]
    return lax.pad(array, np.zeros((), array.dtype), edges)
