"""Triton: one pass over the scores of a row gives three softmax statistics.

``peak`` is the largest score, ``total`` is ``sum(exp(x - peak))``, rescaled whenever the peak
grows, and for label smoothing ``spread`` is ``sum(w (anchor - x))``. What is read is also stored
in ``copy``, at the same offsets, unless that is None.
"""

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import widen
from lanewise_kernels.loss.kernels.rows import (
    cut_at_vectors,
    exp,
    in_whole_vectors,
    own_unit,
    ragged_ends,
    read_targets,
    row_offsets,
    rows_per_tile,
    tile_length,
    tile_offsets,
)
from lanewise_kernels.loss.plan import TILE_SCORES_PER_LANE, TILE_THREADS

Statistics = tuple[tl.tensor, ...]  # Quoted where used, since Triton evaluates annotations.

MINUS_INFINITY = tl.constexpr(float("-inf"))
THREADS = tl.constexpr(TILE_THREADS)
PER_LANE = tl.constexpr(TILE_SCORES_PER_LANE)
ELEMENTS = tl.constexpr(TILE_THREADS * TILE_SCORES_PER_LANE)


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from scores: while all are -inf, their peak would make them NaN."""
    return tl.where(peak == MINUS_INFINITY, 0.0, peak)


@triton.jit
def anchor_near(picked: tl.tensor) -> tl.tensor:
    """The target's score keeps ``spread`` from cancelling, unless that score is a mask."""
    return tl.where(picked > -1e30, picked, 0.0)


@triton.jit
def spread_terms(
    x: tl.tensor,
    anchor: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    c: tl.tensor,
    has: tl.tensor,
) -> tl.tensor:
    """``has`` tells which of ``c`` are classes, and ``mask`` which of ``x`` are scores."""
    terms = anchor - x
    if weights is not None:
        terms *= tl.load(weights + c, mask=has, other=0)
    return tl.where(mask, terms, 0.0)


