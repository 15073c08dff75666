"""Choose where a call runs, and count where calls ran."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

from lanewise_kernels.devices import gpu_for_cpu_tensors

Backend = Literal["cpu", "triton", "stock"]

FLOAT_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})

# Process-wide rather than per thread, because autograd runs a GPU backward on its own threads.
_forced: Backend | None = None
_calls: dict[str, dict[Backend, int]] = defaultdict(lambda: dict.fromkeys(get_args(Backend), 0))


@contextmanager
def use_backend(backend: Literal["cpu", "triton"]) -> Iterator[None]:
    """Force one backend at every size, in all threads, for the duration of the block.

    ``"triton"`` takes CPU tensors when ``TRITON_INTERPRET=1`` is set.
    """
    global _forced
    if backend not in ("cpu", "triton"):
        raise ValueError(f"backend must be 'cpu' or 'triton', not {backend!r}")
    previous, _forced = _forced, backend
    try:
        yield
    finally:
        _forced = previous


def is_forced() -> bool:
    """Whether size thresholds are off because ``use_backend`` is active."""
    return _forced is not None


def backend_for(tensor: torch.Tensor) -> Backend:
    """The backend that can serve this tensor's device and dtype, whatever its size."""
    if tensor.dtype not in FLOAT_DTYPES or tensor.layout != torch.strided:
        return "stock"
    if tensor.is_cpu:
        if _forced == "triton" and gpu_for_cpu_tensors() is None:
            raise RuntimeError(
                "use_backend('triton') got a CPU tensor: move it to a GPU, "
                "or set TRITON_INTERPRET=1 before Python starts to run Triton's interpreter"
            )
        return _forced or "cpu"
    if tensor.is_cuda:
        if _forced == "cpu":
            raise RuntimeError(f"use_backend('cpu') got a tensor on {tensor.device}")
        return "triton"
    return "stock"


def count(operation: str, backend: Backend) -> None:
    """Record one call."""
    _calls[operation][backend] += 1


def stats() -> dict[str, dict[Backend, int]]:
    """Calls so far, as ``{operation: {"cpu": n, "triton": n, "stock": n}}``."""
    return {operation: dict(counts) for operation, counts in list(_calls.items())}
