"""Give large CPU tensors huge pages as torch zeroes them.

The gradient of ``x[idx]`` starts as fresh zeros, and faulting them in can cost more than the sum.
``zero_`` is their first write. C++ calls it from OpenMP threads, where Python could deadlock on the
GIL, so the hook is in the CPU core, and is registered through torch's stable C interface.
"""

import functools
import warnings

import torch

from lanewise_kernels import native
from lanewise_kernels.cpu_core import LARGE_BYTES
from lanewise_kernels.torch import _compat

# In the order of `TorchSymbols` in csrc/torch/huge_zeros.cpp.
_SYMBOLS = (
    "aoti_torch_library_init_impl",
    "aoti_torch_library_impl",
    "aoti_torch_delete_library_object",
    "aoti_torch_get_data_ptr",
    "aoti_torch_get_numel",
    "aoti_torch_get_dtype",
    "aoti_torch_dtype_element_size",
    "aoti_torch_get_storage_size",
    "_ZN2at6native5zero_ERNS_6TensorE",  # at::native::zero_, the kernel that we stand in front of.
)


def switch(on: bool) -> None:
    """Does nothing without the CPU core, or with a torch that lacks a symbol."""
    if native.WHY_MISSING is not None:
        return
    if not on:
        native.core.unhook_zero()
    elif symbols := _prepare():
        native.core.hook_zero(symbols, LARGE_BYTES)


@functools.cache
def _prepare() -> list[int] | None:
    # Torch warns of the first kernel that is replaced, and from C it would go straight to stderr.
    library = torch.library.Library("lanewise", "FRAGMENT")
    library.define("replaced() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            library.impl("replaced", lambda: None, "CPU", allow_override=True)
    _compat.unregister(library)
    return _compat.libtorch_symbols(*_SYMBOLS)
