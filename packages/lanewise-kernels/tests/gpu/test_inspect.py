"""Every kernel that the workloads launch compiles for each target, and meets the targets."""

import contextlib
import io
import json
from pathlib import Path

import pytest
from kernel_testing import compiled_by, expect_older_tritons_to_miss

from lanewise_kernels.cli import main
from lanewise_kernels.commands import inspect
from lanewise_kernels.devices import TARGETS
from lanewise_kernels.operations import FAMILIES
from lanewise_kernels.trials.trial import trials_of

RADEONS = ("gfx1100", "gfx1151", "gfx1201")
DATA_CENTRE = [target for target in TARGETS if target not in RADEONS]


@pytest.fixture(scope="module")
def reports():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["inspect", "--json", "--target", *DATA_CENTRE]) in (0, 1)
    return json.loads(output.getvalue())


@pytest.fixture(scope="module")
def probed():
    return compiled_by(Path(__file__).with_name("compile_probe.py"))


@pytest.mark.parametrize("operation", FAMILIES)
@pytest.mark.parametrize("target", DATA_CENTRE)
def test_every_launch_meets_every_target(reports, target, operation):
    rows = [row for row in reports if (row["target"], row["operation"]) == (target, operation)]
    for case in trials_of(operation).benchmark_cases():
        launches = [row for row in rows if row["workload"] == case.workload]
        assert launches
        assert any(row["main_pass"] for row in launches) == bool(case.main_kernels)
    expect_older_tritons_to_miss(rows)
    assert [row for row in rows if row["missed"]] == []
    assert all(row["spills"] == row["float_atomics"] == 0 and row["occupancy"] >= 4 for row in rows)


def test_wide_rows_meet_every_target_on_a_radeon(capsys):
    assert main(["inspect", "--json", "--workload=gpt2", "--target", *RADEONS]) == 0
    main_passes = [row for row in json.loads(capsys.readouterr().out) if row["main_pass"]]
    assert {(row["target"], row["widest_load_bits"]) for row in main_passes} == {
        (target, 128) for target in RADEONS
    }


def test_every_pass_over_wide_scatter_rows_fetches_128_bits(reports):
    wide = {case.workload for case in trials_of("scatter").benchmark_cases() if case.wide_rows}
    sums = [row for row in reports if row["kernel"].startswith("sum_") and row["workload"] in wide]
    assert {row["widest_load_bits"] for row in sums} == {128}


def test_a_hot_row_is_shared_out_like_any_other(reports):
    sums = [
        row for row in reports if row["kernel"].startswith("sum_") and row["target"] == "gfx942"
    ]
    assert max(row["rows_summed"] for row in sums) <= 8192
    hot = [row for row in sums if row["main_pass"] and row["workload"].startswith("one-hot")]
    assert len(hot) == 2
    assert all(row["workgroups"] >= 1024 for row in hot)


def test_the_table_shows_the_figures_and_a_miss_fails(reports, monkeypatch, capsys):
    rows = [row for row in reports if (row["target"], row["workload"]) == ("gfx942", "splat")]
    rows[1] = rows[1] | {"missed": ["no spills or scratch"]}
    monkeypatch.setattr(inspect, "_compile", lambda args: rows)
    assert main(["inspect", "--target", "gfx942"]) == 1
    output = capsys.readouterr().out
    (line,) = (line for line in output.splitlines() if "sum_runs*" in line)
    assert {f"{rows[1]['workgroups']:,}", str(rows[1]["vgprs"])} <= set(line.split())
    assert "splat: sum_runs misses: no spills or scratch" in output


def test_an_unknown_workload_is_named(capsys):
    assert main(["inspect", "--only", "scatter", "--workload", "nonesuch"]) == 2
    assert "no workload has 'nonesuch' in its name: choose from hist" in capsys.readouterr().err


@pytest.mark.parametrize(("vendor", "workgroups"), [("AMD", 350), ("NVIDIA", 444)])
def test_a_bad_kernel_is_found_out(probed, vendor, workgroups):
    expected = {"no spills or scratch", "no float atomics", "128-bit loads"}
    assert set(probed[f"bad on {vendor}"]) >= {*expected, f"{workgroups} workgroups"}


def test_the_optimisations_show_in_the_machine_code(probed):
    # Four source rows and their four destinations; before them, five keys and four positions.
    assert probed["default"]["wide"] >= 6
    assert probed["default"]["narrow"] >= 8
    assert probed["no unroll"]["wide"] <= 2
    assert probed["all off"]["wide"] == 0


def test_plans_that_no_workload_makes_compile_without_spills(probed):
    assert [probed[name]["spills"] for name in ("all off", "huge", "few")] == [0, 0, 0]
    assert probed["huge"]["wide"] >= 4
