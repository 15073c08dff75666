"""What every call from a torch tensor into the C++ core needs."""

from collections.abc import Callable

import torch

from lanewise_kernels.native import WHY_MISSING, core

# Twice a huge page, so that the buffer covers a whole one wherever it starts.
LARGE_BYTES = 4 << 20

DTYPE_NAMES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}

READS_WITHOUT_COPYING = hasattr(torch.Tensor, "const_data_ptr")
address: Callable[[torch.Tensor], int] = getattr(
    torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr
)
"""Of a tensor that is only read. ``data_ptr`` would make a copy-on-write tensor take its copy."""


def on_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """Ask for huge pages under a large CPU tensor that has not been written yet, and return it."""
    if fresh.is_cpu and fresh.nbytes >= LARGE_BYTES and WHY_MISSING is None:
        core.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh
