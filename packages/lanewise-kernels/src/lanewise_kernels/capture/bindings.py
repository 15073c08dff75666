"""Typed ctypes bindings to the rocBLAS that this process has loaded, and to the HIP beneath it."""

import ctypes
import enum
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint,
    c_ulonglong,
    c_void_p,
)
from pathlib import Path
from typing import Any

from lanewise_kernels.capture.errors import CaptureError

Prototypes = Mapping[str, tuple[Any, Sequence[Any]]]
_POINTER_OUT, _INT_OUT, _SIZE_OUT = POINTER(c_void_p), POINTER(c_int), POINTER(c_size_t)
_MATRIX = (c_void_p, c_int)
_VECTORS = (c_void_p, c_int, c_int64)

# name: (result, parameters). A test holds these tables and the enums to the real headers.
ROCBLAS: Prototypes = {
    "rocblas_create_handle": (c_int, [_POINTER_OUT]),
    "rocblas_destroy_handle": (c_int, [c_void_p]),
    "rocblas_get_stream": (c_int, [c_void_p, _POINTER_OUT]),
    "rocblas_set_stream": (c_int, [c_void_p, c_void_p]),
    "rocblas_get_pointer_mode": (c_int, [c_void_p, _INT_OUT]),
    "rocblas_set_pointer_mode": (c_int, [c_void_p, c_int]),
    "rocblas_set_workspace": (c_int, [c_void_p, c_void_p, c_size_t]),
    "rocblas_get_device_memory_size": (c_int, [c_void_p, _SIZE_OUT]),
    "rocblas_set_device_memory_size": (c_int, [c_void_p, c_size_t]),
    "rocblas_start_device_memory_size_query": (c_int, [c_void_p]),
    "rocblas_stop_device_memory_size_query": (c_int, [c_void_p, _SIZE_OUT]),
    "rocblas_is_managing_device_memory": (c_bool, [c_void_p]),
    "rocblas_is_user_managing_device_memory": (c_bool, [c_void_p]),
    # Variadic: one size_t follows for each of `count`.
    "rocblas_device_malloc_alloc": (c_int, [c_void_p, _POINTER_OUT, c_size_t]),
    "rocblas_device_malloc_free": (c_int, [c_void_p]),
    "rocblas_get_version_string": (c_int, [c_char_p, c_size_t]),
    "rocblas_status_to_string": (c_char_p, [c_int]),
    "rocblas_sdot_strided_batched": (
        c_int,
        [c_void_p, c_int, *_VECTORS, *_VECTORS, c_int, c_void_p],
    ),
    "rocblas_sgemm": (
        c_int,
        [c_void_p, *[c_int] * 5, POINTER(c_float), *_MATRIX, *_MATRIX, POINTER(c_float), *_MATRIX],
    ),
}
HIP: Prototypes = {
    "hipGetDevice": (c_int, [_INT_OUT]),
    "hipSetDevice": (c_int, [c_int]),
    "hipGetDeviceCount": (c_int, [_INT_OUT]),
    "hipDeviceGetName": (c_int, [c_char_p, c_int, c_int]),
    "hipRuntimeGetVersion": (c_int, [_INT_OUT]),
    "hipGetLastError": (c_int, []),
    "hipGetErrorString": (c_char_p, [c_int]),
    "hipMalloc": (c_int, [_POINTER_OUT, c_size_t]),
    "hipFree": (c_int, [c_void_p]),
    "hipMemcpy": (c_int, [c_void_p, c_void_p, c_size_t, c_int]),
    "hipDeviceSynchronize": (c_int, []),
    "hipStreamCreateWithFlags": (c_int, [_POINTER_OUT, c_uint]),
    "hipStreamDestroy": (c_int, [c_void_p]),
    "hipStreamSynchronize": (c_int, [c_void_p]),
    "hipStreamWaitEvent": (c_int, [c_void_p, c_void_p, c_uint]),
    "hipEventCreateWithFlags": (c_int, [_POINTER_OUT, c_uint]),
    "hipEventRecord": (c_int, [c_void_p, c_void_p]),
    "hipEventDestroy": (c_int, [c_void_p]),
    "hipStreamIsCapturing": (c_int, [c_void_p, _INT_OUT]),
    "hipStreamBeginCapture": (c_int, [c_void_p, c_int]),
    "hipStreamEndCapture": (c_int, [c_void_p, _POINTER_OUT]),
    "hipThreadExchangeStreamCaptureMode": (c_int, [_INT_OUT]),
    "hipGraphInstantiate": (c_int, [_POINTER_OUT, c_void_p, _POINTER_OUT, c_char_p, c_size_t]),
    "hipGraphLaunch": (c_int, [c_void_p, c_void_p]),
    "hipGraphDestroy": (c_int, [c_void_p]),
    "hipGraphExecDestroy": (c_int, [c_void_p]),
}
# Later than the headers that the test has.
LATER_HIP: Prototypes = {"hipStreamGetId": (c_int, [c_void_p, POINTER(c_ulonglong)])}


