"""Time a GPU call's kernels and its host work apart.

Events around a plain call would mostly time Python, which feeds the device more slowly than the
device works. So the kernels are captured into a graph once, and the events surround its replay.
"""

import statistics
import time
from collections.abc import Callable

import torch

_HOST_CALLS = 5


def leave_the_default_stream(device: torch.device | None = None) -> None:
    """Call it before making the inputs: a backward runs on its forward's stream, and the default
    stream cannot be captured.
    """
    torch.cuda.set_device(device if device is not None and device.index is not None else 0)
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.Stream())


class Replay:
    """One call, ready to be timed. ``prepare`` runs off the clock before each use of it."""

    def __init__(
        self, call: Callable[[], object], prepare: Callable[[], object] = lambda: None
    ) -> None:
        leave_the_default_stream(torch.device("cuda", torch.cuda.current_device()))
        prepare()
        call()  # Compiles, and fills the allocator's cache.
        self.host_seconds = statistics.median(_host_time(call, prepare) for _ in range(_HOST_CALLS))
        prepare()
        self.captured = not _waits_for_the_device(call)
        """If not, the device's time includes the host's."""
        self._run = call
        if self.captured:
            prepare()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                self._result = call()  # The graph writes to it.
            self._run = graph.replay

    def device_seconds(self, before: Callable[[], object]) -> float:
        """``before`` queues work, such as a cache flush, that also hides the replay's launch."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before()
        start.record()
        self._run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


def cache_flush() -> Callable[[], object]:
    """Writes twice the 256 MiB Infinity Cache of an MI300X or MI355X."""
    return torch.empty(512 << 20, dtype=torch.uint8, device="cuda").zero_


def _host_time(call: Callable[[], object], prepare: Callable[[], object]) -> float:
    prepare()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _waits_for_the_device(call: Callable[[], object]) -> bool:
    """Found out beforehand, because a capture that fails can leave the stream unusable."""
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(previous)
    return False
