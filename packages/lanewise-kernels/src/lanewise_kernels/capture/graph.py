"""A HIP graph that keeps alive the scratch memory it was captured with."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from lanewise_kernels.capture.bindings import C, Hip, address_of
from lanewise_kernels.capture.errors import CaptureError
from lanewise_kernels.capture.runtime import Runtime


class Graph:
    """What ``Workspace.capture`` recorded. It outlives the workspace, until closed or dropped."""

    def __init__(self, runtime: Runtime, stream: int, stream_lock: threading.RLock) -> None:
        self._runtime, self._stream, self._stream_lock = runtime, stream, stream_lock
        self._executable = 0
        self._closed = False
        # Buffers, and the addresses of handles whose own arena the graph uses.
        self._needs: set[object] = set()

    def replay(self, stream: object = ...) -> None:
        """Queue the graph on the stream that it was captured on, or on ``stream``.

        It shares a buffer with the capture stream, so elsewhere it is ordered with that stream.
        """
        runtime, home = self._runtime, self._stream
        target = home if stream is ... else address_of("stream", stream)
        with self._stream_lock, runtime.lock:
            if self._closed:
                raise CaptureError("this graph is closed")
            runtime.require(target)
            if runtime.exists(home) is False:  # then nothing else uses its buffer
                home = target
            if not self._executable or any(map(runtime.is_capturing, {home, target})):
                raise CaptureError("a graph cannot be replayed while its stream is capturing")
            _order(runtime.hip, home, target)
            runtime.hip.call("hipGraphLaunch", self._executable, target)
            _order(runtime.hip, target, home)

    def close(self) -> None:
        """Destroy the graph and free what only it needed: now, or after the captures under way."""
        with self._runtime.lock:
            self._closed = True
            if self._executable:
                self._dispose()
        self._runtime.collect()

    def __enter__(self) -> "Graph":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Ends the capture that ``_begin`` began, however the block is left."""
        try:
            yield
        except BaseException:
            self._closed = True
            with suppress(CaptureError):  # The block's own error is the one that explains.
                self._end()
            raise
        self._end()

    def _begin(self) -> None:
        runtime = self._runtime
        with runtime.lock:
            # Thread-local, so that other threads' own HIP calls cannot invalidate the capture.
            mode = C.hipStreamCaptureModeThreadLocal
            runtime.hip.call("hipStreamBeginCapture", self._stream, mode)
            runtime.recording[self._stream] = self
            runtime.needs[id(self._needs)] = self._needs

    def _end(self) -> None:
        runtime, hip = self._runtime, self._runtime.hip
        with runtime.lock:
            del runtime.recording[self._stream]
            recorded = None
            try:
                recorded = hip.get("hipStreamEndCapture", self._stream)
                try:
                    if not self._closed:
                        self._executable = hip.create(
                            "hipGraphInstantiate", recorded, None, None, 0
                        )
                finally:
                    destroy = partial(_destroy, runtime, recorded, self._executable, self._needs)
                    self._dispose = runtime.dispose_with(self, destroy)
                    if not self._executable:
                        self._dispose()
            finally:
                if not self._executable:
                    if recorded is None:  # There is no graph to wait for.
                        del runtime.needs[id(self._needs)]
                    self._needs = set()
                    self.close()
        runtime.collect()


def _destroy(runtime: Runtime, recorded: int, executable: int, needs: set[object]) -> None:
    if executable:
        runtime.hip.call("hipGraphExecDestroy", executable)
    runtime.hip.call("hipGraphDestroy", recorded)
    runtime.needs.pop(id(needs), None)
    needs.clear()


def _order(hip: Hip, first: int, second: int) -> None:
    """Make ``second`` wait for what is queued on ``first``, without blocking the host."""
    if first != second:
        event = hip.create("hipEventCreateWithFlags", C.hipEventDisableTiming)
        try:
            hip.call("hipEventRecord", event, first)
            hip.call("hipStreamWaitEvent", second, event, 0)
        finally:
            hip.call("hipEventDestroy", event)
