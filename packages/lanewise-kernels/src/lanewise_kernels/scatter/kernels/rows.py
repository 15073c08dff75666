"""What both scatter kernels do with rows: fetch them, combine them, and write the results.

Sizes and strides along a row come in vectors, which tells the compiler all that it needs for wide
fetches without a new compilation for each shape.
"""

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import INTERPRETED, round_to, widen
from lanewise_kernels.scatter import plan

LINE_LANES = tl.constexpr(plan.LINE_LANES)


@triton.jit
def nothing(shape: tl.constexpr, SUM: tl.constexpr) -> tl.tensor:
    """What changes no bits when combined, which for a sum is minus zero."""
    return tl.full(shape, 0, SUM) * -1


@triton.jit
def combine(earlier: tl.tensor, later: tl.tensor) -> tl.tensor:
    return earlier + later


@triton.jit
def combine_groups(values: tl.tensor) -> tl.tensor:
    """From (groups, columns) to (1, columns)."""
    total = tl.sum(values, 0, keep_dims=True)
    if INTERPRETED:  # NumPy's sum starts from plus zero.
        signs = tl.max(values.to(tl.float32).to(tl.int32, bitcast=True), 0, keep_dims=True)
        total = tl.where((total == 0) & (signs < 0), nothing(total.shape, total.dtype), total)
    return total


@triton.jit
def fetch(
    source: tl.tensor, step: tl.tensor, entry: tl.tensor, mask: tl.tensor = None
) -> tl.tensor:
    """What these entries contribute, in the type in which it is stored."""
    return tl.load(source + entry * step, mask)


@triton.jit
def read_old(dest: tl.tensor, mask: tl.tensor, OVERWRITE: tl.constexpr) -> tl.tensor:
    """Apart from ``finish``, so that a kernel can issue the load early."""
    return tl.full(dest.shape, 0, tl.float32) if OVERWRITE else tl.load(dest, mask)


@triton.jit
def finish(
    dest: tl.tensor, old: tl.tensor, total: tl.tensor, alpha: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(dest, round_to(widen(old) + alpha * total, dest.dtype.element_ty), mask)


@triton.jit
def strip_offsets(
    strip: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    SLICED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where a strip of ``LANES`` vectors lies within a row, and which of its columns exist.

    Strips run on from one slice into the next. ``sizes`` is the slices, and the vectors in each.
    """
    outer, vectors = sizes
    outer_stride, _, column_stride = strides
    lane = tl.arange(0, LANES * VECTOR)[None, :]
    vector = strip * LANES + lane // VECTOR
    total = tl.cast(outer, strip.dtype) * vectors
    inside = vector < total
    vector = tl.minimum(vector, total - 1)
    start = 0
    if SLICED:
        start = vector // vectors * outer_stride * VECTOR
        vector %= vectors
    return start + (vector * VECTOR + lane % VECTOR) * column_stride, inside


@triton.jit
def clear_rows(
    dest: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    row: tl.tensor,
    unnamed: tl.tensor,
    piece: tl.tensor,
    strips: tl.tensor,
    VECTOR: tl.constexpr,
    SLICED: tl.constexpr,
) -> None:
    """Write zeros to the ``unnamed`` rows, in one piece of ``strips`` cache lines along them."""
    starts = dest + (row * strides[1] * VECTOR)[:, None]
    strip = piece * strips
    while strip < (piece + 1) * strips:
        offsets, inside = strip_offsets(strip, sizes, strides, LINE_LANES, VECTOR, SLICED)
        tl.store(starts + offsets, 0.0, unnamed[:, None] & inside)
        strip += 1
