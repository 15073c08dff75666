"""``merge``, ``show``, ``prune`` and ``doctor``."""

import json
import os

import miopen_kit as kit
import pytest
from miopen_kit import FIND, KERNELS, put, put_times

from lanewise_miopen.cli import main
from lanewise_miopen.workers.session import Session


@pytest.fixture
def report(capsys):
    def report(*words):
        status = main([*map(str, words), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return report


@pytest.fixture
def damaged(store):
    kit.learn("a", store)
    kit.learn("b", store)
    put(store, kit.record("a") + "b=Gemm:soon\n")
    put(store, "a=Asm:1,2\n\0\0\n", kit.PERF)
    kit.sql(store / KERNELS, "UPDATE kern_db SET kernel_hash = '' WHERE kernel_args = 'b'")
    kit.sql(store / kit.PERF_SQLITE, "UPDATE perf_db SET config = 9 WHERE solver = 'b'")
    return put(store, "junk" * 500, "gfx90a6e.ukdb")


def test_merge(tmp_path, store, report):
    kit.learn("a", tmp_path / "w")
    status, merged = report("merge", tmp_path / "w", tmp_path / "home", "--into", store)
    assert (status, merged["added"], merged["kernels"]) == (0, 3, 1)
    assert merged["skipped"] == [f"{tmp_path}/home holds none of MIOpen's user databases"]
    assert main(["merge", str(put_times(tmp_path / "x", b=1) / FIND), "--into", str(store)]) == 0
    assert kit.times(store) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["merge", "w", "missing", "--into", "store"], "missing: No such file"),
        (["merge", "w", "--into", "store", "--base", "missing"], "missing: No such file"),
        (["merge", "w", "--into", "store", "--base", "notes"], "Not a directory"),
        (["merge", "w", "notes", "--into", "store"], "neither a folder nor"),
        (["merge", "w", "--into", "notes"], "Not a directory"),
        (["merge", "w", "--into", "w"], "into itself"),
        (["merge", "w", "--into", ""], "name is empty"),
        (["run", "--store", "", "--", "true"], "name is empty"),
        (["run", "--"], "name a command"),
        (["show", "--store", "notes"], "Not a directory"),
    ],
)
def test_bad_input_is_refused_before_any_write(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(put(tmp_path, "", "notes"))
    put_times(tmp_path / "w", a=1)
    assert main(words) == 2
    error = capsys.readouterr().err
    assert error.startswith("lanewise-miopen: error: ")
    assert message in error
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(("name", "value"), [("TIMEOUT", "nan"), ("VERSION", "../x")])
def test_a_bad_variable_is_named(monkeypatch, capsys, name, value):
    monkeypatch.setenv(f"LANEWISE_MIOPEN_{name}", value)
    assert main(["show"]) == 2
    assert f"LANEWISE_MIOPEN_{name} must" in capsys.readouterr().err


def test_show(store, report, capsys):
    kit.learn("a", store)
    put(store, "a=A:1;B:2\n", kit.PERF)
    put(store, "junk" * 500, "[red]\x1b.ukdb")
    running = Session(store).add_worker()
    _, shown = report("show", "--store", store)
    entries = {database["name"]: database["entries"] for database in shown["databases"]}
    assert entries == {FIND: 1, kit.PERF: 2, kit.PERF_SQLITE: 1, KERNELS: 1, "[red]\x1b.ukdb": None}
    assert shown["workers"] == [{"folder": running.path, "state": "running", "store": str(store)}]
    assert main(["show", "--store", str(store)]) == 0
    assert "[red]\\x1b.ukdb" in capsys.readouterr().out


def test_doctor_finds_the_damage_that_prune_takes_out(damaged, report):
    status, diagnosis = report("doctor", "--store", damaged)
    assert (status, [finding["check"] for finding in diagnosis["findings"]]) == (1, ["damage"] * 5)
    assert len(report("prune", "--store", damaged, "--dry-run")[1]["actions"]) == 5
    assert report("doctor", "--store", damaged) == (1, diagnosis)
    assert report("prune", "--store", damaged)[0] == 0
    assert report("doctor", "--store", damaged) == (0, {"ok": True, "findings": []})
    assert kit.learned(damaged) == {"a"}


def test_prune_merges_dead_workers_and_deletes_only_what_is_old(store, report):
    running, dead = Session(store).add_worker(), Session(store).add_worker()
    put_times(dead.own.db.path, a=1)
    dead.release()
    old = [kit.put_kernels(store / "3.0.0.x") / KERNELS, store / f"{FIND}.node.7.temp"]
    for path in (*old, store / "notes.txt"):
        path.touch()
        os.utime(path, (0, 0))
    report("prune", "--store", store)
    assert [path.exists() for path in old] == [True, False]
    assert kit.times(store) == {"a": 1}
    assert list(map(str, kit.worker_folders())) == [running.path]
    _, pruned = report("prune", "--store", store, "--older-than", 30)
    assert pruned["actions"] == [{"action": "delete", "detail": str(old[0])}]
    assert (store / "notes.txt").exists()
    assert not old[0].parent.exists()


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("MIOPEN_USER_DB", "/x", "Set MIOPEN_USER_DB_PATH"),
        ("MIOPEN_CACHE_DIR", "/x", "Set MIOPEN_CUSTOM_CACHE_DIR"),
        ("MIOPEN_CUSTOM_CAHCE_DIR", "/x", "Set MIOPEN_CUSTOM_CACHE_DIR"),
        ("miopen_find_mode", "2", "Set MIOPEN_FIND_MODE"),
        ("MIOPEN_FIND_MODE", "normal", "re-benchmarks"),
        ("MIOPEN_FIND_MODE", "1", "re-benchmarks"),
        ("MIOPEN_FIND_ENFORCE", "4", "re-benchmarks"),
        ("MIOPEN_DISABLE_CACHE", "1", "compiles every kernel"),
        ("HOME", "/dev/null", "cannot be written"),
        ("TMPDIR", "/dev/null", "does not exist"),
    ],
)
def test_doctor_names_a_bad_variable(monkeypatch, capsys, name, value, text):
    monkeypatch.setenv(name, value)
    assert main(["doctor"]) == 1
    assert text in capsys.readouterr().out


def test_doctor_passes_real_variables_and_makes_no_store(home, monkeypatch, report):
    for name in ("LOG_LEVEL", "ENABLE_LOGGING", "DEVICE_ARCH", "DEBUG_DISABLE_SQL_WAL"):
        monkeypatch.setenv(f"MIOPEN_{name}", "1")
    monkeypatch.setenv("MIOPEN_FIND_MODE", "5")
    assert report("doctor") == (0, {"ok": True, "findings": []})
    assert not list(home.iterdir())


def test_doctor_names_a_network_home_and_another_users_files(
    tmp_path, home, mount, monkeypatch, report
):
    mount(home)
    kit.put_kernels(tmp_path / "tmp")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    causes = {finding["check"]: finding["cause"] for finding in report("doctor")[1]["findings"]}
    assert "network home" in causes["network"]
    assert f"another user (uid {os.getuid()}) owns 1 database" in causes["ownership"]


def test_doctor_names_a_stamp_from_another_node(store, report):
    put(put_times(store, a=1), "9" * 18, f"{FIND}.time")
    (finding,) = report("doctor", "--store", store)[1]["findings"]
    assert finding["check"] == "stamps"
