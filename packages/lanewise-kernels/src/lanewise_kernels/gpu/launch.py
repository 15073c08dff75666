"""Launch Triton kernels, or record the launches that a launcher makes for ``meta`` tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lanewise_kernels.devices import INTERPRETER, Device, describe, gpu_for_cpu_tensors


@dataclass(frozen=True)
class Launch:
    """One recorded call of ``launch``."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.keywords


_recording: ContextVar[tuple[Device, list[Launch]]] = ContextVar("recording")


@contextmanager
def recording(device: Device) -> Iterator[list[Launch]]:
    """Treat ``meta`` tensors as being on this device, and collect the launches made for them.

    They hold no values, so a launcher that reads one back or sizes memory from one raises.
    """
    launches: list[Launch] = []
    token = _recording.set((device, launches))
    try:
        yield launches
    finally:
        _recording.reset(token)


def launch_device(tensor: torch.Tensor) -> Device:
    """The device to plan this tensor's launches for."""
    if tensor.is_cuda:
        return describe(tensor.device)
    return _recording.get()[0] if tensor.is_meta else gpu_for_cpu_tensors() or INTERPRETER


def launch(
    kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **keywords: Any
) -> None:
    """``kernel[grid](first, *args, **keywords)``, on the current stream of ``first``'s device."""
    # Triton's default is about to change, and 3.9 warns wherever it is left unsaid.
    keywords.setdefault("enable_fp_fusion", True)
    if first.is_cuda:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(first.get_device()):
            kernel[grid](first, *args, **keywords)
    elif first.is_meta:
        _recording.get()[1].append(Launch(kernel, grid, (first, *args), keywords))
    else:
        # The interpreter computes with NumPy, which would warn of NaNs and of masked-off lanes.
        with np.errstate(all="ignore"):
            kernel[grid](first, *args, **keywords)
