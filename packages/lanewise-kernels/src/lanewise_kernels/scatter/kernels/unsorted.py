"""The scatter of few entries, in one launch and with no sort.

Every workgroup holds the rows of all the entries in registers. For each entry that is its turn, it
finds the *members*: the entries with the same row. The members share out that row's columns by
their rank, and each sums its columns over all of them. So a repeated row has as many workers as it
has terms, up to one for each cache line, and the order of the additions follows from the indices.

Members are kept as bits: entry ``bit * GROUPS + group`` is that bit of that group's word.
"""

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import INTERPRETED, widen
from lanewise_kernels.scatter import plan
from lanewise_kernels.scatter.kernels.keys import INVALID, ravel
from lanewise_kernels.scatter.kernels.rows import (
    LINE_LANES,
    clear_rows,
    combine,
    combine_groups,
    fetch,
    finish,
    nothing,
    read_old,
    strip_offsets,
)

BITS = tl.constexpr(plan.WORD_BITS)
GROUPS = tl.constexpr(plan.MAX_UNSORTED // plan.WORD_BITS)
# So many members are summed one after another, with every lane along the row.
FEW_MEMBERS = tl.constexpr(8)


@triton.jit
def sum_unsorted(
    dest: tl.tensor,
    source: tl.tensor,
    indices: tl.tuple,
    valid: tl.tensor,
    alpha: tl.float64,
    index_strides: tl.tuple,
    bounds: tl.tuple,
    skip: tl.int64,
    count: tl.tensor,
    pieces: tl.tensor,
    sizes: tl.tuple,
    dest_strides: tl.tuple,
    source_strides: tl.tuple,
    clearing: tl.tuple,
    WRAP_NEGATIVE: tl.constexpr,
    OVERWRITE: tl.constexpr,
    OFFSET: tl.constexpr,
    SUM: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    SLICED: tl.constexpr,
) -> None:
    """``dest[:, row] += alpha * sum(source[:, i] for i whose indices name row)``.

    Where entries are too few to fill the chip, each one's share of a row is cut into ``pieces``.
    """
    program = tl.program_id(0).to(OFFSET)
    naming = (indices, index_strides, bounds, skip)
    rows = ravel(*naming, tl.arange(0, BITS * GROUPS).to(OFFSET), count, WRAP_NEGATIVE).to(OFFSET)
    if program == 0:
        tl.store(valid, (tl.min(rows) != INVALID).to(tl.int32))

    scale = tl.full((), alpha, SUM)
    turn = program
    while turn < count * pieces:
        entry = turn % count
        row = ravel(*naming, entry, count, WRAP_NEGATIVE).to(OFFSET)
        if row >= 0:
            same = tl.reshape(rows == row, (BITS, GROUPS))
            members = tl.sum(tl.where(same, 1 << tl.arange(0, BITS)[:, None], 0), 0)
            # One sum counts all the members in its low half, and the earlier ones in its high half.
            own_bit = 1 << (entry // GROUPS).to(tl.int32)
            earlier = own_bit - 1 | tl.where(tl.arange(0, GROUPS) < entry % GROUPS, own_bit, 0)
            tallies = _count_bits(members) + (_count_bits(members & earlier) << 16)
            tally = tl.sum(tallies)
            size, rank = tally & 0xFFFF, tally >> 16
            to = dest + row * dest_strides[1] * VECTOR
            work = (to, source, sizes, dest_strides, source_strides, scale, members)
            share = (rank * pieces + turn // count, size * pieces)
            if size <= FEW_MEMBERS:
                _sum_members(work, share, size, 1, THREADS, VECTOR, SLICED, OVERWRITE)
            else:
                trips = tl.max(tallies & 0xFFFF)
                _sum_members(work, share, trips, GROUPS, LINE_LANES, VECTOR, SLICED, OVERWRITE)
        turn += tl.num_programs(0)

    if OVERWRITE:
        row_count, blocks, units, strips = clearing
        unit = program
        while unit < units:
            own = unit % blocks * BITS + tl.arange(0, BITS)
            unnamed = (own < row_count) & ~_are_named(rows, unit % blocks)
            piece = unit // blocks
            clear_rows(dest, sizes, dest_strides, own, unnamed, piece, strips, VECTOR, SLICED)
            unit += tl.num_programs(0)


@triton.jit
def _sum_members(
    work: tl.tuple,
    share: tl.tuple,
    trips: tl.tensor,
    AT_ONCE: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    SLICED: tl.constexpr,
    OVERWRITE: tl.constexpr,
) -> None:
    """Finish every so-many-th strip of a row. A trip takes one member, or one from each group."""
    dest, source, sizes, dest_strides, source_strides, scale, members = work
    strip, strip_step = share
    source_step = tl.cast(source_strides[1], strip.dtype) * VECTOR
    while strip * LANES < tl.cast(sizes[0], strip.dtype) * sizes[1]:
        to, inside = strip_offsets(strip, sizes, dest_strides, LANES, VECTOR, SLICED)
        at, _ = strip_offsets(strip, sizes, source_strides, LANES, VECTOR, SLICED)
        # Only the first group reads and writes the row, so that no other wave has a stale copy.
        group = tl.arange(0, AT_ONCE)[:, None]
        pointers, ours = dest + (to + 0 * group), inside & (group == 0)
        old = read_old(pointers, ours, OVERWRITE)
        total = nothing((AT_ONCE, LANES * VECTOR), scale.dtype)
        left, trip = members, 0
        while trip < trips:
            entry = tl.where(left != 0, _lowest_bit(left) * GROUPS + tl.arange(0, GROUPS), -1)
            if AT_ONCE == 1:
                first = tl.min(tl.where(left != 0, entry, BITS * GROUPS))
                total = combine(total, widen(fetch(source + at, source_step, first)))
                left = tl.where(entry == first, left & (left - 1), left)
            else:
                taken = (entry >= 0)[:, None] & inside
                values = widen(fetch(source + at, source_step, entry[:, None], taken))
                total = tl.where(taken, combine(total, values), total)
                left &= left - 1
            trip += 1
        if AT_ONCE > 1:
            total = tl.broadcast_to(combine_groups(total), total.shape)
        finish(pointers, old, total, scale, ours)
        strip += strip_step


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """The compiler knows this idiom, and makes one instruction of it."""
    bits = word.to(tl.uint32)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _lowest_bit(word: tl.tensor) -> tl.tensor:
    """The lowest set bit alone is a power of two, whose exponent as a float is its number."""
    return (((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127


@triton.jit
def _are_named(rows: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Which of the ``BITS`` rows of a block are among ``rows``."""
    own, within = tl.arange(0, BITS), rows - block * BITS
    if INTERPRETED:  # Its reductions, other than sums and extremes, make a call for each element.
        named = tl.max((within[None, :] == own[:, None]).to(tl.int32), 1)
    else:
        bit = 1 << (within & (BITS - 1)).to(tl.int32)
        named = tl.reduce(tl.where((within >= 0) & (within < BITS), bit, 0), 0, _either) >> own & 1
    return named != 0


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b
