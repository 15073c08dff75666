"""A stand-in for torch.cuda's streams, graphs and events. Its ticks are no GPU's time."""

from contextlib import contextmanager

import torch

HOST_TICKS = 1000


class CudaStandIn:
    """As in torch, a capture executes nothing, and refuses the default stream and a wait."""

    def __init__(self, monkeypatch):
        self.now, self.stream, self.capturing, self.debug_mode = 0, "default", None, 0
        device = self

        class Graph(list):
            def replay(self):
                device.now += sum(self)

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.at = device.now

            def synchronize(self):
                pass

            def elapsed_time(self, end):
                return 1000 * (end.at - self.at)

        for name, replacement in {
            "CUDAGraph": Graph,
            "Event": Event,
            "graph": self._graph,
            "Stream": lambda: "side",
            "default_stream": lambda: "default",
            "current_stream": lambda: self.stream,
            "set_stream": lambda stream: setattr(self, "stream", stream),
            "current_device": lambda: 0,
            "set_device": lambda index: None,
            "synchronize": self.wait,
            "get_sync_debug_mode": lambda: self.debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "debug_mode", mode),
        }.items():
            monkeypatch.setattr(torch.cuda, name, replacement)

    def launch(self, ticks):
        if self.capturing is None:
            self.now += HOST_TICKS + ticks  # The device idles while the host prepares a launch.
        else:
            self.capturing.append(ticks)

    def wait(self):
        assert self.capturing is None, "operation not permitted when stream is capturing"
        if self.debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    @contextmanager
    def _graph(self, graph, stream):
        assert stream != "default", "CUDA graphs must be captured on a non-default stream"
        self.capturing = graph
        yield
        self.capturing = None
