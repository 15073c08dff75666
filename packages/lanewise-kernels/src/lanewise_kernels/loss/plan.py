"""The losses' settings, routing and launch plans: pure functions of sizes and a device.

Each block shape is a compilation, so there are few, and they change only at a few sizes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal, NamedTuple

from lanewise_kernels.devices import Device
from lanewise_kernels.native import REUSED_FROM_BYTES
from lanewise_kernels.profiles import NEVER, Tunables, choice
from lanewise_kernels.routing import ANY, Rule, below, first_to_hold

VECTOR_BYTES = 16
MAX_THREADS = 1024
# Classes that a lane loads before it waits for any, when each lane has rows of its own.
CLASS_GROUP = 4
# A tile of short rows. It has eight rows or more, so that it starts on a 128-bit boundary.
TILE_THREADS = 256
TILE_SCORES_PER_LANE = 16
MAX_TILE_CLASSES = TILE_THREADS * TILE_SCORES_PER_LANE // 8
# Shorter rows get one wave, since a whole workgroup's loads would mostly lie past their end.
LONG_ROW_BYTES = 16_384
# The pieces of a row are merged one after another, so there must not be too many.
MAX_SPLITS = 256
# A lane sums this many classes at most, which bounds float32's error.
MAX_COLUMN_SPAN = 1024
# The second stage is one workgroup, which reads this many partial sums in a few trips.
MAX_PARTIAL_SUMS = 8192

FEW_ROWS_ON_CPU = 32
"""Stock adds a half-precision loss's rows in half precision there, 16 at a time."""
FEW_ROWS_ON_GPU = {"bfloat16": 256, "float16": 2048}
"""Stock adds in float32 there, but rounds a mean's count of rows, which is exact up to here."""
NLL_CLASSES_COUNTED = 8
"""NLL reads one score per row, and clears its gradient as fast as stock does. So more classes gain
a CPU nothing, until stock starts to fault in a fresh gradient at every step."""


class Loss(str, Enum):
    """The values are the names in the table of operations."""

    NLL = "nll_loss"
    CROSS_ENTROPY = "cross_entropy"


@dataclass(frozen=True)
class LossCpuTuning(Tunables):
    section = "loss.cpu"

    # Scores under which stock serves float32 and float64.
    nll_stock_below: int = 524_288
    cross_entropy_stock_below: int = 65_536


@dataclass(frozen=True)
class LossGpuTuning(Tunables):
    section = "loss.gpu"

    nll_stock_below_rows: int = 1 << 17
    """A loss and its backward take our host 220 us. Stock's lone workgroup waits for memory four
    times for each 1,024 rows, 425 ns each on an MI300X, which here makes 218 us."""
    cross_entropy_stock_below: int = 1 << 26
    """Logits. Stock moves 24 bytes for each in float32. At an MI300X's 3.9 TB/s that takes 413 us
    here, and at half the size less than our host's 220."""
    nll_stock_below: int = 0
    """Scores. NLL is judged by its rows, but a profile may set this as well."""
    waves: int = choice(4, 2, 8)
    vectors_per_lane: int = choice(4, 2)
    """128-bit loads in flight along a wide row."""
    rows_per_lane: int = choice(4, 1, 2)
    workgroups_per_unit: int = choice(8, 4, 16)
    """Rows are split until each compute unit has this many workgroups."""
    single_workgroup_rows: int = choice(4096, 16_384, 65_536)
    """Up to here one workgroup reduces the rows, which saves the second stage's launch."""
    thread_rule: bool = False
    """Size a lone workgroup by ``nll_threads``, at the cost of a compilation for each size."""
    fixed_threads: int = 0
    """If not zero, the size of a lone workgroup."""


_ONE_WORKGROUP = {"single_workgroup_rows": NEVER, "rows_per_lane": 1}
LAUNCH_POLICIES: dict[str, dict[str, int]] = {
    "fixed-32": {**_ONE_WORKGROUP, "fixed_threads": 32},
    "upstream": {**_ONE_WORKGROUP, "thread_rule": True},
    "lanewise": {},
}
"""Overrides of ``LossGpuTuning``: PyTorch's old launch, its present one, and ours."""


class LossCall(NamedTuple):
    operation: str
    itemsize: int
    """Of the type that stock would compute in."""
    rows: int
    classes: int
    needs_gradient: bool = True
    spatial: bool = False
    contiguous: bool = True
    smooths_with_weights: bool = False
    explicit: bool = False
    """A call of our own function, which promises one rounding at every size."""
    counts_in: str = ""
    """The dtype in which a GPU's stock would keep the count that it divides by, if it divides."""