class C(enum.IntEnum):
    """Constants under their C names."""

    rocblas_status_memory_error = 5
    rocblas_status_perf_degraded = 7
    rocblas_status_size_increased = 9
    rocblas_status_size_unchanged = 10
    rocblas_operation_none = 111
    rocblas_pointer_mode_host = 0
    rocblas_pointer_mode_device = 1
    hipErrorContextIsDestroyed = 709
    hipErrorStreamCaptureImplicit = 906
    hipStreamCaptureModeThreadLocal = 1
    hipStreamCaptureModeRelaxed = 2
    hipStreamNonBlocking = 1
    hipEventDisableTiming = 2
    hipMemcpyDefault = 4


class Library:
    """The functions in ``prototypes``, each from the first of ``scopes`` that has it."""

    def __init__(self, prototypes: Prototypes, scopes: Sequence[ctypes.CDLL], describe: str):
        self._describe = describe
        self._functions: dict[str, Any] = {}
        for name, (result, parameters) in prototypes.items():
            if scope := next((scope for scope in scopes if hasattr(scope, name)), None):
                # Indexing makes a new object, so the caller's own argtypes are left alone.
                function = self._functions[name] = scope[name]
                function.restype, function.argtypes = result, parameters

    def has(self, *names: str) -> bool:
        return all(name in self._functions for name in names)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._functions[name]
        except KeyError:
            raise CaptureError(f"the loaded ROCm libraries do not export {name}") from None

    def check(self, status: int, what: str) -> None:
        if status:
            raise CaptureError(f"{what} failed: {self[self._describe](status).decode()} ({status})")

    def call(self, name: str, *arguments: object) -> None:
        self.check(self[name](*arguments), name)

    def get(self, name: str, *arguments: object) -> int:
        """Call a function whose last parameter receives its answer."""
        answer = self[name].argtypes[-1]._type_()
        self.call(name, *arguments, answer)
        return answer.value or 0

    def create(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives a new object."""
        created = c_void_p()
        self.call(name, created, *arguments)
        return created.value or 0


class Hip(Library):
    def __init__(self, scopes: Sequence[ctypes.CDLL]) -> None:
        super().__init__({**HIP, **LATER_HIP}, scopes, "hipGetErrorString")

    def check(self, status: int, what: str) -> None:
        if status:
            self["hipGetLastError"]()  # Or a framework would later report the error as its own.
        super().check(status, what)

    def attempt(self, name: str, *arguments: object) -> int:
        """The status of a call that may fail, leaving no error behind."""
        if status := self[name](*arguments):
            self["hipGetLastError"]()
        return int(status)

    @contextmanager
    def relaxed(self) -> Iterator[None]:
        """A block whose allocations and stream queries invalidate nobody's capture."""
        mode = c_int(C.hipStreamCaptureModeRelaxed)
        self.call("hipThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            self.call("hipThreadExchangeStreamCaptureMode", mode)

    @contextmanager
    def on_device(self, device: int) -> Iterator[None]:
        current = self.get("hipGetDevice")
        self.call("hipSetDevice", device)
        try:
            yield
        finally:
            self.call("hipSetDevice", current)


def loaded_copies() -> list[str]:
    """The files of rocBLAS that are mapped into this process. Wheels may add a hash to the name."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return sorted(set(re.findall(r" (/.*/librocblas(?:-\w+)?\.so[.\d]*)(?= \(|$)", maps, re.M)))


def locate(library: str | os.PathLike[str] | None = None) -> str:
    """The path of the loaded rocBLAS. A handle means nothing to any other copy."""
    if library is not None:
        return os.path.realpath(library)
    copies = loaded_copies()
    if not copies:
        raise CaptureError("rocBLAS is not loaded in this process: create the handle first")
    if len(copies) > 1:
        raise CaptureError(
            f"several copies of rocBLAS are loaded ({', '.join(copies)}): "
            "pass the one that made the handle as library="
        )
    return copies[0]


def bind(path: str) -> tuple[Library, Hip]:
    try:
        rocblas = ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        raise CaptureError(f"{path} is not loaded in this process") from None
    # The dynamic linker's own order, so that this is the very HIP that rocBLAS calls.
    hip = Hip([ctypes.CDLL(None), rocblas])
    return Library(ROCBLAS, [rocblas], "rocblas_status_to_string"), hip


def address_of(name: str, thing: Any) -> int:
    """The pointer inside a handle, stream or buffer of ctypes, CuPy, hip-python or PyTorch."""
    value = thing
    if isinstance(thing, c_void_p | ctypes._Pointer):
        value = ctypes.cast(thing, c_void_p).value
    for attribute in ("cuda_stream", "data_ptr", "ptr"):
        if hasattr(thing, attribute):
            value = getattr(thing, attribute)
            value = value() if callable(value) else value
            break
    if value is None:
        return 0
    if isinstance(value, bool | float) or not hasattr(value, "__int__") or int(value) >> 64:
        raise TypeError(f"{name} must be a pointer, as an int or a c_void_p, not {thing!r}")
    return int(value)
