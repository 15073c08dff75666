"""How the simulator's output becomes rows. `nox -s simulate` holds the counts to their targets."""

import json
import subprocess

import pytest

from benchmarks.families import simulated
from benchmarks.harness import Run
from benchmarks.report.tables import Section
from benchmarks.results import GroupResult
from benchmarks.worker import measure_row

WORKLOADS = {workload.name: workload for group in simulated.GROUPS for workload in group.workloads}


def row(monkeypatch, name, status, stdout="", stderr=""):
    done = subprocess.CompletedProcess([], status, stdout, stderr)
    monkeypatch.setattr(simulated, "_simulate", lambda module: done)
    return measure_row(WORKLOADS[name], Run())


def test_host_times_are_paired_with_the_unit(monkeypatch):
    output = 'a warning\n{"host-nll": {"ours": [4, 9], "unit": [2, 3]}}\n'
    assert row(monkeypatch, "host-nll", 0, output).measurement.ratios("stock") == [2, 3]


def test_a_count_stands_beside_its_rivals_and_a_miss_is_shown(monkeypatch):
    counts = {"Lanewise": 99, "stock": 63, "Inductor": 40, "Liger": 50}
    found = row(monkeypatch, "launches-gcn", 0, json.dumps({"launches-gcn": counts}))
    section = Section(
        GroupResult("simulated.cuda", "Calls", "", version=1, targets=[], rows=[found]),
        "cpu",
        [found],
    )
    table = section.summary()
    assert section.title == "Calls (simulator)"
    assert dict(zip(table.columns, *table.rows, strict=True)) == {
        "Workload": "launches-gcn",
        "Count": "99 launches",
        "Stock": "63 launches",
        "Inductor": "40 launches",
        "Liger": "50 launches",
        "Target": "at most 1.2x stock: MISSED (1.57)",
    }


@pytest.mark.parametrize(
    ("status", "stderr", "outcome"),
    [
        (77, "The simulator cannot be built: g++ is not installed", "skipped"),
        (1, "AttributeError: module 'lanewise_kernels.torch' has no attribute 'fuse'", "absent"),
        (1, "AttributeError: module 'torch' has no attribute 'fuse'", "failed"),
        (
            1,
            "No cuda devices are simulated: this is torch 2.9.1. CPU tensors still run.",
            "skipped",
        ),
        (1, "AssertionError: a result is wrong by 1.0e+00", "wrong"),
        (-11, "", "failed"),
    ],
)
def test_a_run_without_figures_says_why(monkeypatch, status, stderr, outcome):
    result = row(monkeypatch, "launches-gcn", status, stderr=stderr)
    assert (result.status, bool(result.reason)) == (outcome, True)


def test_a_machine_without_a_compiler_skips(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    simulated._simulate_together.cache_clear()
    result = measure_row(WORKLOADS["lines-keys"], Run())
    simulated._simulate_together.cache_clear()
    assert (result.status, "g++ is not installed" in result.reason) == ("skipped", True)