def why_stock(call: LossCall, tuning: LossCpuTuning | LossGpuTuning) -> Rule | None:
    """The reason to leave the call to stock, or None to take it."""
    if call.itemsize == 2 and call.explicit:
        return None
    on_cpu = isinstance(tuning, LossCpuTuning)
    few = FEW_ROWS_ON_CPU if on_cpu else FEW_ROWS_ON_GPU.get(call.counts_in, NEVER)
    rules = _rules(call, ANY[: few + 1] if call.itemsize == 2 else ANY, tuning)
    return first_to_hold(rules, call.rows, call.classes, 0)


def _rules(call: LossCall, rows: range, tuning: LossCpuTuning | LossGpuTuning) -> Iterator[Rule]:
    """``rows`` are the counts at which stock is accurate."""
    if isinstance(tuning, LossGpuTuning):
        if call.spatial or call.smooths_with_weights:
            return  # Stock sums the first with atomics, and waits for the device in the second.
        # Stock's NLL, which its cross-entropy ends with, walks the rows in a single workgroup.
        few = rows[: (limit := tuning.nll_stock_below_rows)]
        if call.operation == "nll_loss":
            yield below(limit, "rows", "nll_stock_below_rows", "entries", entries=few)
            yield below(tuning.nll_stock_below, "scores", "nll_stock_below", entries=rows)
        rows = few
    if call.operation == "cross_entropy":
        threshold = tuning.cross_entropy_stock_below
        yield below(threshold, "logits", "cross_entropy_stock_below", entries=rows)
    # Stock's backward refuses channels-last on a CPU.
    elif isinstance(tuning, LossCpuTuning) and (call.contiguous or not call.spatial):
        threshold, unit = tuning.nll_stock_below, "scores, counting a few per row"
        yield (rule := below(threshold, unit, "nll_stock_below", entries=rows))
        counted = NLL_CLASSES_COUNTED if call.needs_gradient else NLL_CLASSES_COUNTED // 2
        reused = ANY[: REUSED_FROM_BYTES // call.itemsize] if call.needs_gradient else ANY
        yield Rule(rule, entries=rows[: _ceil_div(threshold, counted)], elements=reused)


def nll_threads(rows: int, wave_size: int = 32) -> int:
    """The threads of one workgroup that reduces ``rows`` losses, in whole waves.

    This is PyTorch's rule, ``clamp(2 ** round(log2(rows // 16)), 32, 1024)``, which gives a thread
    about 16 rows. It steps up at 736, 1456, 2912, 5808 and 11600 rows.
    """
    threads = min(1 << round(math.log2(max(rows // 16, 32))), MAX_THREADS)
    return _ceil_div(threads, wave_size) * wave_size


class Shape(NamedTuple):
    rows: int
    classes: int
    itemsize: int
    classes_adjacent: bool
    """Whether the scores' stride along the classes is 1."""


@dataclass(frozen=True)
class Pass:
    """One launch. Its workgroups share out the units: a tile of rows times a span of classes.

    ``wide``: all lanes run along one row. ``tile``: they cover a few whole rows. ``columns``: each
    has rows of its own. ``gather``: the same, but only the targets' scores are read.
    """

    layout: Literal["wide", "tile", "columns", "gather"]
    workgroups: int
    waves: int
    tile_rows: int
    tiles: int
    span: int
    splits: int
    tile_classes: int = 1
    rows_per_lane: int = 1
    lanes_per_row: int = 1

    @property
    def units(self) -> int:
        return self.tiles * self.splits

    @property
    def grid(self) -> tuple[int, int]:
        """For the kernels that give each unit a workgroup of its own."""
        return self.workgroups, _ceil_div(self.units, self.workgroups)


@dataclass(frozen=True)
class ForwardPlan:
    scan: Pass | None
    """Writes partial softmax statistics, where ``reduce`` does not compute them itself."""
    reduce: Pass
    """Computes and sums the rows' losses. Several workgroups need a second stage."""


def plan_forward(shape: Shape, softmax: bool, device: Device, tuning: LossGpuTuning) -> ForwardPlan:
    if not softmax:
        return ForwardPlan(None, _gather(shape, device, tuning))
    if not shape.classes_adjacent:
        scan = _columns(shape, device, tuning, MAX_PARTIAL_SUMS)
    elif shape.classes <= MAX_TILE_CLASSES:
        scan = _tile(shape, device, MAX_PARTIAL_SUMS)
    else:
        scan = _wide(shape, device, tuning)
    if scan.layout == "wide" or scan.splits > 1:
        return ForwardPlan(scan, _gather(shape, device, tuning))
    return ForwardPlan(None, scan)


def plan_backward(
    shape: Shape, classes_last: bool, in_step: bool, device: Device, tuning: LossGpuTuning
) -> Pass:
    """Lanes follow the gradient's layout, so that the stores of a wave are adjacent.

    ``in_step`` says that each row of the gradient is aligned like its row of scores.
    """
    limit = device.max_workgroups(tuning.waves)
    if classes_last and shape.classes <= MAX_TILE_CLASSES:
        return _tile(shape, device, device.max_workgroups(TILE_THREADS // device.wave_size))
    if not (classes_last and shape.classes_adjacent):
        return _columns(shape, device, tuning, limit)
    # Out of step each element has a store of its own, and their addresses fill the registers.
    return _wide(shape, device, tuning if in_step else replace(tuning, vectors_per_lane=1))


def _gather(shape: Shape, device: Device, tuning: LossGpuTuning) -> Pass:
    threads, lone = tuning.waves * device.wave_size, shape.rows <= tuning.single_workgroup_rows
    if lone and tuning.fixed_threads:
        threads = min(_power_of_two(tuning.fixed_threads), MAX_THREADS)
    elif lone and tuning.thread_rule:
        threads = nll_threads(shape.rows, device.wave_size)
    tile_rows = threads * _rows_per_lane(shape, tuning)
    waves, tiles = _ceil_div(threads, device.wave_size), _ceil_div(shape.rows, tile_rows)
    workgroups = 1 if lone else min(tiles, MAX_PARTIAL_SUMS)
    return Pass("gather", workgroups, waves, tile_rows, tiles, shape.classes, 1)


def _wide(shape: Shape, device: Device, tuning: LossGpuTuning) -> Pass:
    waves, vectors = tuning.waves, tuning.vectors_per_lane
    if shape.classes * shape.itemsize < LONG_ROW_BYTES:
        waves, vectors = 1, min(vectors, 2)
    tile_classes = waves * device.wave_size * vectors * VECTOR_BYTES // shape.itemsize
    wanted = _ceil_div(_workgroups_to_fill(device, tuning), shape.rows)
    span, splits = _split(shape.classes, wanted, tile_classes)
    workgroups = min(shape.rows * splits, device.max_workgroups(waves))
    return Pass("wide", workgroups, waves, 1, shape.rows, span, splits, tile_classes)


def _tile(shape: Shape, device: Device, limit: int) -> Pass:
    lanes = _power_of_two(_ceil_div(shape.classes, TILE_SCORES_PER_LANE))
    waves, tile_rows = TILE_THREADS // device.wave_size, TILE_THREADS // lanes
    tiles = _ceil_div(shape.rows, tile_rows)
    workgroups = min(tiles, limit)
    return Pass("tile", workgroups, waves, tile_rows, tiles, shape.classes, 1, lanes_per_row=lanes)


def _columns(shape: Shape, device: Device, tuning: LossGpuTuning, limit: int) -> Pass:
    waves, per_lane = tuning.waves, _rows_per_lane(shape, tuning)
    fill = _workgroups_to_fill(device, tuning)
    if 2 * shape.rows < waves * device.wave_size * per_lane * fill:
        waves = per_lane = 1  # Few rows are spread out a wave at a time.
    tile_rows = waves * device.wave_size * per_lane
    tiles = _ceil_div(shape.rows, tile_rows)
    wanted = max(fill // tiles, _ceil_div(shape.classes, MAX_COLUMN_SPAN))
    span, splits = _split(shape.classes, wanted, 8 * CLASS_GROUP)
    workgroups = min(tiles * splits, limit)
    return Pass("columns", workgroups, waves, tile_rows, tiles, span, splits, CLASS_GROUP, per_lane)


def _rows_per_lane(shape: Shape, tuning: LossGpuTuning) -> int:
    return min(tuning.rows_per_lane, VECTOR_BYTES // shape.itemsize)


def _split(classes: int, wanted: int, granule: int) -> tuple[int, int]:
    """The span, in whole granules, that cuts a row into about ``wanted`` pieces, and how many."""
    span = _ceil_div(classes, min(wanted, MAX_SPLITS) * granule) * granule
    span = min(span, 2**30)  # Positions within a span are 32-bit.
    return span, _ceil_div(classes, span)


def _workgroups_to_fill(device: Device, tuning: LossGpuTuning) -> int:
    return device.compute_units * tuning.workgroups_per_unit


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
