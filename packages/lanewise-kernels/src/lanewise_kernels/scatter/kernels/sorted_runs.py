"""The scatter of many entries: sum the runs of equal keys, once they are sorted.

``sum_runs`` cuts the sorted entries into equal tiles, whatever the runs. A run that lies within a
tile is added to the destination by that tile's workgroup. A run that crosses an edge leaves a
partial sum instead, and the next launch treats those as its entries. So each element has one
writer and is rounded once, with no atomics.

Loads clamp their addresses where they can instead of taking a mask: on AMD a masked load from a
tensor over 2 GiB is a branch that waits for its data, which would undo the unrolling.
"""

# Kernels grow tuples, and Triton would read an annotation on one as code.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import INTERPRETED, widen
from lanewise_kernels.scatter import plan
from lanewise_kernels.scatter.kernels.keys import DROPPED, INVALID
from lanewise_kernels.scatter.kernels.rows import (
    clear_rows,
    combine,
    fetch,
    finish,
    nothing,
    read_old,
)

CLEARED_ROWS = tl.constexpr(plan.CLEARED_ROWS)


@triton.jit
def _rows(keys: tl.tensor, position: tl.tensor, count: tl.tensor, BIAS: tl.constexpr) -> tl.tensor:
    """The destination rows at these sorted positions: negative where nothing is to be added."""
    nearest = tl.maximum(tl.minimum(position, count - 1), 0)
    return tl.where(nearest == position, tl.load(keys + nearest).to(position.dtype) - BIAS, DROPPED)


