"""The state of a rocBLAS handle: whose memory it uses, how much, and how to change that."""

import functools
import os
import re
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from typing import Any, Literal

from lanewise_kernels.capture.bindings import C
from lanewise_kernels.capture.errors import CaptureError
from lanewise_kernels.capture.runtime import Runtime
from lanewise_kernels.capture.settings import STREAM_ORDERED, c_number

# managed: rocBLAS's arena, which it regrows at will. fixed: its arena, which never grows.
# stream-ordered: hipMallocAsync for every call. bound: a buffer from rocblas_set_workspace.
Mode = Literal["managed", "fixed", "stream-ordered", "bound"]

_QUERY_ANSWERS = (C.rocblas_status_size_increased, C.rocblas_status_size_unchanged)
_SUFFIX = r"(_?strided)?(_?batched)?(_?ex)?(_v2)?(_64)?"
# Reductions wait for their result in host pointer mode; level 3 fetches alpha in device mode.
_WAITS_IN_MODE = (
    (C.rocblas_pointer_mode_host, r"i?(bf|[hsdcz]{0,2})(dot[uc]?|asum|nrm2|amax|amin)"),
    (C.rocblas_pointer_mode_device, r"[hsdcz]?(gemmt?|(sy|he)(mm|rkx?|r2k)|tr[ms]m)"),
)


class Handle:
    def __init__(self, runtime: Runtime, address: int) -> None:
        self._runtime, self._rocblas, self.address = runtime, runtime.rocblas, address
        # rocBLAS reads this when it creates a handle, and has no call that reports it.
        self._stream_ordered = bool(c_number(os.environ.get(STREAM_ORDERED, "")))
        self._was_bound = False

    def mode(self) -> Mode:
        if self._rocblas["rocblas_is_managing_device_memory"](self.address):
            return "stream-ordered" if self._stream_ordered else "managed"
        if not self._rocblas.has(query := "rocblas_is_user_managing_device_memory"):
            return "bound" if self._was_bound else "fixed"
        return "fixed" if self._rocblas[query](self.address) else "bound"

    def size(self) -> int:
        return self._rocblas.get("rocblas_get_device_memory_size", self.address)

    def stream(self) -> int:
        return self._rocblas.get("rocblas_get_stream", self.address)

    def set_stream(self, stream: int) -> None:
        if (current := self.stream()) == stream:
            return
        if self._runtime.would_crash(current):
            raise CaptureError(
                f"the handle is on the destroyed stream {current:#x}, and rocBLAS would crash in "
                "leaving it: call release(stream) before destroying a stream"
            )
        # rocBLAS queries the stream, which invalidates others' captures in any other mode.
        with self._runtime.hip.relaxed():
            self._rocblas.call("rocblas_set_stream", self.address, stream)

    def bind(self, address: int, size: int) -> None:
        """Frees rocBLAS's arena unless the mode is already "bound"."""
        self._rocblas.call("rocblas_set_workspace", self.address, address, size)
        self._was_bound = bool(address)

    def query(self, call: Callable[[], Any]) -> tuple[int, int]:
        """The size and the status that ``call`` gives in a size query, which it may ignore."""
        self._rocblas.call("rocblas_start_device_memory_size_query", self.address)
        try:
            status = status_of(call())
        finally:
            size = self._rocblas.get("rocblas_stop_device_memory_size_query", self.address)
        return size, 0 if status in _QUERY_ANSWERS else status

    def waits_for_device(self, function: Callable[..., Any]) -> str | None:
        """Why the routine would synchronise in the present pointer mode, if it would."""
        name = name_of(function)
        mode = _waiting_mode(name)
        if mode is None or mode != self._rocblas.get("rocblas_get_pointer_mode", self.address):
            return None
        now, other = ("device", "host") if mode else ("host", "device")
        return (
            f"{name} waits for the GPU in {now} pointer mode, which a capture forbids: "
            f"use {other} pointer mode"
        )

    def restore(self, mode: Mode, size: int) -> bool:
        """Give the handle an arena of its own again. False if this rocBLAS has no way to."""
        rocblas = self._rocblas
        if not rocblas.has(resize := "rocblas_set_device_memory_size"):
            return False
        can_fill = rocblas.has("rocblas_device_malloc_alloc", "rocblas_device_malloc_free")
        # Only this unbinds in every release: on ROCm 7.1.0, resizing succeeds and does nothing.
        self.bind(0, 0)
        if mode == "stream-ordered":
            return True
        if mode == "fixed" or not can_fill:
            rocblas.call(resize, self.address, size)
        else:
            # The arena is now managed, but empty: GEMMs would pick slow kernels that need no
            # scratch. Borrowing one byte brings the default arena back.
            self.borrow(1)
        return True

    def borrow(self, size: int) -> None:
        """Take scratch and give it back, as rocSOLVER does. A managed arena grows to fit."""
        loan = c_void_p()
        self._rocblas.call("rocblas_device_malloc_alloc", self.address, loan, 1, c_size_t(size))
        self._rocblas.call("rocblas_device_malloc_free", loan)
        self._stream_ordered |= self.size() < size  # as it is, unasked, on ROCm 7.1.0


def status_of(result: object) -> int:
    """Wrappers that raise by themselves return None, and hip-python returns a tuple."""
    if isinstance(result, tuple) and result:
        result = result[0]
    return result if isinstance(result, int) else 0


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", "the call"))


@functools.lru_cache(maxsize=1024)
def _waiting_mode(name: str) -> int | None:
    for mode, routines in _WAITS_IN_MODE:
        if re.fullmatch(f"(rocblas_|hipblas){routines}{_SUFFIX}", name, re.IGNORECASE):
            return mode
    return None
