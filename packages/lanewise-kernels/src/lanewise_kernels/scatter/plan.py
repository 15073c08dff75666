"""Every decision of the GPU scatter, as a pure function of sizes and a device description."""

import functools
from dataclasses import dataclass, fields
from typing import NamedTuple

from lanewise_kernels import costs
from lanewise_kernels.devices import Device
from lanewise_kernels.profiles import Tunables, choice

DROPPED = -1
"""The row of an entry that adds to nothing: padding, or a skipped index."""
INVALID = -2
"""The row of an index that is out of range. It sorts first, so one look finds it."""

_FETCH_BYTES = 16
_CACHE_LINE_BYTES = 128
# Leaves room for the masked lanes past the end of a tile.
_MAX_32_BIT_SPAN = 2**30
# AMD's MI300X tuning guide asks for 1,024 workgroups; four to a compute unit gives it 1,216.
_WORKGROUPS_PER_UNIT = 4
# A walk of this length takes about as long as one more launch would.
_LONG_CHUNK = 32
# With fewer lanes than this along a row, neighbouring lanes fetch keys that lie a chunk apart,
# and only a short chunk keeps those within a few cache lines.
_NARROW_LANES = 4
_SHORT_CHUNK = 8
# Partial sums are few, so their passes take narrow strips to fit more of them in one tile.
_COMBINE_LANES = 4
_SHARED_SLICES = 8


@dataclass(frozen=True)
class LaunchChoices:
    """What a profile or a benchmark may change. The order of the additions depends on it."""

    threads: int = choice(256, 128, 512)
    strip: int = choice(256, 128, 512, 1024)
    """Wider rows are cut into strips. A workgroup needs 36 bytes of shared memory per column."""
    chunk: int = choice(32, 8, 16, 64)
    """The most entries that a group of lanes walks through: a tile is a chunk for each group."""
    unroll: int = choice(4, 1, 2, 8)
    """Entries in flight per loop trip."""
    wide_fetch: bool = choice(True, False)
    """A lane fetches up to 128 bits of a row. Off, it fetches one element."""
    index_reuse: bool = choice(True, False)
    """One load of an index serves a whole strip, or several slices. Off, it serves a cache line."""
    one_duplicate: bool = choice(True, False)
    """A tile whose runs all have length one skips the reduction."""


@dataclass(frozen=True)
class ScatterGpuTuning(LaunchChoices, Tunables):
    section = "scatter.gpu"

    stock_below: int = costs.break_even(costs.index_put)
    """Source elements under which stock's float32 sorting path is faster."""
    embedding_stock_below: int = costs.break_even(costs.embedding)
    """Indices under which stock's embedding gradient is faster."""
    beats_atomics_from: int = costs.break_even(costs.index_add)
    """Source elements from which this kernel beats stock's float32 atomics."""


SWITCHED_OFF = {"unroll": 1, "wide_fetch": False, "index_reuse": False, "one_duplicate": False}


class Problem(NamedTuple):
    """``count`` entries are added to ``(outer, rows, width)``."""

    outer: int
    rows: int
    width: int
    count: int  # type: ignore[assignment]  # Hides tuple.count.
    itemsize: int
    alignment: int
    """The width, and the address of every row of both tensors, is a multiple of this many items."""
    span: int
    """The most elements from the first of a tensor to its last."""


class KeyFormat(NamedTuple):
    """A key is ``row + bias``. A radix sort makes a pass per byte, so narrow keys sort sooner."""

    dtype: str
    bias: int


@dataclass(frozen=True)
class Pass:
    """One launch of ``sum_runs``. A workgroup sums a tile of entries over a block of columns."""

    count: int
    groups: int
    chunk: int
    max_chunk: int
    slices: int
    columns: int
    vector: int
    """Elements that a lane fetches at once."""
    strips: int
    slice_blocks: int
    one_duplicate: bool

    @property
    def tile(self) -> int:
        return self.groups * self.chunk

    @property
    def tiles(self) -> int:
        return _ceil_div(self.count, self.tile)

    @property
    def workgroups(self) -> int:
        return self.strips * self.tiles * self.slice_blocks


