"""What the kernel tests share: the tolerance table and a few helpers."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import lanewise_kernels.torch as lw
from lanewise_kernels.devices import INTERPRETER, gpu_for_cpu_tensors
from lanewise_kernels.operations import family_module

SIMULATED = gpu_for_cpu_tensors() not in (None, INTERPRETER)  # Under `nox -s simulate`.
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]

# Allowed error against float64, as (rounding the result once, summing). The first is relative to
# the result and the second to the sum of the terms' magnitudes.
TOLERANCES = {
    torch.float64: (2**-53, 1e-14),
    torch.float32: (2**-24, 2e-6),
    torch.float16: (2**-11, 2e-6),
    torch.bfloat16: (2**-8, 2e-6),
}


@dataclass(frozen=True)
class BackendUnderTest:
    name: str
    device: torch.device

    @property
    def emulated(self):
        """The interpreter and the simulator are slow, so tests give them smaller inputs."""
        return self.name == "triton" and (SIMULATED or self.device.type == "cpu")


def scatter_add_(dest, indices, bounds, source, alpha=1.0, backend="gpu", **options):
    """A backend's own function."""
    launch = family_module("scatter", backend).prepare(dest, source, indices, bounds, **options)
    launch(dest, source, tuple(indices), float(alpha))


def compiled_by(probe):
    """What a script prints as JSON, outside Triton's interpreter."""
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    return json.loads(subprocess.check_output([sys.executable, probe], env=environment))


def expect_older_tritons_to_miss(reports):
    """Before 3.9, a few launches take more registers than the targets allow, but no scratch."""
    older = torch.torch_version.TorchVersion(pytest.importorskip("triton").__version__) < "3.9"
    missed = {target for report in reports for target in report["missed"]}
    if older and missed and missed <= {"4 waves per SIMD", "no spills or scratch"}:
        assert not any(report["scratch_bytes"] for report in reports)
        pytest.xfail(f"this Triton misses {sorted(missed)}")


def examples(count):
    """Fewer on the simulator, where nearly every random layout is a compilation of its own."""
    return count // 6 if SIMULATED else count


def dtype_id(dtype):
    return str(dtype).removeprefix("torch.")


def assert_rounded_once(actual, exact, magnitude=None):
    """`actual` is the float64 `exact`, summed in float32 or wider and rounded once to its dtype."""
    assert actual.shape == exact.shape
    rounding, summing = TOLERANCES[actual.dtype]
    info = torch.finfo(actual.dtype)
    actual, exact = actual.detach().cpu().double(), exact.detach().cpu().double()
    magnitude = exact.abs() if magnitude is None else torch.as_tensor(magnitude).detach().cpu()
    allowed = rounding * exact.abs() + summing * magnitude + info.tiny * info.eps / 2
    close = exact.isfinite() & ((actual - exact).abs() <= allowed)
    wrong = ~(close | (actual == exact) | (actual.isnan() & exact.isnan()))
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} wrong, first at {wrong.nonzero()[0].tolist()}: "
        f"{actual[wrong][0].item()} instead of {exact[wrong][0].item()}"
    )


@contextmanager
def counted(operation):
    """Yields a dict that, after the block, says which backends served `operation` how often."""
    before = lw.stats().get(operation, {})
    calls = {}
    yield calls
    for name, total in lw.stats().get(operation, {}).items():
        if total > before.get(name, 0):
            calls[name] = total - before.get(name, 0)


@contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextmanager
def deterministic():
    previous = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(previous)
