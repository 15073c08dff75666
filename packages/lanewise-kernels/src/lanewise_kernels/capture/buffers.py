"""Device buffers that are freed once nothing refers to them, and never during a capture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lanewise_kernels.capture.bindings import address_of
from lanewise_kernels.capture.errors import CaptureError, format_size
from lanewise_kernels.capture.runtime import Runtime


@dataclass(frozen=True, eq=False)
class Buffer:
    address: int
    size: int


@dataclass(frozen=True)
class Allocator:
    """``hipMalloc`` on one device, or the caller's functions."""

    runtime: Runtime
    device: int
    allocate: Callable[[int], Any] | None
    free: Callable[[Any], object] | None

    def new_buffer(self, size: int) -> Buffer:
        hip = self.runtime.hip
        with hip.on_device(self.device):
            try:
                memory = self.allocate(size) if self.allocate else hip.create("hipMalloc", size)
            except CaptureError as error:
                raise CaptureError(f"cannot reserve {format_size(size)}: {error}") from None
        buffer = Buffer(address_of("what allocate() returns", memory), size)
        if not buffer.address:
            raise CaptureError(f"cannot reserve {format_size(size)}: allocate() returned NULL")
        self.runtime.dispose_with(buffer, lambda: self._release(memory))
        return buffer

    def _release(self, memory: Any) -> None:
        hip = self.runtime.hip
        with hip.on_device(self.device):
            if self.allocate is None:
                hip.call("hipFree", memory)
                return
            # A pool would hand the memory of queued kernels straight out again. hipFree waits for
            # the whole device and, unlike hipDeviceSynchronize, spares captures in relaxed mode.
            hip.call("hipFree", hip.create("hipMalloc", 1))
            if self.free:
                self.free(memory)
