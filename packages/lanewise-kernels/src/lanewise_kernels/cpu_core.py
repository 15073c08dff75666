"""What every family needs in order to hand torch's tensors to its kernels."""

import torch

from lanewise_kernels.native import REUSED_FROM_BYTES, WHY_MISSING, core

# Twice a huge page, so that the buffer covers a whole one wherever it starts.
LARGE_BYTES = 4 << 20

DTYPE_NAMES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}


class IndexOutOfRangeError(IndexError, RuntimeError):
    """Stock raises one base or the other, by operator and shape. Handlers of either still work."""


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What values of this type are summed in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages under a large CPU tensor that has not been written yet, and return it."""
    if fresh.is_cpu and fresh.nbytes >= LARGE_BYTES and WHY_MISSING is None:
        core.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def on_reused_pages(fresh: torch.Tensor) -> torch.Tensor:
    """The same, but a very large dense one takes over the last one's pages, and cannot grow."""
    if not (fresh.is_cpu and fresh.nbytes >= REUSED_FROM_BYTES and WHY_MISSING is None):
        return on_huge_pages(fresh)
    storage = torch.from_numpy(core.gradient_memory(fresh.nbytes)).untyped_storage()
    return fresh.set_(storage, 0, fresh.shape, fresh.stride())
