"""A rocBLAS workspace that is safe under stream capture.

rocBLAS frees and allocates its scratch memory with calls that ruin a capture. So: measure the
need, bind a buffer beforehand, never bind NULL, and keep each buffer as long as its graphs.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

from lanewise_kernels.capture.bindings import C, address_of
from lanewise_kernels.capture.buffers import Allocator, Buffer
from lanewise_kernels.capture.errors import CaptureError, WorkspaceTooSmallError, checked_size
from lanewise_kernels.capture.graph import Graph
from lanewise_kernels.capture.handle import Handle, name_of, status_of
from lanewise_kernels.capture.runtime import Refusal, Runtime
from lanewise_kernels.capture.settings import MI300_DEFAULT
from lanewise_kernels.capture.sizing import Sizer

Policy = Literal["reserve", "off"]

_GRANULE = 2 << 20
_RESERVE_FIRST = "reserve before capturing"

# A handle or a graph may still point into these, so being dropped must not free them.
_open: dict[int, "Workspace"] = {}
_kept: dict[object, set[object]] = {}


class Workspace:
    """Manages the scratch memory of one rocBLAS handle, from any number of threads and streams.

    Create it with the handle's device current, and close it before destroying the handle.

    Args:
        handle: A ``rocblas_handle`` or ``hipblasHandle_t``.
        policy: ``"reserve"`` binds a buffer for each stream. ``"off"`` never sets a workspace.
        allocate: Replaces ``hipMalloc``. Takes bytes; returns an address, or an object that owns
            one, such as a tensor or a CuPy ``MemoryPointer``.
        free: Is given what ``allocate`` returned, once nothing needs it. Without it, that object
            is just dropped.
        min_size: The smallest buffer in bytes; by default, what the handle had.
        library: The path of the rocBLAS that made the handle, if several copies are loaded.
    """

    def __init__(
        self,
        handle: object,
        policy: Policy = "reserve",
        *,
        allocate: Callable[[int], Any] | None = None,
        free: Callable[[Any], object] | None = None,
        min_size: int | None = None,
        library: str | os.PathLike[str] | None = None,
    ) -> None:
        if policy not in ("reserve", "off"):
            raise ValueError(f"policy must be 'reserve' or 'off', not {policy!r}")
        if free and not allocate:
            raise ValueError("free= needs allocate=")
        if min_size is not None:
            min_size = checked_size("min_size", min_size)
        if not (address := address_of("handle", handle)):
            raise ValueError("handle is NULL")
        self._policy = policy
        self._runtime = runtime = Runtime.loaded(library)
        self._handle = Handle(runtime, address)
        self._allocator = Allocator(runtime, runtime.hip.get("hipGetDevice"), allocate, free)
        self._found_mode, self._found_size = self._handle.mode(), self._handle.size()
        self._found_stream = self._handle.stream()
        # A handle that allocates for every call has no size to go by.
        self._min_size = (self._found_size or MI300_DEFAULT) if min_size is None else min_size
        self._sizer = Sizer(runtime, self._handle, self._allocator.device)
        self._lock = threading.RLock()
        self._buffers: dict[int, Buffer] = {}
        self._bound: Buffer | None = None
        self._streams: set[int] = set()
        if _open.setdefault(address, self) is not self:
            raise CaptureError("this handle already has a Workspace: share it, or close it first")
        self._watch(self._found_stream)

    def measure(self, function: Callable[..., Any], /, *args: object) -> int:
        """The bytes that ``function(*args)`` needs, by rocBLAS's size query. Nothing runs."""
        with self._lock:
            self._check_open()
            return self._sizer.wanted(partial(function, *args))

    def size(self, stream: object) -> int:
        """The bytes that a call on ``stream`` can use without growing."""
        with self._lock:
            self._check_open()
            return self._available(address_of("stream", stream))

    def reserve(self, need: int | Callable[..., Any], /, *args: object, stream: object) -> int:
        """Make room on ``stream`` for ``need`` bytes, or for the call ``need(*args)``.

        Under policy ``"off"``, rocBLAS is made to grow its own arena. Returns the new ``size``.
        """
        with self._lock:
            address = self._enter(stream)
            size = self.measure(need, *args) if callable(need) else checked_size("need", need)
            with self._prepare(address, size, strict=True):
                if size > self._available(address):
                    self._handle.borrow(size)
            if size > self._available(address):  # The loan has shown that nothing is kept.
                self._prepare(address, size, strict=True)
            return self._available(address)

    def run(
        self,
        function: Callable[..., Any],
        /,
        *args: object,
        stream: object,
        needs: int | None = None,
    ) -> None:
        """Call ``function(*args)`` on ``stream``, captured or not, and check its status.

        Its work runs once. It is called once more beforehand, for the size query, unless it is a
        GEMM or ``needs`` gives the answer. What would break a capture is refused before the real
        call, so the capture stays valid.
        """
        runtime, handle, call = self._runtime, self._handle, partial(function, *args)
        with self._lock:
            address = self._enter(stream)
            capturing = runtime.is_capturing(address)
            if (reason := handle.waits_for_device(function)) and runtime.any_capturing(address):
                raise CaptureError(reason)
            size = self._sizer.needed(call) if needs is None else checked_size("needs", needs)
            with self._prepare(address, size, strict=capturing):
                if capturing:
                    self._keep_for_graph(address)
                status = status_of(call())
            if status in (C.rocblas_status_memory_error, C.rocblas_status_perf_degraded):
                self._explain_shortage(status, self._sizer.wanted(call))
            if status:
                runtime.rocblas.check(status, name_of(function))

    @contextmanager
    def capture(self, stream: object) -> Iterator[Graph]:
        """Record the block's work on ``stream`` into the graph that is yielded."""
        with self._lock:
            if not (address := self._enter(stream)):
                raise CaptureError("the null stream cannot be captured: create a stream")
            if self._runtime.is_capturing(address):
                raise CaptureError("this stream is already capturing")
            graph = Graph(self._runtime, address, self._lock)
            with self._prepare(address, 0, strict=True):
                graph._begin()
                self._keep_for_graph(address)
        with graph._recording():
            yield graph

    def release(self, stream: object) -> None:
        """Give up a stream and its buffer. Call this, or ``close``, before destroying a stream."""
        with self._lock:
            self._check_open()
            if (address := address_of("stream", stream)) not in self._streams:
                return
            if address == self._found_stream:
                self._found_stream = 0
            if self._handle.stream() == address:
                self._leave_stream()
            self._buffers.pop(address, None)
            self._streams.remove(address)
            self._runtime.unwatch(address)
        self._runtime.collect()

    def forget_graphs(self) -> None:
        """Declare that the graphs which you captured by other means are destroyed.

        Their lifetime cannot be seen from here, so their buffers are kept until this is called,
        even past ``close``.
        """
        with self._lock:
            _kept.pop(self, None)
        self._runtime.collect()

    def close(self) -> None:
        """Return the handle to its own memory and first stream, and free what no graph needs."""
        handle = self._handle
        with self._lock:
            if _open.get(handle.address) is not self:
                return
            if self._bound:
                refusal = partial(CaptureError, "closing would allocate: end the capture first")
                current = 0 if self._runtime.would_crash(handle.stream()) else handle.stream()
                with self._runtime.outside_capture(refusal, current):
                    self._buffers.clear()
                    self._runtime.collect()  # Makes room for the arena.
                    if not handle.restore(self._found_mode, self._found_size or _GRANULE):
                        _kept[self._bound] = {self._bound}  # It stays bound for good.
                    self._bound = None
            del _open[handle.address]
            while self._streams:
                self._runtime.unwatch(self._streams.pop())
            self._leave_stream()
            self._sizer.close()
        self._runtime.collect()

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if _open.get(self._handle.address) is not self:
            raise CaptureError("this Workspace is closed")

    def _enter(self, stream: object) -> int:
        self._check_open()
        address = address_of("stream", stream)
        self._runtime.require(address)
        self._watch(address)
        self._runtime.collect()
        return address

    def _leave_stream(self) -> None:
        """Put the handle back on its first stream, or on the null stream if that may be gone."""
        first, current = self._found_stream, self._handle.stream()
        if first == current or self._runtime.would_crash(current):
            return
        if (exists := self._runtime.exists(first)) is None:
            warnings.warn(
                f"this HIP cannot say whether stream {first:#x} still exists, so the handle is "
                "left on the null stream: call rocblas_set_stream before you use it again",
                RuntimeWarning,
                stacklevel=3,
            )
        self._handle.set_stream(first if exists else 0)

    def _watch(self, stream: int) -> None:
        if stream not in self._streams:
            self._streams.add(stream)
            self._runtime.watch(stream)

    def _available(self, stream: int) -> int:
        if self._policy == "off":
            return 0 if self._handle.mode() == "stream-ordered" else self._handle.size()
        return self._buffers[stream].size if stream in self._buffers else 0

    def _prepare(self, stream: int, needs: int, strict: bool) -> AbstractContextManager[None]:
        """Point the handle at ``stream``, and return the context in which to make the call.

        Unless ``strict``, a workspace that cannot grow is left to do what it can.
        """
        if self._policy == "reserve":
            self._bind(stream, needs)
            return nullcontext()
        self._handle.set_stream(stream)
        has, mode = self._available(stream), self._handle.mode()
        if needs <= has or (mode != "managed" and not strict):
            return nullcontext()
        if mode != "managed":
            why = "allocates for every call" if mode == "stream-ordered" else "cannot grow"
            advice = f"a {mode} workspace {why}; use policy 'reserve'"
            raise WorkspaceTooSmallError(needs, has, advice)
        advice = f"rocBLAS would allocate; {_RESERVE_FIRST}"
        return self._freeing_arena(partial(WorkspaceTooSmallError, needs, has, advice), stream)

    def _bind(self, stream: int, needs: int) -> None:
        handle, has = self._handle, self._available(stream)
        grow = needs > has or not has
        # Swapping one buffer of ours for another is the only change that frees nothing.
        has_arena = handle.mode() != "bound"
        guard: AbstractContextManager[None] = nullcontext()
        if grow or has_arena:
            refusal: Refusal = partial(WorkspaceTooSmallError, needs, has, _RESERVE_FIRST)
            if needs <= has:
                refusal = partial(CaptureError, f"no workspace bound: {_RESERVE_FIRST}")
            outside = self._freeing_arena if has_arena else self._runtime.outside_capture
            guard = outside(refusal, stream)
        with guard:
            handle.set_stream(stream)
            if grow:
                size = -(-max(needs, self._min_size, 1) // _GRANULE) * _GRANULE
                self._buffers[stream] = self._allocator.new_buffer(size)
            handle.bind(self._buffers[stream].address, self._buffers[stream].size)
            self._bound = self._buffers[stream]
        self._runtime.collect()

    @contextmanager
    def _freeing_arena(self, refusal: Refusal, stream: int) -> Iterator[None]:
        with self._runtime.outside_capture(refusal, stream):
            self._runtime.collect()  # Another thread may just have closed a graph.
            holders = [_kept.get(self, set()), *self._runtime.needs.values()]
            if any(self._handle.address in needs for needs in holders):
                raise CaptureError(
                    "this would free rocBLAS's arena, which a graph captured under policy 'off' "
                    "still uses: close that graph first"
                )
            yield

    def _keep_for_graph(self, stream: int) -> None:
        graph = self._runtime.recording.get(stream)
        needs = graph._needs if graph else _kept.setdefault(self, set())
        needs.add(self._bound if self._policy == "reserve" else self._handle.address)

    def _explain_shortage(self, status: int, needs: int) -> None:
        if needs > (has := self._handle.size()):
            slower = status == C.rocblas_status_perf_degraded
            outcome = "rocBLAS ran a slower algorithm" if slower else "rocBLAS did not run the call"
            raise WorkspaceTooSmallError(needs, has, outcome)
