"""Scatter-accumulate on a GPU: sort, then let a few lanes sum each run of equal rows.

A long run would keep its lanes busy for long, so whole tiles of it are summed beforehand, and whole
tiles of those sums, and so on. A run then costs at most two ragged ends at each level. There are no
atomics, and the order of the additions depends on the indices alone.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

from lanewise_kernels.jax._primitive import like
from lanewise_kernels.jax._types import wide_dtype

TILE = 32
MAX_SIZE = 2**30
"""Of the rows, the indices and each array, so that the kernel's arithmetic fits in 32 bits."""

# A workgroup is one wave, so that finding its longest run needs no barrier.
_LANES = 64
_FETCH_BYTES = 16
_PART_BYTES = 64
_MOST_PARTS = 4


class _Block(NamedTuple):
    """A lane fetches from each part of a row, so that the parts share the work on the indices."""

    parts: int
    runs: int
    columns: int

    @classmethod
    def for_rows_of(cls, width: int, itemsize: int) -> "_Block":
        columns = min(pl.next_power_of_2(width), _PART_BYTES // itemsize)
        lanes = max(1, columns * itemsize // _FETCH_BYTES)
        parts = min(pl.next_power_of_2(pl.cdiv(width, columns)), _MOST_PARTS)
        return cls(parts, _LANES // lanes, columns)


def add_rows(dest: Array, index: Array, updates: Array) -> Array:
    """``dest[index] += updates`` for matrices. An index out of range adds nothing."""
    rows, count = len(dest), len(index)
    index = jnp.where(index < 0, index + rows, index)
    keys = jnp.where((index >= 0) & (index < rows), index, rows)
    positions = jnp.arange(count, dtype=np.int32)
    narrow = keys.astype(np.uint16 if rows < 2**16 else np.uint32)  # They sort faster.
    narrow, order = lax.sort((narrow, positions), num_keys=1, is_stable=True)
    keys = narrow.astype(np.int32)

    levels, span = [updates], TILE
    while tiles := count // span:
        first, last = keys[: tiles * span : span], keys[span - 1 :: span]
        starts = jnp.arange(tiles, dtype=np.int32) * TILE
        ends = jnp.where((first == last) & (first < rows), starts + TILE, starts)
        levels.append(_sum_runs(starts, ends, order if span == TILE else None, levels[-1:]))
        span *= TILE

    changes = keys[1:] != keys[:-1]
    begins_run, ends_run = jnp.append(True, changes), jnp.append(changes, True)
    if rows > count:  # A run for each entry, most of them empty.
        ends = lax.cummin(jnp.where(ends_run, positions + 1, count), reverse=True)
        ends = jnp.where(begins_run & (keys < rows), ends, positions)
        return _sum_runs(positions, ends, order, levels, dest, keys)

    def by_row(chosen: Array, values: Array) -> Array:
        # Even the entries that are dropped get an index of their own, as `unique_indices` promises.
        targets = jnp.where(chosen, keys, rows + 1 + positions)
        return jnp.zeros(rows, np.int32).at[targets].set(values, mode="drop", unique_indices=True)

    return _sum_runs(
        by_row(begins_run, positions), by_row(ends_run, positions + 1), order, levels, dest
    )


def _sum_runs(
    starts: Array,
    ends: Array,
    order: Array | None,
    levels: Sequence[Array],
    dest: Array | None = None,
    targets: Array | None = None,
) -> Array:
    """Add each run to its row of ``dest``. With no ``dest``, an empty run's row is left unwritten.

    ``levels`` holds the rows, which ``order`` sorts, and then the sums of their tiles.
    """
    source, runs = levels[0], len(starts)
    width = source.shape[1]
    block = _Block.for_rows_of(width, source.dtype.itemsize)
    result = like(jax.typeof(source), (runs, width), wide_dtype(source.dtype))
    summed: Array = pl.pallas_call(
        partial(_kernel, block),
        result if dest is None else like(jax.typeof(dest), dest.shape, dest.dtype),
        grid=(pl.cdiv(runs, block.runs) * pl.cdiv(width, block.parts * block.columns),),
        input_output_aliases={} if dest is None else {0: 0},
        compiler_params=pl_triton.CompilerParams(num_warps=1, num_stages=1),
        name="lanewise_sum_runs",
    )(dest, targets, starts, ends, order, list(levels))
    return summed


def _kernel(
    block: _Block,
    dest: Any,
    targets: Any,
    starts: Any,
    ends: Any,
    order: Any,
    levels: Any,
    out: Any,
) -> None:
    runs, width = len(starts), out.shape[1]
    strips = np.int32(pl.cdiv(width, block.parts * block.columns))

    def along(axis: int) -> Array:
        shape = tuple(size if other == axis else 1 for other, size in enumerate(block))
        return lax.broadcasted_iota(np.int32, shape, axis)

    run = lax.div(pl.program_id(0), strips) * block.runs + along(1)
    column = (lax.rem(pl.program_id(0), strips) * block.parts + along(0)) * block.columns + along(2)
    has_column = column < width if width % (block.parts * block.columns) else True

    def rows_of(ref: Any, row: Array, wanted: Array) -> tuple[Any, Array]:
        return ref.at[row, column], jnp.broadcast_to(wanted & has_column, block)

    def load_rows(ref: Any, row: Array, wanted: Array) -> Array:
        at, mask = rows_of(ref, row, wanted)
        return pl_triton.load(at, mask=mask, other=0).astype(wide_dtype(out.dtype))

    def add_range(level: int, sums: Array, low: Array, high: Array) -> Array:
        def add(step: Array, sums: Array) -> Array:
            position, wanted = low + step, step < high - low
            if level == 0 and order is not None:
                position = pl_triton.load(order.at[position], mask=wanted)
            return sums + load_rows(levels[level], position, wanted)

        result: Array = lax.fori_loop(np.int32(0), jnp.max(high - low), add, sums)
        return result

    def add_from_level(level: int, sums: Array, low: Array, high: Array) -> Array:
        if level + 1 == len(levels):
            return add_range(level, sums, low, high)
        first, last = lax.div(low + (TILE - 1), np.int32(TILE)), lax.div(high, np.int32(TILE))
        has_tiles = first < last
        sums = add_range(level, sums, low, jnp.where(has_tiles, first * TILE, high))

        def add_the_rest(sums: Array) -> Array:
            sums = add_from_level(level + 1, sums, first, jnp.maximum(first, last))
            return add_range(level, sums, jnp.where(has_tiles, last * TILE, high), high)

        result: Array = lax.cond(jnp.max(last - first) > 0, add_the_rest, lambda sums: sums, sums)
        return result

    low, high = (pl_triton.load(ref.at[run], mask=run < runs, other=0) for ref in (starts, ends))
    sums = add_from_level(0, jnp.zeros(block, wide_dtype(out.dtype)), low, high)
    named = low < high
    row = run if targets is None else pl_triton.load(targets.at[run], mask=named)
    if dest is not None:
        sums += load_rows(out, row, named)
    at, mask = rows_of(out, row, named)
    pl_triton.store(at, sums.astype(out.dtype), mask=mask)
