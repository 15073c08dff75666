# ruff: noqa: E402
import importlib.util
import os
import sys

# Test workers share the cores, and OpenMP threads that spin would starve the other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

from lanewise_kernels.devices import INTERPRETER, gpu_for_cpu_tensors

SIMULATED = gpu_for_cpu_tensors() not in (None, INTERPRETER)  # Under `nox -s simulate`.
HAS_GPU = torch.cuda.is_available()  # Real or simulated.
TRITON_RUNS_ON = "simulator" if SIMULATED else "gpu" if HAS_GPU else "interpreter"
if TRITON_RUNS_ON == "interpreter":
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so before any import.

from kernel_testing import BackendUnderTest

import lanewise_kernels.torch as lw
from lanewise_kernels import prepared
from lanewise_kernels.native import WHY_MISSING, core
from lanewise_kernels.profiles import forget_profiles
from lanewise_kernels.torch import _report
from lanewise_kernels.torch.fusing.messages import sorts

settings.register_profile(
    "kernels",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("kernels")


def pytest_itemcollected(item):
    """So that `-m triton` and `-m gpu` select all that runs there. pyproject.toml lists markers."""
    if item.get_closest_marker("interpreter"):
        item.add_marker("triton")
    elif HAS_GPU and item.get_closest_marker("triton") and not _wants_cpu_tensors(item):
        item.add_marker("gpu")


def _wants_cpu_tensors(item):
    return item.get_closest_marker("cpu_tensors") is not None


def pytest_runtest_setup(item):
    is_jax = "path" in item.fixturenames  # That fixture asks JAX for its GPU.
    if item.get_closest_marker("gpu") and not (HAS_GPU or is_jax):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    if item.get_closest_marker("interpreter") and TRITON_RUNS_ON != "interpreter":
        pytest.skip("needs Triton's interpreter")
    if item.get_closest_marker("triton") and _wants_cpu_tensors(item) and TRITON_RUNS_ON == "gpu":
        pytest.skip("needs the interpreter or the simulator")
    for mark in item.iter_markers("not_simulated") if SIMULATED else ():
        if not mark.args or gpu_for_cpu_tensors().target in mark.args:
            pytest.skip(f"not on the simulator: {mark.kwargs['reason']}")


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
def _only_marked_tests_run_kernels(request):
    """An unmarked test would never be run on a GPU or on the simulator."""
    executor = getattr(sys.modules.get("triton.runtime.interpreter"), "GridExecutor", None)
    with pytest.MonkeyPatch.context() as patch:
        if executor and not request.node.get_closest_marker("triton"):
            refuse = "this test runs a Triton kernel, so give it `@pytest.mark.triton`"
            patch.setattr(executor, "__call__", lambda *_, **__: pytest.fail(refuse))
        yield


@pytest.fixture(autouse=True)
def _a_gpu_takes_no_cpu_tensors(request):
    """The simulator would, and a test that passes there must pass on a real one."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("gpu"):
            patch.setattr("lanewise_kernels.devices._simulated", None)
        yield


@pytest.fixture(autouse=True)
def _start_alike():
    prepared.forget()  # A prepared call may hold what an earlier test patched.
    _report.forget_calls()
    sorts._kept.clear()  # An earlier test's garbage may hold an equal graph, and its sort.
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("triton", id=TRITON_RUNS_ON, marks=pytest.mark.triton)])
def backend(request):
    """Forces each backend in turn. Triton runs on the simulator, the GPU or its interpreter."""
    on_gpu = request.param == "triton" and HAS_GPU and not _wants_cpu_tensors(request.node)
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
