"""The kernels meet the targets that the benchmarks set for their counts."""

from benchmarks.families import simulated
from ci.simulator.costs import device
from ci.simulator.library import configured


def test_every_count_of_the_triton_kernels_meets_its_target():
    with configured(find_races=False):
        figures = device.measure()
    (group,) = (group for group in simulated.GROUPS if group.name == "simulated.kernels")
    rows = [row for row in group.workloads if not row.name.startswith("jax-")]
    assert {row.name for row in rows} == set(figures)
    missed = {
        row.name: figures[row.name]
        for row in rows
        if any(figures[row.name] > target.bound for target in row.targets)
    }
    assert missed == {}
