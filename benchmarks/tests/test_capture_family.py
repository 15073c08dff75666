"""The capture family's code runs. Times taken over the stand-in mean nothing and are discarded."""

import pytest
from capture_rig import HostArithmeticStandIn, over_stand_in

from benchmarks.families import capture
from benchmarks.harness import Run, Skip, WrongResult


def test_capture_family_is_not_measured_without_a_gpu():
    for workload in capture.GROUPS[0].workloads:
        with pytest.raises(Skip, match="not measured"):
            workload.measure(Run("cpu"))


@over_stand_in(OPENBLAS_NUM_THREADS="1")
def test_capture_family_races_checked_results_over_the_stand_in(rig):
    from benchmarks.families.capture import race

    race.CALLS, run = 2, Run("gpu", smoke=True)
    race.open_session = lambda: HostArithmeticStandIn(rig.runtime)
    for workload in capture.GROUPS[0].workloads:
        replays = rig.count("replay")
        series = workload.measure(run).series
        assert [(s.name, s.role) for s in series[:2]] == [
            ("replayed", "lanewise"),
            ("eager", "stock"),
        ]
        assert all(s.error < 1e-5 for s in series)
        assert rig.count("replay") > replays
    assert rig.faults() == {}

    with pytest.raises(WrongResult):  # Here no kernel runs.
        race.measure(rig, "dots", "reserve", run)
