"""Timing sessions, and telling a gain from noise."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lanewise_migraphx.records import Latency

ROUNDS = 20
# Of 20 paired ratios, the fifth lowest is below their true median 99.4% of the time (sign test).
_LOWER_BOUND = 4
LEAST_GAIN = 0.02
_NAP, _LONGEST_REST = 0.01, 0.3
Rounds = list[list[float]]


def sample(run: Callable[[], object], seconds: float, least: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


@dataclass(frozen=True)
class Race:
    rounds: list[Rounds]
    other_load: float
    """The share of this process's cores that other processes took meanwhile."""


def _others_cpu_seconds() -> float:
    cores = {f"cpu{index}" for index in os.sched_getaffinity(0)}
    rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    ticks = sum(int(field) for row in rows if row and row[0] in cores for field in row[1:4])
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def _let_threads_rest(seconds: float) -> None:
    """A session's threads spin on after its run, which would hurt rivals that need every core."""
    for _ in range(int(seconds / _NAP)):
        before = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - before < _NAP / 4:
            return


def interleave(runs: Sequence[Callable[[], object]], seconds: float) -> Race:
    """Time each in turn, in a new order every round, so that drift favours none."""
    timed: list[Rounds] = [[] for _ in runs]
    random = np.random.default_rng(0)
    start, others = time.perf_counter(), _others_cpu_seconds()
    for _ in range(ROUNDS):
        for index in random.permutation(len(runs)):
            _let_threads_rest(min(seconds, _LONGEST_REST))
            sample(runs[index], seconds / ROUNDS / 4, 1)  # discarded: caches and clocks are cold
            timed[index].append(sample(runs[index], seconds / ROUNDS, 1))
    available = (time.perf_counter() - start) * len(os.sched_getaffinity(0))
    return Race(timed, max(0.0, _others_cpu_seconds() - others) / available)


def latency(rounds: Rounds) -> Latency:
    times = np.concatenate(rounds) * 1e3
    p50, p90, p99 = map(float, np.percentile(times, [50, 90, 99]))
    return Latency(p50, p90, p99, len(times))


@dataclass(frozen=True)
class Gain:
    speedup: float
    at_least: float


def gain(baseline: Rounds, other: Rounds) -> Gain:
    pairs = zip(baseline, other, strict=True)
    ratios = sorted(statistics.median(a) / statistics.median(b) for a, b in pairs)
    return Gain(statistics.median(ratios), ratios[_LOWER_BOUND])


def noise(baseline: Rounds, twin: Rounds) -> float:
    """Two sessions of one program can differ steadily, by where their memory happens to lie."""
    speedup = gain(baseline, twin).speedup
    return max(LEAST_GAIN, speedup - 1, 1 / speedup - 1)
