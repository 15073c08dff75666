"""What takes a process of its own: several devices, missing frameworks, refused handlers."""

import ctypes
from pathlib import Path

import pytest
from jax_testing import run_on_cpu

from lanewise_kernels import _core, native
from lanewise_kernels.jax import _primitive

HERE = Path(__file__).parent

# A stand-in for a build that this JAX is too new for: XLA itself refuses a handler that does not
# fill in its version.
REFUSED = """
import ctypes, warnings
import jax
import lanewise_kernels.jax as lwj
from lanewise_kernels import _core

silent = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
capsules = dict.fromkeys(_core.xla_handlers(), jax.ffi.pycapsule(silent))
_core.xla_handlers = lambda: capsules
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", lwj.FallbackWarning)
    assert lwj.index_add([0.0, 0.0], [1, 1], 2.0).tolist() == [0, 4]
    assert lwj.nll_loss([-1.0, -2.0], 1) == 2
(warning,) = [found for found in caught if found.category is lwj.FallbackWarning]
print(warning.message)
"""


def test_sharded_over_four_devices_without_torch():
    assert len(run_on_cpu(HERE / "jax_on_four_devices.py").splitlines()) == 6


def test_when_the_handlers_are_refused_lax_runs_and_says_so_once():
    assert "refused the CPU kernels" in run_on_cpu("-c", REFUSED)


def test_a_build_without_the_core_says_so(monkeypatch):
    monkeypatch.setattr(native, "WHY_MISSING", "there was no compiler")
    with pytest.warns(_primitive.FallbackWarning, match="no CPU core: there was no compiler"):
        assert not _primitive.core_is_usable.__wrapped__()


def test_handlers_answer_jax_0_8_which_passes_no_api():
    """A stand-in for its version query, with XLA's C structures laid out as 64-bit words."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    words, capsules = ctypes.c_uint64 * 32, _core.xla_handlers()
    assert capsules
    for capsule in capsules.values():
        metadata = words(48)
        extension = words(32, 1, 0, ctypes.addressof(metadata))
        frame = words(256, ctypes.addressof(extension), 0)
        address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
        assert handler(address)(frame) is None
        assert (ctypes.c_int32 * 2).from_buffer(metadata, 24)[:] == [0, 1]


def test_without_jax_the_error_says_what_to_install():
    script = """
import sys
sys.modules["jax"] = None
try:
    import lanewise_kernels.jax
except ImportError as error:
    print(error)
"""
    assert "pip install jax" in run_on_cpu("-c", script)


def test_installing_does_not_install_jax():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    assert not [name for name in project["dependencies"] if "jax" in name]
