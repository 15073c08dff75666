"""Know which streams are capturing, and keep every allocation and free away from them.

A capture can be broken from any thread and through any handle, so this state is process-wide.
"""

import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int, c_ulonglong
from functools import cached_property
from typing import Protocol

from lanewise_kernels.capture import bindings
from lanewise_kernels.capture.bindings import C
from lanewise_kernels.capture.errors import CaptureError

# Makes the error. One held in a local would form a cycle with its traceback, and pin buffers.
Refusal = Callable[[], CaptureError]

_HIP_7 = 70_000_000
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
        # What each graph uses, by the id of that set, until HIP has really destroyed the graph.
        self.needs: dict[int, set[object]] = {}
        self._watched: Counter[int] = Counter()
        self._disposals: deque[Callable[[], None]] = deque()

    @staticmethod
    def loaded(library: str | os.PathLike[str] | None = None) -> "Runtime":
        path = bindings.locate(library)
        return _runtimes.get(path) or _runtimes.setdefault(path, Runtime(path))

    @cached_property
    def _validates_streams(self) -> bool:
        return self.hip.has(name := "hipRuntimeGetVersion") and self.hip.get(name) < _HIP_7

    def watch(self, stream: int) -> None:
        with self.lock:
            self._watched[stream] += 1

    def unwatch(self, stream: int) -> None:
        with self.lock:
            self._watched -= Counter({stream: 1})

    def exists(self, stream: int) -> bool | None:
        """Whether ``stream`` has not been destroyed. None where asking could crash.

        HIP 6 validates every stream. HIP 7 follows the pointer, except in ``hipStreamGetId``.
        """
        if not stream:
            return True
        if self._validates_streams:
            status = self.hip.attempt("hipStreamIsCapturing", stream, c_int())
            return status != C.hipErrorContextIsDestroyed
        if self.hip.has("hipStreamGetId"):
            return not self.hip.attempt("hipStreamGetId", stream, c_ulonglong())
        return None

    def would_crash(self, stream: int) -> bool:
        return not self._validates_streams and self.exists(stream) is False

    def require(self, stream: int) -> None:
        if self.exists(stream) is False:
            raise CaptureError(f"looking at stream {stream:#x}: it is destroyed, or is no stream")

    def is_capturing(self, stream: int) -> bool:
        """For a stream that the caller has just named, and so vouches for."""
        state = c_int()
        status = self.hip.attempt("hipStreamIsCapturing", stream, state)
        if status == C.hipErrorStreamCaptureImplicit:
            raise CaptureError("the null stream cannot be used while a blocking stream captures")
        self.hip.check(status, f"looking at stream {stream:#x}")
        return bool(state.value)

    def any_capturing(self, named: int = 0) -> bool:
        """Whether a capture is under way on ``named``, or on a stream that is safe to ask."""
        with self.lock:
            if self.recording:
                return True
            # The null stream answers for every blocking stream, even one that nobody has named.
            for stream in {0, named, *filter(self.exists, list(self._watched))}:
                state = c_int()
                status = self.hip.attempt("hipStreamIsCapturing", stream, state)
                if state.value or status == C.hipErrorStreamCaptureImplicit:
                    return True
            return False

    @contextmanager
    def outside_capture(self, refusal: Refusal, named: int) -> Iterator[None]:
        """A block that may allocate and free. Raises ``refusal()`` instead during a capture."""
        with self.lock:
            if self.any_capturing(named):
                raise refusal()
            with self.hip.relaxed():  # for the captures that cannot be seen from here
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
                with self.hip.relaxed():
                    while self._disposals:
                        self._disposals.popleft()()
