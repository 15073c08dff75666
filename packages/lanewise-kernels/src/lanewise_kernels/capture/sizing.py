"""Find how much scratch memory a call needs, without running it.

rocBLAS's size query is only a flag on the handle, and a GEMM that goes to hipBLASLt never looks
at it: the GEMM runs. Nor does the status show that, since hipBLAS reports every query as a
success. So whatever might be a GEMM is queried inside a capture that is thrown away.
"""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_void_p
from functools import partial
from typing import Any

from lanewise_kernels.capture.bindings import C
from lanewise_kernels.capture.handle import Handle, name_of
from lanewise_kernels.capture.runtime import Runtime

Call = Callable[[], Any]
_GEMM = re.compile("gemm|matmul", re.IGNORECASE)
_LIBRARIES = ("rocblas_", "rocsolver_", "hipblas", "hipsolver")


def _routine(call: Call) -> str:
    """The name of the native routine that ``call`` is. A Python function could do anything."""
    while isinstance(call, partial):
        call = call.func
    return name_of(call) if not (inspect.isfunction(call) or inspect.ismethod(call)) else ""


class _WaitedError(Exception):
    """The call waited for the device, which no capture allows."""


class Sizer:
    def __init__(self, runtime: Runtime, handle: Handle, device: int) -> None:
        self._runtime, self._handle, self._device = runtime, handle, device
        self._stream = 0

    def needed(self, call: Call) -> int:
        """The bytes without which ``call`` fails. A GEMM picks a kernel that fits what it has."""
        return 0 if _GEMM.search(_routine(call)) else self.wanted(call)

    def wanted(self, call: Call) -> int:
        """The bytes with which ``call`` is fastest, or 0 where that cannot be found safely."""
        routine = _routine(call)
        if routine.startswith(_LIBRARIES) and not _GEMM.search(routine):
            size, status = self._handle.query(call)
        elif self._runtime.hip.has("hipStreamBeginCapture"):
            try:
                with self._discarding(name_of(call)):
                    size, status = self._handle.query(call)
            except _WaitedError:  # It may well work outside a capture.
                return 0
        else:
            return 0
        self._runtime.rocblas.check(status, f"the size query of {name_of(call)}")
        return size

    def close(self) -> None:
        if stream := self._stream:
            self._stream = 0
            with self._runtime.hip.relaxed():
                self._runtime.hip.call("hipStreamDestroy", stream)

    @contextmanager
    def _discarding(self, name: str) -> Iterator[None]:
        """A block in which nothing that is launched through the handle runs."""
        hip, handle = self._runtime.hip, self._handle
        with self._runtime.lock, hip.relaxed():
            if not self._stream:
                with hip.on_device(self._device):
                    self._stream = hip.create("hipStreamCreateWithFlags", C.hipStreamNonBlocking)
            before = handle.stream()
            handle.set_stream(self._stream)
            hip.call("hipStreamBeginCapture", self._stream, C.hipStreamCaptureModeRelaxed)
            try:
                yield
            finally:
                graph = c_void_p()
                if not (ruined := hip.attempt("hipStreamEndCapture", self._stream, graph)):
                    hip.call("hipGraphDestroy", graph)
                escaped = handle.stream() != self._stream
                handle.set_stream(0 if self._runtime.exists(before) is False else before)
                if ruined:  # which also explains whatever the block has raised
                    raise _WaitedError
        if escaped:
            warnings.warn(
                f"{name} sets the handle's stream itself, so a half-precision GEMM in it may "
                "have run while it was being measured: give its size with needs=",
                RuntimeWarning,
                stacklevel=6,
            )
