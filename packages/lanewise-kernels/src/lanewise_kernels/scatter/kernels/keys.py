"""From indices to the rows that they name."""

import triton
import triton.language as tl

from lanewise_kernels.scatter import plan

DROPPED = tl.constexpr(plan.DROPPED)
INVALID = tl.constexpr(plan.INVALID)


@triton.jit
def ravel(
    indices: tl.tuple,
    index_strides: tl.tuple,
    bounds: tl.tuple,
    skip: tl.tensor,
    position: tl.tensor,
    count: tl.tensor,
    WRAP_NEGATIVE: tl.constexpr,
) -> tl.tensor:
    """Check, wrap and ravel the indices at these positions: negative where nothing is added."""
    present = position < count
    row = tl.full(position.shape, 0, tl.int64)
    valid = present
    for axis in tl.static_range(len(indices)):
        index = tl.load(indices[axis] + position * index_strides[axis], present).to(tl.int64)
        if WRAP_NEGATIVE:
            index = tl.where(index < 0, index + bounds[axis], index)
        valid = valid & (index >= 0) & (index < bounds[axis])
        row = row * bounds[axis] + index
    return tl.where(present, tl.where(valid, tl.where(row == skip, DROPPED, row), INVALID), DROPPED)


@triton.jit
def make_keys(
    keys: tl.tensor,
    indices: tl.tuple,
    index_strides: tl.tuple,
    bounds: tl.tuple,
    skip: tl.int64,
    count: tl.tensor,
    WRAP_NEGATIVE: tl.constexpr,
    OFFSET: tl.constexpr,
    BIAS: tl.constexpr,
    THREADS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Narrow the rows to sort keys. A lane takes one per step, so that a wave's are adjacent."""
    first = tl.program_id(0).to(OFFSET) * (STEPS * THREADS) + tl.arange(0, THREADS)
    rows = ()
    for step in tl.static_range(STEPS):
        position = first + step * THREADS
        row = ravel(indices, index_strides, bounds, skip, position, count, WRAP_NEGATIVE)
        rows += (row,)  # type: ignore[assignment]
    for step in tl.static_range(STEPS):
        position = first + step * THREADS
        tl.store(keys + position, (rows[step] + BIAS).to(keys.dtype.element_ty), position < count)
