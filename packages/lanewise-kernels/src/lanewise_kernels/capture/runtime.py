"""Know which streams are capturing, and keep every allocation and free away from them.

A capture can be broken from any thread and through any handle, so this state is process-wide.
"""

import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int
from typing import Protocol

from lanewise_kernels.capture import bindings
from lanewise_kernels.capture.bindings import C
from lanewise_kernels.capture.errors import CaptureError

# Makes the error. One held in a local would form a cycle with its traceback, and pin buffers.
Refusal = Callable[[], CaptureError]

_runtimes: dict[str, "Runtime"] = {}


class Recording(Protocol):
    """A graph, as far as the memory that it uses goes."""

    _needs: set[object]


class Runtime:
    """One loaded rocBLAS and its HIP."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.rocblas, self.hip = bindings.bind(path)
        # Held to begin a capture, and from the check for one to the end of an allocation.
        self.lock = threading.RLock()
        self.recording: dict[int, Recording] = {}
        self.graphs: weakref.WeakSet[Recording] = weakref.WeakSet()
        # The null stream answers for every blocking stream, even one that nobody has named.
        self._watched = Counter({0: 1})
        self._disposals: deque[Callable[[], None]] = deque()

    @staticmethod
    def loaded(library: str | os.PathLike[str] | None = None) -> "Runtime":
        path = bindings.locate(library)
        return _runtimes.get(path) or _runtimes.setdefault(path, Runtime(path))

    def watch(self, stream: int) -> None:
        with self.lock:
            self._watched[stream] += 1

    def unwatch(self, stream: int) -> None:
        with self.lock:
            self._watched -= Counter({stream: 1})

    def is_capturing(self, stream: int) -> bool:
        state = c_int()
        status = self.hip["hipStreamIsCapturing"](stream, state)
        if status == C.hipErrorStreamCaptureImplicit:
            self.hip["hipGetLastError"]()
            raise CaptureError("the null stream cannot be used while a blocking stream captures")
        if status:
            self.hip.check(status, f"looking at stream {stream:#x}")
        return bool(state.value)

    def any_capturing(self) -> bool:
        with self.lock:
            for stream in list(self._watched):
                state = c_int()
                # Any other error means that the stream was destroyed, and so is not capturing.
                if status := self.hip["hipStreamIsCapturing"](stream, state):
                    self.hip["hipGetLastError"]()
                if state.value or status == C.hipErrorStreamCaptureImplicit:
                    return True
            return False

    @contextmanager
    def outside_capture(self, refusal: Refusal) -> Iterator[None]:
        """A block that may allocate and free. Raises ``refusal()`` instead during a capture."""
        with self.lock:
            if self.any_capturing():
                raise refusal()
            with self._relaxed():
                yield

    def dispose_with(
        self, owner: object, disposal: Callable[[], None]
    ) -> Callable[[], object | None]:
        """Run ``disposal`` at the first safe moment after ``owner`` dies or the result is called.

        The garbage collector strikes anywhere, captures included, so it may only queue the work.
        """
        return weakref.finalize(owner, self._disposals.append, disposal)

    def collect(self) -> None:
        """Free what nothing needs any more, unless a capture is under way."""
        if not self._disposals:
            return
        with self.lock:
            if not self.any_capturing():
                with self._relaxed():
                    while self._disposals:
                        self._disposals.popleft()()

    @contextmanager
    def _relaxed(self) -> Iterator[None]:
        """HIP would fail an allocation, and ruin the capture, for a stream we cannot see."""
        mode = c_int(C.hipStreamCaptureModeRelaxed)
        self.hip.call("hipThreadExchangeStreamCaptureMode", mode)
        try:
            yield
        finally:
            self.hip.call("hipThreadExchangeStreamCaptureMode", mode)
