"""Triton functions that the forward and backward kernels share.

Short rows come in tiles, which are read and written as one flat run of elements. Lanes that each
fetched a row of their own would touch a cache line for every few bytes. So the workgroup loads its
rows end to end, and deals the scores out through shared memory. The number of classes is a run-time
argument throughout, so one compilation serves every short row.
"""

import triton
import triton.language as tl


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """In float32, ``exp2`` is one instruction, where ``exp`` adds several for subnormals."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def row_offsets(
    row: tl.tensor,
    inner: tl.tensor,
    stride_outer: tl.tensor,
    stride_inner: tl.tensor,
    FLAT: tl.constexpr,
) -> tl.tensor:
    """Where each row starts, in 64 bits. ``FLAT`` rows are evenly spaced, and need no division."""
    if FLAT:
        offsets = tl.cast(row, tl.int64) * stride_inner
    else:
        outer, position = tl.cast(row // inner, tl.int64), tl.cast(row % inner, tl.int64)
        offsets = outer * stride_outer + position * stride_inner
    return offsets


@triton.jit
def read_targets(
    targets: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's label, its weight, whether it counts, and whether its target is out of range.

    The label is always a class, so it is safe as an index.
    """
    inside = row < rows
    target = tl.load(targets + row, mask=inside, other=0).to(tl.int64)
    counted = inside & (target != ignore_index)
    is_class = (target >= 0) & (target < classes)
    label = tl.where(is_class, target, 0)
    if weights is None:
        weight = counted.to(WIDE)
    else:
        weight = tl.load(weights + label, mask=counted, other=0)
    return label, weight, counted, counted & ~is_class


@triton.jit
def own_unit(INDEX: tl.constexpr) -> tl.tensor:
    """This workgroup's place in a grid whose second axis takes what is too long for the first.

    A loop over units would put stores before a row's loads of its target and statistics. Every
    lane would then load those, where now the scalar unit does so once for a wave.
    """
    return tl.program_id(1).to(INDEX) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def cut_at_vectors(
    start: tl.tensor, length: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Cut a run of elements into a head, whole aligned vectors and a tail.

    Returns the first vector's offset, the head's length and the number of vectors. The compiler
    can see that the offset is a multiple of ``VECTOR``, so no alignment is promised on trust.
    """
    aligned = (start + (VECTOR - 1)) // VECTOR * VECTOR
    head = tl.minimum((aligned - start).to(tl.int32), length)
    return aligned, head, (length - head) // VECTOR


@triton.jit
def ragged_ends(
    head: tl.tensor, body: tl.tensor, length: tl.tensor, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The positions of the head and the tail side by side, and which lanes have one."""
    lane = tl.arange(0, LANES)
    position = tl.where(lane < head, lane, lane + body)
    return position, position < length


@triton.jit
def split_position(position: tl.tensor, classes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """``divmod`` by a product, which is exact within a tile: 4,096 elements, and 512 classes."""
    row = (position * ((2**21 + classes - 1) // classes)) >> 21
    return row, position - row * classes


@triton.jit
def rows_per_tile(LANES: tl.constexpr, lane_bits: tl.tensor) -> tl.tensor:
    """Without the cast, Triton 3.8's interpreter takes the result for a constant."""
    return tl.cast(LANES, tl.int32) >> lane_bits


@triton.jit
def tile_length(
    first_row: tl.tensor, tile_rows: tl.tensor, rows: tl.tensor, classes: tl.tensor
) -> tl.tensor:
    return tl.minimum(rows - first_row, tile_rows).to(tl.int32) * classes


@triton.jit
def in_whole_vectors(offset: tl.tensor) -> tl.tensor:
    """Changes nothing for a multiple of eight, but shows the compiler that it is one."""
    return offset // 8 * 8


@triton.jit
def tile_offsets(
    first_row: tl.tensor,
    position: tl.tensor,
    classes: tl.tensor,
    geometry: tl.tuple,
    FLAT: tl.constexpr,
) -> tl.tensor:
    """Where the elements of a tile are, under any strides."""
    inner, stride_outer, stride_class, stride_inner = geometry
    row, c = split_position(position, classes)
    starts = row_offsets(first_row + row, inner, stride_outer, stride_inner, FLAT)
    return starts + c.to(tl.int64) * stride_class