@dataclass(frozen=True, kw_only=True)
class ScatterPlan(LaunchChoices):
    """The launches for one call. All else follows from the fields, so ``replace`` is safe."""

    problem: Problem
    device: Device

    @functools.cached_property
    def keys(self) -> KeyFormat:
        """The narrowest type that torch sorts and that holds the rows, DROPPED and INVALID."""
        rows = self.problem.rows
        if rows - INVALID <= 2**8:
            return KeyFormat("uint8", -INVALID)
        if rows - INVALID <= 2**16:
            return KeyFormat("int16", -INVALID - 2**15)
        return KeyFormat("int32" if rows <= 2**31 else "int64", 0)

    @functools.cached_property
    def offset_dtype(self) -> str:
        """A 64-bit product costs AMD's vector unit three multiplications, so avoid it if we can."""
        outer, rows, width, count, _, _, span = self.problem
        partial_sums = outer * 2 * self.passes[0].tiles * width
        return "int32" if max(span, count, rows, partial_sums) <= _MAX_32_BIT_SPAN else "int64"

    @functools.cached_property
    def waves(self) -> int:
        return max(1, self.threads // self.device.wave_size)

    @functools.cached_property
    def passes(self) -> tuple[Pass, ...]:
        """The first reads the source, and each later one two partial sums per earlier tile."""
        passes = [self._plan_pass(self.problem.count, main=True)]
        while passes[-1].tiles > 1:
            passes.append(self._plan_pass(2 * passes[-1].tiles, main=False))
        return tuple(passes)

    def _plan_pass(self, count: int, main: bool) -> Pass:
        # Later passes fetch partial sums, which are float32 or wider.
        itemsize = self.problem.itemsize if main else max(self.problem.itemsize, 4)
        vector = min(_FETCH_BYTES // itemsize, self.problem.alignment) if self.wide_fetch else 1
        vectors = self.problem.width // vector
        most_lanes, most_slices = self._room_for_columns(count, vector, main)
        lanes = _lanes_along_row(vectors, most_lanes)
        slices = min(_next_power_of_2(self.problem.outer), max(1, most_slices // lanes))
        strips, slice_blocks = _ceil_div(vectors, lanes), _ceil_div(self.problem.outer, slices)

        if self.device.is_interpreter:  # It pays by the operation, whatever the size of a block.
            chunk = max_chunk = self.unroll
            groups = min(128, _next_power_of_2(_ceil_div(count, chunk)))
        else:
            groups = self.threads // (lanes * slices)
            max_chunk = self.chunk if main else _LONG_CHUNK
            if main and lanes * slices < _NARROW_LANES:
                max_chunk = min(max_chunk, _SHORT_CHUNK)
            max_chunk = max(max_chunk, self.unroll)
            if count <= groups * max_chunk:  # One tile saves a launch.
                chunk = _ceil_div(count, groups * self.unroll) * self.unroll
            else:
                wanted = _WORKGROUPS_PER_UNIT * self.device.compute_units
                chunk = count * strips * slice_blocks // (groups * wanted)
                chunk = min(max(chunk, _SHORT_CHUNK, self.unroll), max_chunk)
                chunk -= chunk % self.unroll
        # With more entries than rows, a tile without a repeat is too rare to look for.
        shortcut = main and self.one_duplicate and count <= self.problem.rows
        columns = lanes * vector
        return Pass(
            count, groups, chunk, max_chunk, slices, columns, vector, strips, slice_blocks, shortcut
        )

    def _room_for_columns(self, count: int, vector: int, main: bool) -> tuple[int, int]:
        """The most lanes of a group that lie along a row, and that span several slices."""
        if main and not self.index_reuse:
            lanes, across = _CACHE_LINE_BYTES // (vector * self.problem.itemsize), 1
        elif self.device.is_interpreter:
            return 512 // vector, 512 // vector
        elif not main:
            lanes, across = _COMBINE_LANES, _SHARED_SLICES
        elif count <= _LONG_CHUNK:  # One group can walk them all.
            lanes, across = self.threads, self.threads
        else:
            lanes, across = self.strip // max(vector, 4), _SHARED_SLICES
        return min(lanes, self.threads), min(across, self.threads)


@functools.lru_cache(maxsize=1024)
def plan_scatter(problem: Problem, device: Device, choices: LaunchChoices) -> ScatterPlan:
    """The plan for these sizes on this device."""
    chosen = {field.name: getattr(choices, field.name) for field in fields(LaunchChoices)}
    return ScatterPlan(problem=problem, device=device, **chosen)


def _lanes_along_row(vectors: int, most: int) -> int:
    """A power of two: the whole row if it fits, or else strips that leave few lanes idle."""
    if vectors <= most:
        return _next_power_of_2(vectors)
    half = most // 2
    return half if half >= 16 and -vectors % half < -vectors % most - vectors // 8 else most


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def _next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
