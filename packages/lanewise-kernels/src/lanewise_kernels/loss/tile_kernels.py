"""Triton: tiles of short rows, which are read and written as one flat run of elements.

Lanes that each fetched a row of their own would touch a cache line for every few bytes. So the
workgroup loads its rows end to end, and deals the scores out through shared memory. The number of
classes is a run-time argument throughout, so one compilation serves every short row.
"""

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import widen
from lanewise_kernels.loss import plan
from lanewise_kernels.loss.row_kernels import exp, row_offsets
from lanewise_kernels.loss.scan_kernels import MINUS_INFINITY, anchor_near, spread_terms

THREADS = tl.constexpr(plan.TILE_THREADS)
PER_LANE = tl.constexpr(plan.TILE_SCORES_PER_LANE)
ELEMENTS = tl.constexpr(plan.TILE_THREADS * plan.TILE_SCORES_PER_LANE)


@triton.jit
def split_position(position: tl.tensor, classes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """``divmod`` by a product, which is exact within a tile: 4,096 elements, and 512 classes."""
    row = (position * ((2**21 + classes - 1) // classes)) >> 21
    return row, position - row * classes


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


@triton.jit
def _load_tile(
    scores: tl.tensor,
    first_row: tl.tensor,
    length: tl.tensor,
    classes: tl.tensor,
    geometry: tl.tuple,
    FLAT: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    position = tl.arange(0, ELEMENTS)
    if DENSE:
        run = scores + in_whole_vectors(first_row.to(tl.int64) * classes)
        if length % 8 == 0:  # All but the last tile, so that a lane can take 128 bits.
            flat = tl.load(run + position, position < in_whole_vectors(length))
        else:
            flat = tl.load(run + tl.minimum(position, length - 1))
    else:
        nearest = tl.minimum(position, length - 1)
        flat = tl.load(scores + tile_offsets(first_row, nearest, classes, geometry, FLAT))
    return flat


@triton.jit
def _across_row(value: tl.tensor, lanes: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The sum or the largest of the values of a row's lanes, in each of them."""
    distance = 1
    while distance < lanes:
        other = tl.gather(value, tl.arange(0, THREADS) ^ distance, 0)
        value = tl.maximum(value, other) if LARGEST else value + other
        distance *= 2
    return value


@triton.jit
def scan_tile(
    scores: tl.tensor,
    first_row: tl.tensor,
    label: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    lane_bits: tl.tensor,
    geometry: tl.tuple,
    FLAT: tl.constexpr,
    DENSE: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The target's score and the three statistics, in each of a row's ``2 ** lane_bits`` lanes."""
    length = tile_length(first_row, THREADS >> lane_bits, rows, classes)
    flat = _load_tile(scores, first_row, length, classes, geometry, FLAT, DENSE)
    lane, lanes = tl.arange(0, THREADS), 1 << lane_bits
    start = (lane >> lane_bits) * classes
    picked = widen(tl.gather(flat, start + label.to(tl.int32), 0))

    c = (lane & (lanes - 1))[None, :] + (tl.arange(0, PER_LANE) << lane_bits)[:, None]
    dealt = tl.gather(flat, tl.reshape(start[None, :] + c, (ELEMENTS,)), 0)
    x = tl.where(c < classes, widen(tl.reshape(dealt, (PER_LANE, THREADS))), MINUS_INFINITY)
    peak = _across_row(tl.max(x, 0), lanes, True)
    total = _across_row(tl.sum(exp(x - peak[None, :]), 0), lanes, False)
    spread = total
    if SMOOTH:
        terms = spread_terms(x, anchor_near(picked)[None, :], c < classes, weights, c, c < classes)
        spread = _across_row(tl.sum(terms, 0), lanes, False)
    return picked, peak, total, spread
