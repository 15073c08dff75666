"""Triton: the gradient, each element written once. With ``g`` the gradient of a row's loss::

    gradient[c] = g (exp(x[c] - peak) slope - (e / C) w[c] - [c == t] (1 - e) w[t])

NLL has only the last term, and reads no scores.
"""

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import round_to, widen
from lanewise_kernels.loss.kernels.rows import (
    cut_at_vectors,
    exp,
    in_whole_vectors,
    own_unit,
    ragged_ends,
    read_targets,
    row_offsets,
    rows_per_tile,
    split_position,
    tile_length,
    tile_offsets,
)

Factors = tuple[tl.tensor, ...]  # Quoted where used, since Triton evaluates annotations.


@triton.jit
def _row_factors(
    upstream: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    total_weight: tl.tensor,
    statistics: tl.tensor,
    row: tl.tensor,
    begin: tl.tensor,
    span: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    WIDE: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> "Factors":
    """What ``_gradient`` needs to know of these rows, for the ``span`` classes from ``begin``."""
    label, weight, counted, _bad = read_targets(
        targets, weights, row, rows, classes, ignore_index, WIDE
    )
    hot = label - begin
    hot = tl.where(counted & (hot >= 0) & (hot < span), hot, -1).to(tl.int32)
    if REDUCTION == "none":
        g = widen(tl.load(upstream + row, mask=row < rows, other=0)).to(WIDE)
    elif REDUCTION == "mean":
        divisor = tl.load(total_weight)
        divisor = tl.where(divisor == 0, float("nan"), divisor)
        g = (widen(tl.load(upstream)).to(tl.float64) / divisor).to(WIDE)
    else:
        g = widen(tl.load(upstream)).to(WIDE)
    if statistics is None:
        peak, slope = weight, weight
    else:
        peak = tl.load(statistics + row, mask=row < rows, other=0)
        slope = tl.load(statistics + rows + row, mask=row < rows, other=0)
    e = tl.full([], smoothing, WIDE)
    return counted, hot, g, peak, slope, (1 - e) * weight, e / classes


@triton.jit
def _gradient(
    factors: "Factors",
    scores: tl.tensor,
    mask: tl.tensor,
    weights: tl.tensor,
    begin: tl.tensor,
    position: tl.tensor,
    has_class: tl.tensor,
    DTYPE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> tl.tensor:
    """At the classes ``begin + position``, whose scores ``scores`` points at."""
    counted, hot, g, peak, slope, at_label, share = factors
    if SOFTMAX:
        terms = exp(widen(tl.load(scores, mask=mask)) - peak) * slope
        terms -= tl.where(position == hot, at_label, 0.0)
        if SMOOTH:
            if weights is not None:
                share = share * tl.load(weights + begin + position, mask=has_class, other=0)
            terms -= share
        values = tl.where(counted, terms * g, 0.0)
    else:
        values = tl.where(position == hot, -at_label * g, 0.0)
    return round_to(values, DTYPE)


@triton.jit
def loss_gradient(
    gradient: tl.tensor,
    upstream: tl.tensor,
    scores: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    total_weight: tl.tensor,
    statistics: tl.tensor,
    shift: tl.tensor,
    stride_class: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    inner: tl.tensor,
    stride_outer: tl.tensor,
    stride_inner: tl.tensor,
    ignore_index: tl.tensor,
    gradient_outer: tl.tensor,
    gradient_class: tl.tensor,
    gradient_inner: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    units: tl.tensor,
    lane_bits: tl.tensor,
    smoothing: tl.float64,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    IN_STEP: tl.constexpr,
    FLAT: tl.constexpr,
    DENSE: tl.constexpr,
    INDEX: tl.constexpr,
    WIDE: tl.constexpr,
    SMOOTH: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    """``IN_STEP`` says that each row of the gradient is aligned like its row of scores."""
    DTYPE: tl.constexpr = gradient.dtype.element_ty
    SOFTMAX: tl.constexpr = statistics is not None
    unit = own_unit(INDEX)
    if unit < units:
        row = unit // splits * ROWS
        if LAYOUT == "tile":
            first_row = unit * rows_per_tile(ROWS, lane_bits)
            row = first_row + tl.minimum(tl.arange(0, ROWS), rows_per_tile(ROWS, lane_bits) - 1)
        elif LAYOUT == "columns":
            row = row + tl.arange(0, ROWS)
        begin = (unit % splits).to(tl.int64) * span
        length = tl.minimum(classes - begin, span).to(tl.int32)
        factors = _row_factors(
            upstream, targets, weights, total_weight, statistics, row, begin, span, rows, classes,
            ignore_index, smoothing, WIDE, REDUCTION,
        )  # fmt: skip
        source = row_offsets(row, inner, stride_outer, stride_inner, FLAT) + begin * stride_class
        sink = row_offsets(row, inner, gradient_outer, gradient_inner, FLAT)
        sink += begin * gradient_class

        if LAYOUT == "wide":
            _along_row(
                factors, gradient, sink, scores, source + shift, weights, begin, length,
                CLASSES // VECTOR, VECTOR, IN_STEP, SOFTMAX, SMOOTH,
            )  # fmt: skip
        elif LAYOUT == "tile":
            _across_tile(
                factors, gradient, (inner, gradient_outer, gradient_class, gradient_inner),
                scores, (inner, stride_outer, stride_class, stride_inner), weights, first_row,
                tile_length(first_row, rows_per_tile(ROWS, lane_bits), rows, classes), classes,
                ROWS, VECTOR, FLAT, DENSE, SOFTMAX, SMOOTH,
            )  # fmt: skip
        else:
            _down_columns(
                factors, gradient + sink, gradient_class, scores + source, stride_class,
                row < rows, weights, begin, length, CLASSES, DTYPE, SOFTMAX, SMOOTH,
            )  # fmt: skip


@triton.jit
def _along_row(
    factors: "Factors",
    gradient: tl.tensor,
    sink: tl.tensor,
    scores: tl.tensor,
    source: tl.tensor,
    weights: tl.tensor,
    begin: tl.tensor,
    length: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    IN_STEP: tl.constexpr,
    SOFTMAX: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> None:
    """Loads take 128 bits wherever the row starts, and stores too if they are ``IN_STEP``."""
    DTYPE: tl.constexpr = gradient.dtype.element_ty
    aligned, head, vectors = cut_at_vectors(source, length, VECTOR)
    to_read = tl.where(factors[0], vectors, 0)  # An ignored row's gradient needs no scores.
    ends, has_end = ragged_ends(head, vectors * VECTOR, length, LANES)
    at_ends = _gradient(
        factors, scores + source + ends, has_end, weights, begin, ends, has_end,
        DTYPE, SOFTMAX, SMOOTH,
    )  # fmt: skip
    tl.store(gradient + sink + ends, at_ends, mask=has_end)

    sink += head
    if IN_STEP:
        sink = sink // VECTOR * VECTOR  # Changes nothing, but shows the compiler the alignment.
    for first in range(0, vectors, LANES):
        vector = (first + tl.arange(0, LANES))[:, None]
        offset = vector * VECTOR + tl.arange(0, VECTOR)[None, :]
        mask = tl.broadcast_to(vector < vectors, [LANES, VECTOR])
        values = _gradient(
            factors, scores + aligned + offset, vector < to_read, weights, begin, head + offset,
            mask, DTYPE, SOFTMAX, SMOOTH,
        )  # fmt: skip
        tl.store(gradient + sink + offset, values, mask=mask)


@triton.jit
def _across_tile(
    factors: "Factors",
    gradient: tl.tensor,
    gradient_geometry: tl.tuple,
    scores: tl.tensor,
    geometry: tl.tuple,
    weights: tl.tensor,
    first_row: tl.tensor,
    length: tl.tensor,
    classes: tl.tensor,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    FLAT: tl.constexpr,
    DENSE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> None:
    """Lanes run along the tile's rows end to end, 128 bits at a time where they are ``DENSE``."""
    work = (factors, weights, length, classes)
    in_vectors = 0
    if DENSE:
        start = in_whole_vectors(first_row.to(tl.int64) * classes)
        in_vectors = in_whole_vectors(length)
        for first in range(0, in_vectors, THREADS * VECTOR):
            position = in_whole_vectors(first) + tl.arange(0, THREADS * VECTOR)
            _at_positions(
                work, gradient + start + position, scores + start + position, position,
                position < in_vectors, SOFTMAX, SMOOTH,
            )  # fmt: skip
    for first in range(in_vectors, length, THREADS):
        rest = first + tl.arange(0, THREADS)
        nearest = tl.minimum(rest, length - 1)
        to = gradient + tile_offsets(first_row, nearest, classes, gradient_geometry, FLAT)
        at = scores + tile_offsets(first_row, nearest, classes, geometry, FLAT)
        _at_positions(work, to, at, rest, rest < length, SOFTMAX, SMOOTH)


@triton.jit
def _at_positions(
    work: tl.tuple,
    gradient: tl.tensor,
    scores: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    SOFTMAX: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> None:
    """Each element takes its row's factors from the lane that read them."""
    factors, weights, length, classes = work
    counted, hot, g, peak, slope, at_label, share = factors
    row, c = split_position(tl.minimum(position, length - 1), classes)
    hot = tl.gather(tl.where(counted, hot, -2), row, 0)
    if len(g.shape):
        g = tl.gather(g, row, 0)
    if SOFTMAX:
        peak, slope = tl.gather(peak, row, 0), tl.gather(slope, row, 0)
    theirs = (hot != -2, hot, g, peak, slope, tl.gather(at_label, row, 0), share)
    DTYPE: tl.constexpr = gradient.dtype.element_ty
    values = _gradient(theirs, scores, mask, weights, 0, c, mask, DTYPE, SOFTMAX, SMOOTH)
    tl.store(gradient, values, mask)


@triton.jit
def _down_columns(
    factors: "Factors",
    gradient: tl.tensor,
    gradient_class: tl.tensor,
    scores: tl.tensor,
    stride_class: tl.tensor,
    inside: tl.tensor,
    weights: tl.tensor,
    begin: tl.tensor,
    length: tl.tensor,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    SOFTMAX: tl.constexpr,
    SMOOTH: tl.constexpr,
) -> None:
    """Each lane walks through the classes of its own rows."""
    for first in range(0, length, GROUP):
        # No load can move past a store that might alias it, so a group's stores come last.
        group = ()
        for k in tl.static_range(GROUP):
            position = tl.minimum(first + k, length - 1)
            at = scores + position.to(tl.int64) * stride_class
            values = _gradient(
                factors, at, inside, weights, begin, position, position < length,
                DTYPE, SOFTMAX, SMOOTH,
            )  # fmt: skip
            group += (values,)  # type: ignore[assignment]
        for k in tl.static_range(GROUP):
            to = gradient + tl.cast(first + k, tl.int64) * gradient_class
            if first + k < length:
                tl.store(to, group[k], mask=inside)
