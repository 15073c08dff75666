"""How the simulator's output becomes rows. `nox -s simulate` holds the counts to their targets."""

import subprocess

import pytest

from benchmarks.families import simulated
from benchmarks.harness import Run
from benchmarks.worker import measure_row

WORKLOADS = {workload.name: workload for group in simulated.GROUPS for workload in group.workloads}


def row(monkeypatch, name, status, stdout="", stderr=""):
    done = subprocess.CompletedProcess([], status, stdout, stderr)
    monkeypatch.setattr(simulated, "_simulate", lambda module: done)
    return measure_row(WORKLOADS[name], Run())


def test_host_times_are_paired_with_the_unit(monkeypatch):
    output = 'a warning\n{"host-nll": {"ours": [4, 9], "unit": [2, 3]}}\n'
    assert row(monkeypatch, "host-nll", 0, output).measurement.ratios("stock") == [2, 3]


@pytest.mark.parametrize(
    ("status", "stderr", "outcome"),
    [
        (77, "The simulator cannot be built: g++ is not installed", "skipped"),
        (1, "AttributeError: module 'x' has no attribute 'attach_simulator'", "absent"),
        (1, "AssertionError: a result is wrong by 1.0e+00", "wrong"),
        (-11, "", "failed"),
    ],
)
def test_a_run_without_figures_says_why(monkeypatch, status, stderr, outcome):
    result = row(monkeypatch, "lines-keys", status, stderr=stderr)
    assert (result.status, bool(result.reason)) == (outcome, True)


def test_a_machine_without_a_compiler_skips(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    simulated._simulate.cache_clear()
    result = measure_row(WORKLOADS["lines-keys"], Run())
    simulated._simulate.cache_clear()
    assert (result.status, "g++ is not installed" in result.reason) == ("skipped", True)
