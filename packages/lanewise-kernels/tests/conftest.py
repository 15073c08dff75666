# ruff: noqa: E402
import functools
import importlib.util
import os
import re
from pathlib import Path

# Test workers share the cores, and OpenMP threads that spin would starve the other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

from lanewise_kernels.devices import INTERPRETER, gpu_for_cpu_tensors

SIMULATED = gpu_for_cpu_tensors() not in (None, INTERPRETER)  # Under `nox -s simulate`.
HAS_GPU = torch.cuda.is_available() and not SIMULATED
TRITON_RUNS_ON = "simulator" if SIMULATED else "gpu" if HAS_GPU else "interpreter"
if TRITON_RUNS_ON == "interpreter":
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so before any import.

from kernel_testing import BackendUnderTest

import lanewise_kernels.torch as lw
from lanewise_kernels.native import WHY_MISSING, core
from lanewise_kernels.profiles import forget_profiles

settings.register_profile(
    "kernels",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("kernels")


def pytest_collection_modifyitems(config, items):
    if SIMULATED:
        config.hook.pytest_deselected(items=list(filter(_has_no_use_for_a_simulator, items)))
        items[:] = [item for item in items if not _has_no_use_for_a_simulator(item)]


def _has_no_use_for_a_simulator(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    tests = Path(__file__).parent
    if item.path.parent == tests / "jax":
        return params.get("path") != "gpu" and "gpu" not in item.path.name
    if params.get("backend") == "cpu" or "isa" in params or item.get_closest_marker("compile_only"):
        return True
    if "backend" in params or not item.path.is_relative_to(tests):
        return False
    if item.path.parent.name in ("capture", "commands"):
        return True
    return not _is_about_routing_or_triton(item.path)


@functools.cache
def _is_about_routing_or_triton(module):
    named = re.search("enable|rout|triton", module.name)
    return bool(
        named or re.search(r'"triton"|import .*gpu|\.gpu import|\.gpu\.', module.read_text())
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    multiplies_matrices = item.path == Path(__file__).with_name("jax") / "test_head.py"
    if SIMULATED and multiplies_matrices and gpu_for_cpu_tensors().target != "gfx942":
        pytest.skip("XLA's matrix products for this target use instructions the simulator lacks")
    sorts_much = item.name.startswith("test_sorted_float16_segments")
    if SIMULATED and sorts_much and gpu_for_cpu_tensors().target == "gfx90a":
        pytest.skip("this test does not finish on the simulator as gfx90a code")


@pytest.fixture(autouse=True, scope="session")
def _no_saved_profile(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LANEWISE_PROFILE_DIR", str(tmp_path_factory.mktemp("profiles")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _quick_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if TRITON_RUNS_ON == "interpreter" and importlib.util.find_spec("triton"):
            from quick_interpreter import skip_idle_work

            skip_idle_work(patch)
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("triton", id=TRITON_RUNS_ON)])
def backend(request):
    """Forces each backend in turn. Triton runs on the simulator, the GPU or its interpreter."""
    on_gpu = request.param == "triton" and HAS_GPU
    with lw.use_backend(request.param):
        yield BackendUnderTest(request.param, torch.device("cuda" if on_gpu else "cpu"))


@pytest.fixture(params=[] if WHY_MISSING else core.supported_isas())
def isa(request):
    """Forces the CPU core, with each instruction set that this CPU has."""
    widest = core.active_isa()
    core.set_isa(request.param)
    with lw.use_backend("cpu"):
        yield request.param
    core.set_isa(widest)


@pytest.fixture
def profile_folder(tmp_path, monkeypatch):
    """An empty folder of profiles, for a test that saves one."""
    monkeypatch.setenv("LANEWISE_PROFILE_DIR", str(tmp_path))
    forget_profiles()
    yield tmp_path
    forget_profiles()