@triton.jit
def _fetch_indices(
    keys: tl.tensor,
    order: tl.tensor,
    position: tl.tensor,
    count: tl.tensor,
    BIAS: tl.constexpr,
    STRIDE: tl.constexpr,
    STEPS: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """The destination and source rows of several steps, all loaded before any is looked at.

    ``order`` is int64 seen as int32. Loading the unused high halves would serialise the loads: the
    compiler hands their registers out again, and has to wait for each load before it may.
    """
    loaded, entries, rows = (), (), ()
    for step in tl.static_range(STEPS):
        nearest = tl.minimum(position + step * STRIDE, count - 1)
        loaded += (tl.load(keys + nearest),)
        entries += (nearest if order is None else tl.load(order + 2 * nearest).to(nearest.dtype),)
    for step in tl.static_range(STEPS):
        present = position + step * STRIDE < count
        rows += (tl.where(present, loaded[step].to(position.dtype) - BIAS, DROPPED),)
    return rows, entries


@triton.jit
def sum_runs(
    dest: tl.tensor,
    source: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    valid: tl.tensor,
    partials: tl.tensor,
    partial_rows: tl.tensor,
    alpha: tl.float64,
    first_program: tl.tensor,
    summing_programs: tl.tensor,
    count: tl.tensor,
    chunk: tl.tensor,
    tiles: tl.tensor,
    strips: tl.tensor,
    may_be_distinct: tl.tensor,
    sizes: tl.tuple,
    dest_strides: tl.tuple,
    source_strides: tl.tuple,
    clearing: tl.tuple,
    BIAS: tl.constexpr,
    GROUPS: tl.constexpr,
    MAX_CHUNK: tl.constexpr,
    SLICES: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    UNROLL: tl.constexpr,
    ONE_DUPLICATE: tl.constexpr,
    SLICED: tl.constexpr,
    OVERWRITE: tl.constexpr,
) -> None:
    """``dest[:, row] += alpha * sum(source[:, order[p]] for p where keys[p] is row)``.

    Blocks are (group, column): each group of lanes walks its own chunk of the tile, and all its
    lanes share one load of each key. ``order`` and ``valid`` are None after the first pass.
    ``partial_rows`` sets the type of the offsets, and ``partials`` that of the sums.
    """
    OFFSET: tl.constexpr = partial_rows.dtype.element_ty
    SUM: tl.constexpr = partials.dtype.element_ty
    program = tl.program_id(0).to(OFFSET) + first_program
    if OVERWRITE and order is not None:  # noqa: SIM102  (Only the first is known when compiling.)
        if program >= summing_programs:
            unit = program - summing_programs
            _clear(dest, sizes, dest_strides, keys, count, unit, clearing, BIAS, VECTOR, SLICED)
            return

    outer, vectors = sizes
    dest_outer_stride, dest_row_stride, dest_column_stride = dest_strides
    source_outer_stride, source_row_stride, source_column_stride = source_strides
    strip = program % strips
    tile = program // strips % tiles
    slice_block = program // strips // tiles
    start = tile * chunk * GROUPS
    stop = start + chunk * GROUPS

    lane = tl.arange(0, SLICES * COLUMNS)[None, :]
    outer_index = slice_block * SLICES + lane // COLUMNS
    vector = strip * (COLUMNS // VECTOR) + lane % COLUMNS // VECTOR
    inside = (outer_index < outer) & (vector < vectors)
    outer_index = tl.minimum(outer_index, outer - 1)
    column = tl.minimum(vector, vectors - 1) * VECTOR + lane % VECTOR
    width = vectors.to(OFFSET) * VECTOR
    dest += outer_index * dest_outer_stride * VECTOR + column * dest_column_stride
    source += outer_index * source_outer_stride * VECTOR + column * source_column_stride
    partials += (outer_index * tiles + tile) * 2 * width + column
    dest_step = dest_row_stride.to(OFFSET) * VECTOR
    source_step = source_row_stride.to(OFFSET) * VECTOR
    scale = tl.full((), alpha, SUM)

    # The rows of the runs that cross this tile's two edges, if any do.
    first = _rows(keys, start, count, BIAS)
    entering = tl.where(first == _rows(keys, start - 1, count, BIAS), first, DROPPED)
    leaving = _rows(keys, stop, count, BIAS)
    leaving = tl.where(leaving == _rows(keys, stop - 1, count, BIAS), leaving, DROPPED)

    work = (dest, dest_step, source, source_step, inside, keys, count, start, chunk, scale)
    distinct = False
    if ONE_DUPLICATE:
        distinct = (may_be_distinct != 0) & (entering < 0)
        if distinct:
            position = tl.minimum(start + tl.arange(0, GROUPS * MAX_CHUNK), stop - 1)
            row = _rows(keys, position, count, BIAS)
            repeated = (row >= 0) & (row == _rows(keys, position + 1, count, BIAS))
            distinct = tl.max(repeated.to(tl.int32)) == 0
    if distinct:
        _add_each(work, order, BIAS, GROUPS, UNROLL, OVERWRITE)
    else:
        head, tail = _walk_chunks(work, order, BIAS, GROUPS, UNROLL, OVERWRITE)
        _join_chunks(work, head, tail, partials, width, entering, leaving, BIAS, GROUPS, OVERWRITE)

    if (strip == 0) & (slice_block == 0):
        tl.store(partial_rows + 2 * tile, entering, tiles > 1)
        tl.store(partial_rows + 2 * tile + 1, leaving, tiles > 1)
        if valid is not None:
            tl.store(valid, (first != INVALID).to(tl.int32), tile == 0)


@triton.jit
def _clear(
    dest: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    keys: tl.tensor,
    count: tl.tensor,
    unit: tl.tensor,
    clearing: tl.tuple,
    BIAS: tl.constexpr,
    VECTOR: tl.constexpr,
    SLICED: tl.constexpr,
) -> None:
    """Zero those of a block of rows that a binary search does not find among the keys."""
    row_count, blocks, _, strips = clearing
    row = unit % blocks * CLEARED_ROWS + tl.arange(0, CLEARED_ROWS)
    low, length = row * 0, count
    while length > 1:
        half = length // 2
        low = tl.where(_rows(keys, low + half, count, BIAS) <= row, low + half, low)
        length -= half
    unnamed = (row < row_count) & (_rows(keys, low, count, BIAS) != row)
    clear_rows(dest, sizes, strides, row, unnamed, unit // blocks, strips, VECTOR, SLICED)


@triton.jit
def _add_each(
    work: tl.tuple,
    order: tl.tensor,
    BIAS: tl.constexpr,
    GROUPS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERWRITE: tl.constexpr,
) -> None:
    """Every run has length one: nothing to reduce, and neighbours can take neighbouring entries."""
    dest, dest_step, source, source_step, inside, keys, count, start, chunk, scale = work
    done = 0
    while done < chunk:
        position = start + done * GROUPS + tl.arange(0, GROUPS)[:, None]
        rows, entries = _fetch_indices(keys, order, position, count, BIAS, GROUPS, UNROLL)
        values, olds = (), ()
        for step in tl.static_range(UNROLL):
            values += (fetch(source, source_step, entries[step]),)
        for step in tl.static_range(UNROLL):
            olds += (
                read_old(dest + rows[step] * dest_step, inside & (rows[step] >= 0), OVERWRITE),
            )
        for step in tl.static_range(UNROLL):
            row = rows[step]
            finish(
                dest + row * dest_step, olds[step], widen(values[step]), scale, inside & (row >= 0)
            )
        done += UNROLL


@triton.jit
def _walk_chunks(
    work: tl.tuple,
    order: tl.tensor,
    BIAS: tl.constexpr,
    GROUPS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERWRITE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Sum each chunk in registers, and add the runs that lie wholly in it to the destination.

    Returns its part of the run that began before it, and of the run that goes on after it.
    """
    dest, dest_step, source, source_step, inside, keys, count, start, chunk, scale = work
    begin = start + tl.arange(0, GROUPS)[:, None] * chunk
    inherited = _rows(keys, begin - 1, count, BIAS)
    empty = nothing((GROUPS, inside.shape[1]), scale.dtype)
    head, tail = empty, empty
    done = 0
    while done < chunk:
        # The compiler cannot lift a load over a store, so issue all of a trip's loads first.
        rows, entries = _fetch_indices(keys, order, begin + done, count, BIAS, 1, UNROLL + 1)
        values, whole, olds = (), (), ()
        for step in tl.static_range(UNROLL):
            # Dropped entries all fetch row 0, which the cache then holds.
            values += (fetch(source, source_step, tl.where(rows[step] >= 0, entries[step], 0)),)
        for step in tl.static_range(UNROLL):
            row = rows[step]
            whole += (inside & ((row >= 0) & (row != rows[step + 1]) & (row != inherited)),)
            olds += (read_old(dest + row * dest_step, whole[step], OVERWRITE),)
        for step in tl.static_range(UNROLL):
            row = rows[step]
            tail = combine(tail, widen(values[step]))
            finish(dest + row * dest_step, olds[step], tail, scale, whole[step])
            head = tl.where(row == inherited, tail, head)
            tail = tl.where(row == rows[step + 1], tail, empty)
        done += UNROLL
    return head, tail


@triton.jit
def _join_chunks(
    work: tl.tuple,
    head: tl.tensor,
    tail: tl.tensor,
    partials: tl.tensor,
    width: tl.tensor,
    entering: tl.tensor,
    leaving: tl.tensor,
    BIAS: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERWRITE: tl.constexpr,
) -> None:
    """Finish the runs that cross chunks, and leave partial sums of the two that cross the tile."""
    dest, dest_step, _, _, inside, keys, count, start, chunk, scale = work
    group = tl.arange(0, GROUPS)[:, None]
    begin = start + group * chunk
    first, after = _rows(keys, begin, count, BIAS), _rows(keys, begin + chunk, count, BIAS)
    closes = (first >= 0) & (first != after) & (first == _rows(keys, begin - 1, count, BIAS))
    ours = inside & (closes & (first != entering))
    old = read_old(dest + first * dest_step, ours, OVERWRITE)

    every_column = tl.full(tail.shape, 0, tl.int8)
    sums = (head, tail, every_column + (first != after).to(tl.int8))
    if INTERPRETED:
        sums = _scan_by_gathers(sums, GROUPS)
    elif GROUPS > 1:
        sums = tl.associative_scan(sums, 0, _follow)
    head, tail, _ = sums
    finish(dest + first * dest_step, old, head, scale, ours)

    # A run that spans the whole tile leaves its sum in the first slot and nothing in the second.
    last = group == GROUPS - 1
    entered = (first >= 0) & (first == entering)
    partials += every_column.to(tl.int32)
    tl.store(partials, head, inside & (entered & (closes | last)))
    tail = tl.where(after == entering, nothing(tail.shape, tail.dtype), tail)
    tl.store(partials + width, tail, inside & (last & (after >= 0) & (after == leaving)))


@triton.jit
def _follow(
    _head: tl.tensor,
    carry: tl.tensor,
    earlier_cuts: tl.tensor,
    head: tl.tensor,
    tail: tl.tensor,
    cuts: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Carry the tail of earlier chunks into the head and the tail of later ones.

    ``cuts`` is 0 while both runs may reach further back, 1 once the tail's start has been seen, and
    2 once the head's has too. Selecting, rather than subtracting, keeps a NaN within its row.
    """
    return (
        tl.where(cuts == 2, head, combine(carry, head)),
        tl.where(cuts == 0, combine(carry, tail), tail),
        tl.where(earlier_cuts == 0, cuts, 2).to(cuts.dtype),
    )


@triton.jit
def _scan_by_gathers(sums: tl.tuple, GROUPS: tl.constexpr) -> tl.tuple:
    """The same scan for the interpreter, whose own makes a Python call for each element."""
    group = tl.arange(0, GROUPS)[:, None] + tl.full(sums[0].shape, 0, tl.int32)
    for level in tl.static_range(GROUPS.bit_length() - 1):
        behind = group - (1 << level)
        joined = _follow(*[tl.gather(part, tl.maximum(behind, 0), 0) for part in sums], *sums)
        sums = [tl.where(behind >= 0, new, old) for new, old in zip(joined, sums, strict=True)]
    return sums
