"""The CPU scatter on random shapes, so that no choice of strategy is fitted to the named ones."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from benchmarks.harness import Group, Measurement, Run, Workload, at_most, quantity
from lanewise_kernels.scatter.workloads import Distribution, ScatterWorkload

SHAPES, BEHIND, SHORTEST_SECONDS = 200, 0.95, 1e-3
_WIDTHS = (1, 1, 1, 2, 3, 4, 8, 12, 16, 32, 50, 64, 100, 128, 256, 768, 2048)
_SKEWS: tuple[Distribution, ...] = ("uniform", "uniform", "zipf", "zipf", "zipf", "equal")
_DTYPES = ("float32", "float32", "bfloat16")


def random_shapes(seed: int = 0) -> Iterator[ScatterWorkload]:
    """Up to 2^25 values on either side, and 2^22 indices or rows."""
    draw = random.Random(seed)

    def between(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    for _ in count():
        width, skew, dtype = draw.choice(_WIDTHS), draw.choice(_SKEWS), draw.choice(_DTYPES)
        most = min(2**22, 2**25 // width)
        rows, entries = between(16, most), between(most // 16, most)
        name = f"{entries:,} x {width} into {rows:,}, {skew}, {dtype}"
        yield ScatterWorkload(name, (rows,), width, entries, skew, dtype)


def measure(run: Run) -> Measurement:
    from benchmarks.families.scatter.race import measure_against_peers

    gains: list[tuple[float, str]] = []
    for workload in random_shapes():
        series = measure_against_peers(workload, replace(run, full=False)).series
        fastest = min(each.value for each in series if each.is_peer)
        if fastest >= SHORTEST_SECONDS:
            gains.append((fastest / series[0].value, workload.name))
        if len(gains) == (2 if run.smoke else SHAPES):
            break
    behind = sum(gain < BEHIND for gain, _ in gains)
    mean = math.exp(sum(math.log(gain) for gain, _ in gains) / len(gains))
    worst = "; ".join(f"{gain:.2f}x at {name}" for gain, name in sorted(gains)[: max(behind, 1)])
    return quantity(
        "shapes", behind, note=f"The geometric mean is {mean:.2f}x. The worst: {worst}."
    )


GROUPS = [
    Group(
        "scatter.sweep",
        "Scatter on random shapes",
        [Workload("behind", measure, f"of {SHAPES} shapes, those under {BEHIND}x", [at_most(4)])],
        description="Seeded random rows, widths, counts, skews and dtypes, each of which takes the "
        "fastest peer a millisecond or more. The peers are `index_add_`, `scatter_add_` and JAX.",
        full_only=True,
    )
]
