"""The pytest plugin, under real xdist workers."""

import importlib.metadata
import sys

import miopen_kit as kit
import pytest
from miopen_kit import learned, run_pytest

from lanewise_miopen.pytest_plugin import gpus

ROCR, HIP, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))

CONFTEST = """
import os
if "PYTEST_XDIST_WORKER" in os.environ:
    import miopen_kit as kit, lanewise_miopen
    folder = os.environ[kit.DB]
    lanewise_miopen.isolate()
    assert os.environ[kit.DB] == folder and "old" in kit.times(folder)
    kit.learn(os.environ["PYTEST_XDIST_WORKER"])
    with open("gpus", "a") as file:
        print(os.environ["PYTEST_XDIST_WORKER"], os.environ["ROCR_VISIBLE_DEVICES"], file=file)
"""
CRASH = """
import os, miopen_kit as kit
def test_crash():
    os.kill(os.getpid(), 9)
def test_other():
    pass
"""
UNTOUCHED = "import os\ndef test_it():\n    assert 'MIOPEN_USER_DB_PATH' not in os.environ"


def test_every_worker_is_isolated_before_conftest_replaced_ones_too(tmp_path, store, monkeypatch):
    monkeypatch.setenv(ROCR, "5,7")
    kit.learn("old", store)
    options = ["-n2", f"--miopen-store={store}", "--miopen-pin-gpus"]
    done = run_pytest(tmp_path / "suite", *options, conftest=CONFTEST, test_crash=CRASH)
    assert "1 failed, 1 passed" in done.stdout
    assert f"miopen: a private cache per worker, store {store}" in done.stdout
    assert "miopen: workers pinned over 2 GPUs" in done.stdout
    assert "miopen: 3 workers: 9 records added, 0 updated, 0 removed; 3 kernels" in done.stdout
    assert learned(store) == {"old", "gw0", "gw1", "gw2"}
    assert not kit.worker_folders()
    pinned = dict(map(str.split, (tmp_path / "suite/gpus").read_text().splitlines()))
    crashed = "gw0" if "[gw0] node down" in done.stdout else "gw1"
    assert pinned == {"gw0": "5", "gw1": "7", "gw2": pinned[crashed]}


@pytest.mark.parametrize("options", [[], ["-n1", "--no-miopen-isolation"]])
def test_it_does_nothing_otherwise(tmp_path, home, options):
    done = run_pytest(tmp_path / "suite", *options, test_it=UNTOUCHED)
    assert "1 passed" in done.stdout
    assert "miopen:" not in done.stdout
    assert not list(home.iterdir())


def test_what_is_not_kept_is_said_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/dev/null")
    test = "import os\ndef test_it():\n    os.environ['MIOPEN_USER_DB_PATH'] = 'mine'"
    done = run_pytest(tmp_path / "suite", "-n2", "-q", test_it=test)
    assert done.returncode == 0
    assert done.stdout.count("are not being kept") == 1
    assert done.stdout.count("the suite changed MIOPEN_USER_DB_PATH") == 1


def test_a_store_that_pytest_takes_for_a_test_path_is_pointed_out(tmp_path, home):
    done = run_pytest(tmp_path / "suite", "-n1", "--miopen-store", home)
    assert "with the equals sign" in done.stdout


def test_a_bad_store_is_a_usage_error(tmp_path):
    done = run_pytest(tmp_path / "suite", "-n1", "--miopen-store=", test_it=UNTOUCHED)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "name is empty" in done.stderr


def test_installing_is_enough_with_or_without_xdist(tmp_path):
    if not importlib.metadata.entry_points(group="pytest11", name="lanewise_miopen"):
        pytest.skip("lanewise-miopen is importable here, but not installed")
    suite = kit.put(tmp_path / "suite", UNTOUCHED, "test_it.py")
    command = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"]
    assert "1 passed" in kit.run(*command, "-p", "no:xdist", cwd=suite).stdout
    assert "miopen: 1 worker: " in kit.run(*command, "-n1", cwd=suite).stdout


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ({ROCR: "4, GPU-ab"}, [{ROCR: "4", HIP: "0"}, {ROCR: "GPU-ab", HIP: "0"}]),
        ({ROCR: "4,5,6", HIP: "2,0"}, [{ROCR: "6", HIP: "0"}, {ROCR: "4", HIP: "0"}]),
        ({ROCR: "4,5", CUDA: "1,2,0"}, [{ROCR: "5", HIP: "0", CUDA: "0"}]),
        ({HIP: "2,3"}, [{HIP: "2"}, {HIP: "3"}]),
        ({CUDA: "3,-1,1"}, [{HIP: "3", CUDA: "3"}]),
        ({ROCR: ""}, []),
        ({ROCR: "1", HIP: ""}, []),
    ],
)
def test_pinning_stays_within_the_inherited_gpus(inherited, expected):
    assert gpus.pinnings(inherited) == expected


def test_with_no_list_the_gpus_that_can_be_opened_count(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "TOPOLOGY", tmp_path / "nodes")
    monkeypatch.setattr(gpus, "RENDER_NODES", kit.put(tmp_path / "dri", "", "renderD129"))
    for node, (simds, minor) in enumerate([(0, 0), (1216, 128), (1216, 129)]):
        properties = f"simd_count {simds}\ndrm_render_minor {minor}\n"
        kit.put(tmp_path / f"nodes/{node}", properties, "properties")
    assert gpus.pinnings({}) == [{ROCR: "0", HIP: "0"}]