@triton.jit
def scan_columns(
    scores: tl.tensor,
    copy: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    label: tl.tensor,
    anchor: tl.tensor,
    weights: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    stride_class: tl.tensor,
    GROUP: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> "Statistics":
    """Each lane walks through classes ``begin`` to ``end`` of its own rows.

    After the statistics comes the score at ``label``, for which a load would touch a line per lane.
    """
    peak = tl.full(anchor.shape, MINUS_INFINITY, anchor.dtype)
    total = tl.full(anchor.shape, 0, anchor.dtype)
    spread, picked = total, total
    for first in range(begin, end, GROUP):
        # All of a group's loads come before the first use, so that they overlap.
        group = ()
        for k in tl.static_range(GROUP):
            # Past the end the last class is read again, which needs no branch.
            c = tl.minimum(tl.cast(first, tl.int64) + k, end - 1)
            loaded = tl.load(scores + c * stride_class + offsets, mask=inside, other=0)
            group += (loaded,)  # type: ignore[assignment]
        wide = ()
        raised = peak
        for k in tl.static_range(GROUP):
            if copy is not None:
                to = copy + (tl.cast(first, tl.int64) + k) * stride_class + offsets
                if first + k < end:
                    tl.store(to, group[k], mask=inside)
            wide += (widen(group[k]),)  # type: ignore[assignment]
            raised = tl.maximum(raised, wide[k])
        base = finite(raised)
        total *= exp(peak - base)
        peak = raised
        for k in tl.static_range(GROUP):
            c = tl.cast(first, tl.int64) + k
            total += tl.where(c < end, exp(wide[k] - base), 0.0)
            picked = tl.where(label == c.to(label.dtype), wide[k], picked)
            if SMOOTH:
                spread += spread_terms(wide[k], anchor, c < end, weights, c, c < end)
    return peak, total, spread, picked


@triton.jit
def _load_tile(
    scores: tl.tensor,
    copy: tl.tensor,
    first_row: tl.tensor,
    length: tl.tensor,
    classes: tl.tensor,
    geometry: tl.tuple,
    FLAT: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    position = tl.arange(0, ELEMENTS)
    if DENSE:
        start = in_whole_vectors(first_row.to(tl.int64) * classes)
        run = scores + start
        if length % 8 == 0:  # All but the last tile, so that a lane can take 128 bits.
            flat = tl.load(run + position, position < in_whole_vectors(length))
            if copy is not None:
                tl.store(copy + start + position, flat, position < in_whole_vectors(length))
        else:
            flat = tl.load(run + tl.minimum(position, length - 1))
            if copy is not None:
                tl.store(copy + start + position, flat, position < length)
    else:
        offsets = tile_offsets(first_row, tl.minimum(position, length - 1), classes, geometry, FLAT)
        flat = tl.load(scores + offsets)
        if copy is not None:
            tl.store(copy + offsets, flat, position < length)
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
    copy: tl.tensor,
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
    length = tile_length(first_row, rows_per_tile(THREADS, lane_bits), rows, classes)
    flat = _load_tile(scores, copy, first_row, length, classes, geometry, FLAT, DENSE)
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


@triton.jit
def merge_splits(
    partial: tl.tensor,
    row: tl.tensor,
    counted: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    SMOOTH: tl.constexpr,
) -> "Statistics":
    """Combine, in order, what ``_save_split`` wrote for these rows."""
    peak = tl.full(row.shape, MINUS_INFINITY, partial.dtype.element_ty)
    total = tl.full(row.shape, 0, partial.dtype.element_ty)
    spread = total
    for split in range(splits):
        at = partial + tl.cast(split, tl.int64) * 3 * rows + row
        its_peak = tl.load(at, mask=counted, other=0)
        its_total = tl.load(at + rows, mask=counted, other=1)
        raised = tl.maximum(peak, its_peak)
        base = finite(raised)
        total = total * exp(peak - base) + its_total * exp(its_peak - base)
        peak = raised
        if SMOOTH:
            spread += tl.load(at + rows + rows, mask=counted, other=0)
    return peak, total, spread


@triton.jit
def _save_split(
    partial: tl.tensor,
    split: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    spread: tl.tensor,
) -> None:
    """``partial`` is ``(splits, 3, rows)``."""
    at = partial + tl.cast(split, tl.int64) * 3 * rows + row
    tl.store(at, peak, mask=row < rows)
    tl.store(at + rows, total, mask=row < rows)
    tl.store(at + rows + rows, spread, mask=row < rows)


@triton.jit
def cross_entropy_scan_wide(
    scores: tl.tensor,
    copy: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    partial: tl.tensor,
    shift: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    inner: tl.tensor,
    stride_outer: tl.tensor,
    stride_inner: tl.tensor,
    ignore_index: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    units: tl.tensor,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    FLAT: tl.constexpr,
    INDEX: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> None:
    """A workgroup runs along one span of one row, 128 bits at a time wherever the row starts.

    Each vector has its own running statistics, so lanes talk to each other only at the end.
    """
    WIDE: tl.constexpr = partial.dtype.element_ty
    LANES: tl.constexpr = CLASSES // VECTOR
    unit = own_unit(INDEX)
    if unit < units:
        row, split = unit // splits, unit % splits
        label, _weight, counted, _bad = read_targets(
            targets, None, row, rows, classes, ignore_index, WIDE
        )
        if counted | (copy is not None):  # The copy of an ignored row is zeros, and needs no read.
            reads = counted.to(tl.int32)
            row_start = shift + row_offsets(row, inner, stride_outer, stride_inner, FLAT)
            begin = split.to(tl.int64) * span
            length = tl.minimum(classes - begin, span).to(tl.int32)
            aligned, head, vectors = cut_at_vectors(row_start + begin, length, VECTOR)

            ends, has_end = ragged_ends(head, vectors * VECTOR, length, LANES)
            stored = tl.load(scores + row_start + begin + ends, ends < length * reads, other=0)
            if copy is not None:
                tl.store(copy + row_start + begin + ends, stored, mask=has_end)
            edge = widen(stored)
            peak = tl.where(has_end, edge, MINUS_INFINITY)
            total = exp(peak - finite(peak))
            spread = tl.full([LANES], 0, WIDE)
            if SMOOTH:
                anchor = anchor_near(widen(tl.load(scores + row_start + label)))
                spread = spread_terms(edge, anchor, has_end, weights, begin + ends, has_end)

            for first in range(0, vectors, LANES):
                vector = (first + tl.arange(0, LANES))[:, None]
                position = vector * VECTOR + tl.arange(0, VECTOR)[None, :]
                mask = tl.broadcast_to(vector < vectors, [LANES, VECTOR])
                read = tl.load(scores + aligned + position, vector < vectors * reads, other=0)
                if copy is not None:
                    tl.store(copy + aligned + position, read, mask=mask)
                x = tl.where(mask, widen(read), MINUS_INFINITY)
                raised = tl.maximum(peak, tl.max(x, 1))
                base = finite(raised)
                total = total * exp(peak - base) + tl.sum(exp(x - base[:, None]), 1)
                peak = raised
                if SMOOTH:
                    c = begin + head + position
                    spread += tl.sum(spread_terms(x, anchor, mask, weights, c, mask), 1)

            row_peak = tl.max(peak, 0)
            row_total = tl.sum(total * exp(peak - finite(row_peak)), 0)
            row_spread = tl.sum(spread, 0) if SMOOTH else row_total
            _save_split(partial, split, row, rows, row_peak, row_total, row_spread)


@triton.jit
def cross_entropy_scan_columns(
    scores: tl.tensor,
    copy: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    partial: tl.tensor,
    stride_class: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    inner: tl.tensor,
    stride_outer: tl.tensor,
    stride_inner: tl.tensor,
    ignore_index: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    units: tl.tensor,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    FLAT: tl.constexpr,
    INDEX: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> None:
    """``scan_columns`` over one span of classes, where the rows alone are too few or too long."""
    WIDE: tl.constexpr = partial.dtype.element_ty
    unit = own_unit(INDEX)
    if unit < units:
        tile, split = unit // splits, unit % splits
        row = tile * ROWS + tl.arange(0, ROWS)
        offsets = row_offsets(row, inner, stride_outer, stride_inner, FLAT)
        anchor = tl.full([ROWS], 0, WIDE)
        if SMOOTH:
            label, _weight, counted, _bad = read_targets(
                targets, None, row, rows, classes, ignore_index, WIDE
            )
            picked = tl.load(scores + offsets + label * stride_class, mask=counted, other=0)
            anchor = anchor_near(widen(picked))
        begin = split.to(tl.int64) * span
        end = tl.minimum(begin + span, classes)
        peak, total, spread, _picked = scan_columns(
            scores, copy, offsets, row < rows, row, anchor, weights, begin, end, stride_class,
            CLASSES, SMOOTH,
        )  # fmt: skip
        _save_split(partial, split, row, rows, peak, total, spread)
