"""The most memory that a call has in use at once, beyond what was in use before it."""

import ctypes
import gc
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.harness.declare import Run, Skip


def peak_bytes(run: Run, call: Callable[[], object]) -> int:
    """On the run's device."""
    return (_peak_device_bytes if run.device == "gpu" else _peak_resident_bytes)(call)


def _peak_device_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _peak_resident_bytes(call: Callable[[], object]) -> int:
    """As the kernel counts them, so that the C++ core's own memory is included."""

    def high_water_mark() -> int:
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kibibytes)

    # Memory that is resident but free, ours or the C library's, would be reused unseen.
    gc.collect()
    import_module("lanewise_kernels._core").release_gradient_memory()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError as error:
        raise Skip(f"this system cannot reset a process's peak memory: {error}") from None
    before = high_water_mark()
    call()
    return high_water_mark() - before
