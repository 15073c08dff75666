"""What needs no ROCm: imports, arguments, messages and routine names."""

import ctypes
import enum
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest

from lanewise_kernels.capture import CaptureError, Workspace, WorkspaceTooSmallError, bindings
from lanewise_kernels.capture.handle import _waiting_mode, status_of

HOST, DEVICE = 0, 1


def test_capture_imports_no_framework_core_or_rocm_library():
    program = """
import sys, lanewise_kernels.capture as capture
assert not {"torch", "jax", "triton", "numpy", "lanewise_kernels._core"} & set(sys.modules)
assert not capture.bindings.loaded_copies()
capture.Workspace(1)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "CaptureError: rocBLAS is not loaded in this process" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"handle": None}, ValueError, "handle is NULL"),
        ({"handle": ctypes.c_void_p()}, ValueError, "handle is NULL"),
        ({"handle": "0x10"}, TypeError, "handle must be a pointer"),
        ({"handle": -1}, TypeError, "handle must be a pointer"),
        ({"handle": True}, TypeError, "handle must be a pointer"),
        ({"policy": "auto"}, ValueError, "'reserve' or 'off', not 'auto'"),
        ({"free": print}, ValueError, "free= needs allocate="),
        ({"min_size": "32MiB"}, TypeError, "min_size must be a whole number of bytes"),
        ({"min_size": 1 << 64}, ValueError, "and 1 TiB"),
        ({"library": "librocblas-absent.so"}, CaptureError, "is not loaded"),
    ],
)
def test_capture_refuses_bad_arguments_before_touching_the_handle(arguments, error, message):
    with pytest.raises(error, match=message):
        Workspace(**{"handle": 1, **arguments})


class HipPythonPointer:
    def __int__(self):
        return 64


@pytest.mark.parametrize(
    "pointer",
    [
        64,
        ctypes.c_void_p(64),
        ctypes.cast(64, ctypes.POINTER(ctypes.c_char)),
        SimpleNamespace(ptr=64),
        SimpleNamespace(cuda_stream=64),
        SimpleNamespace(data_ptr=lambda: 64),
        HipPythonPointer(),
    ],
)
def test_capture_takes_pointers_as_each_library_holds_them(pointer):
    assert bindings.address_of("it", pointer) == 64


def test_capture_reads_a_status_as_each_wrapper_returns_it():
    status = enum.IntEnum("Status", {"failed": 3}).failed
    assert [status_of(result) for result in (None, 0, 5, (status,), object())] == [0, 0, 5, 3, 0]


@pytest.mark.parametrize(
    ("needs", "has", "message"),
    [
        (268_468_224, 32 << 20, "needs 256 MiB, has 32 MiB"),
        (3 << 29, 0, "needs 1.5 GiB, has 0 bytes"),
        ((32 << 20) + 64, 32 << 20, "needs 33,554,496 bytes, has 33,554,432 bytes"),
    ],
)
def test_capture_shortage_shows_two_different_sizes(needs, has, message):
    error = pickle.loads(pickle.dumps(WorkspaceTooSmallError(needs, has, "reserve")))
    assert (str(error), error.needs, error.has) == (f"{message}: reserve", needs, has)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        (HOST, "rocblas_sdot rocblas_zdotc_batched_64 rocblas_dzasum rocblas_isamax hipblasSnrm2"),
        (HOST, "rocblas_dot_strided_batched_ex rocblas_bfdot hipblasDotStridedBatchedEx"),
        (DEVICE, "rocblas_sgemm rocblas_gemm_ex rocblas_dtrsm_batched rocblas_cherk hipblasSsyr2k"),
        (None, "rocblas_sgemv rocblas_saxpy rocblas_ssyr2 rocblas_strsv <lambda> dot"),
    ],
)
def test_capture_knows_which_pointer_mode_makes_a_routine_wait(mode, names):
    assert {name: _waiting_mode(name) for name in names.split()} == dict.fromkeys(
        names.split(), mode
    )
