"""The kernels that write a result for each entry."""

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import round_to
from lanewise_kernels.segment.kernels.rows import as_compared, at, fetch, if_equal, place


@triton.jit
def map_entries(
    out: tl.tensor,
    keys: tl.tensor,
    of_segment: tl.tensor,
    second_of_segment: tl.tensor,
    of_entry: tl.tensor,
    second_of_entry: tl.tensor,
    items: tl.tensor,
    vectors: tl.tensor,
    FORMULA: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """With ``a`` and ``b`` the rows of an entry's segment, and ``x`` and ``y`` its own."""
    units = tl.cdiv(items, GROUPS).to(OFFSET) * tl.cdiv(vectors, LANES)
    for unit in range(tl.program_id(0).to(OFFSET), units, tl.num_programs(0)):
        entry, column = place(tl.cast(unit, OFFSET), vectors, GROUPS, LANES)
        present = (entry < items) & (column < vectors)
        here = at(entry, column, vectors, VECTOR, OFFSET)
        there = at(tl.load(keys + entry, entry < items), column, vectors, VECTOR, OFFSET)
        result = fetch(of_segment, there, present)
        if FORMULA == "a (x == b)":
            result *= if_equal(
                fetch(of_entry, here, present), fetch(second_of_segment, there, present)
            )
        elif FORMULA == "exp(x - a) / b":
            result = tl.exp(fetch(of_entry, here, present) - result)
            result /= fetch(second_of_segment, there, present)
        elif FORMULA == "x (y - a)":
            result = fetch(of_entry, here, present) * (
                fetch(second_of_entry, here, present) - result
            )
        tl.store(out + here, round_to(result, out.dtype.element_ty), present)


@triton.jit
def dot_heads(
    out: tl.tensor,
    values: tl.tensor,
    shares: tl.tensor,
    extremes: tl.tensor,
    weight: tl.tensor,
    gather: tl.tensor,
    order: tl.tensor,
    ranked: tl.tensor,
    items: tl.tensor,
    vectors: tl.tensor,
    heads: tl.tensor,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """An item is a head of an entry. They go in sorted order, so a segment's row stays in cache."""
    per_head = vectors // heads
    for unit in range(tl.program_id(0).to(OFFSET), tl.cdiv(items, GROUPS), tl.num_programs(0)):
        item = tl.cast(unit, OFFSET) * GROUPS + tl.arange(0, GROUPS)[:, None, None]
        position, head, exists = item // heads, item % heads, item < items
        entry, segment = tl.load(order + position, exists), tl.load(ranked + position, exists)
        row, slot = tl.load(gather + entry, exists), entry.to(OFFSET) * heads + head
        sums = tl.full([GROUPS, LANES, VECTOR], 0, out.dtype.element_ty)
        for first in range(0, per_head, LANES):
            within = first + tl.arange(0, LANES)[None, :, None]
            column, present = head * per_head + within, exists & (within < per_head)
            there = at(segment, column, vectors, VECTOR, OFFSET)
            value = fetch(values, at(row, column, vectors, VECTOR, OFFSET), present)
            share = fetch(shares, there, present)
            if extremes is not None:
                message = as_compared(value * tl.load(weight + slot, exists), values)
                share *= if_equal(message, fetch(extremes, there, present))
            sums += tl.where(present, value * share, 0)
        tl.store(out + slot, tl.sum(tl.sum(sums, 2, keep_dims=True), 1, keep_dims=True), exists)
