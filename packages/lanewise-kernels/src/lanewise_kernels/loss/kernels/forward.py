"""Triton: each row's loss, and the sum of the losses in a fixed order and in float64."""

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import round_to, widen
from lanewise_kernels.loss.kernels.rows import read_targets, row_offsets, rows_per_tile
from lanewise_kernels.loss.kernels.scan import anchor_near, merge_splits, scan_columns, scan_tile


@triton.jit
def _publish(
    loss: tl.tensor,
    total_weight: tl.tensor,
    in_range: tl.tensor,
    loss_sum: tl.tensor,
    weight_sum: tl.tensor,
    bad_rows: tl.tensor,
    REDUCTION: tl.constexpr,
) -> None:
    tl.store(total_weight, weight_sum)
    tl.store(in_range, (bad_rows == 0).to(tl.int32))
    if REDUCTION == "mean":
        loss_sum /= tl.where(weight_sum == 0, float("nan"), weight_sum)
    if REDUCTION != "none":
        if loss.dtype.element_ty != tl.float64:
            loss_sum = loss_sum.to(tl.float32)
        tl.store(loss, round_to(loss_sum, loss.dtype.element_ty))


@triton.jit
def loss_reduce_rows(
    scores: tl.tensor,
    copy: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    weights_sum: tl.tensor,
    partial: tl.tensor,
    statistics: tl.tensor,
    loss: tl.tensor,
    total_weight: tl.tensor,
    in_range: tl.tensor,
    sums: tl.tensor,
    shift: tl.tensor,
    stride_class: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    inner: tl.tensor,
    stride_outer: tl.tensor,
    stride_inner: tl.tensor,
    ignore_index: tl.tensor,
    splits: tl.tensor,
    tiles: tl.tensor,
    lane_bits: tl.tensor,
    smoothing: tl.float64,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    CLASSES: tl.constexpr,
    FLAT: tl.constexpr,
    DENSE: tl.constexpr,
    INDEX: tl.constexpr,
    WIDE: tl.constexpr,
    SMOOTH: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    """NLL has no ``statistics``. A lone workgroup leaves no ``sums``, and publishes."""
    losses = tl.full([ROWS], 0, tl.float64)
    counted_weights = tl.full([ROWS], 0, tl.float64)
    any_bad = tl.full([ROWS], 0, tl.int32)
    for tile in range(tl.program_id(0).to(INDEX), tiles, tl.num_programs(0)):
        lane = tl.arange(0, ROWS)
        if LAYOUT == "tile":
            first_row = tl.cast(tile, INDEX) * rows_per_tile(ROWS, lane_bits)
            row = first_row + (lane >> lane_bits)
        else:
            row = tl.cast(tile, INDEX) * ROWS + lane
        inside = row < rows
        label, weight, counted, bad = read_targets(
            targets, weights, row, rows, classes, ignore_index, WIDE
        )
        if LAYOUT == "tile":
            geometry = (inner, stride_outer, stride_class, stride_inner)
            picked, peak, total, spread = scan_tile(
                scores, copy, first_row, label, weights, rows, classes, lane_bits, geometry,
                FLAT, DENSE, SMOOTH,
            )  # fmt: skip
            # From here the first lane of a row speaks for it.
            inside &= (lane & ((1 << lane_bits) - 1)) == 0
            counted, weight = counted & inside, tl.where(inside, weight, 0.0)
        else:
            offsets = shift + row_offsets(row, inner, stride_outer, stride_inner, FLAT)
            if LAYOUT == "gather" or SMOOTH:
                at_label = scores + offsets + label * stride_class
                picked = widen(tl.load(at_label, mask=counted, other=0))
            else:
                picked = tl.full([ROWS], 0, WIDE)  # The scan comes across it.
        if statistics is None:
            row_loss = -picked * weight
        else:
            anchor = anchor_near(picked)
            if LAYOUT == "columns":
                peak, total, spread, picked = scan_columns(
                    scores, copy, offsets, inside, label.to(tl.int32), anchor, weights, 0, classes,
                    stride_class, CLASSES, SMOOTH,
                )  # fmt: skip
            elif LAYOUT == "gather":
                peak, total, spread = merge_splits(partial, row, counted, rows, splits, SMOOTH)
            log_total = tl.log(total)
            row_loss = weight * (log_total + (peak - picked))
            slope = weight
            if SMOOTH:
                e = tl.full([], smoothing, WIDE)
                all_weights = tl.cast(classes, WIDE) if weights is None else tl.load(weights_sum)
                smoothed = all_weights * (log_total + (peak - anchor)) + spread
                row_loss = (1 - e) * row_loss + e / classes * smoothed
                slope = (1 - e) * weight + e / classes * all_weights
            tl.store(statistics + row, tl.where(counted, peak, 0.0), mask=inside)
            tl.store(statistics + rows + row, tl.where(counted, slope / total, 0.0), mask=inside)
        row_loss = tl.where(counted, row_loss, 0.0)
        if REDUCTION == "none":
            tl.store(loss + row, round_to(row_loss, loss.dtype.element_ty), mask=inside)
        losses += row_loss.to(tl.float64)
        counted_weights += weight.to(tl.float64)
        any_bad |= bad.to(tl.int32)

    loss_sum, weight_sum = tl.sum(losses, 0), tl.sum(counted_weights, 0)
    bad_rows = tl.sum(any_bad, 0)
    if tl.num_programs(0) == 1:
        _publish(loss, total_weight, in_range, loss_sum, weight_sum, bad_rows, REDUCTION)
    else:
        at = sums + tl.program_id(0)
        tl.store(at, loss_sum)
        tl.store(at + tl.num_programs(0), weight_sum)
        tl.store(at + 2 * tl.num_programs(0), bad_rows.to(tl.float64))


@triton.jit
def loss_finish(
    sums: tl.tensor,
    loss: tl.tensor,
    total_weight: tl.tensor,
    in_range: tl.tensor,
    workgroups: tl.tensor,
    LANES: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    """The second stage: one workgroup adds the ``(3, workgroups)`` sums of the first."""
    losses = tl.full([LANES], 0, tl.float64)
    weights = tl.full([LANES], 0, tl.float64)
    bad = tl.full([LANES], 0, tl.float64)
    for first in range(0, workgroups, LANES):
        at = first + tl.arange(0, LANES)
        losses += tl.load(sums + at, mask=at < workgroups, other=0)
        weights += tl.load(sums + workgroups + at, mask=at < workgroups, other=0)
        bad += tl.load(sums + 2 * workgroups + at, mask=at < workgroups, other=0)
    loss_sum, weight_sum, bad_rows = tl.sum(losses, 0), tl.sum(weights, 0), tl.sum(bad, 0)
    _publish(loss, total_weight, in_range, loss_sum, weight_sum, bad_rows, REDUCTION)
