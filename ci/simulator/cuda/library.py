"""The stand-in's library in this process."""

import ctypes
import functools
import os

from ci.simulator import library

PATH_VARIABLE = "LANEWISE_SIMULATED_CUDA"


def is_attached() -> bool:
    """Whether torch's ``cuda`` devices are the stand-in's."""
    return PATH_VARIABLE in os.environ


@functools.cache
def load() -> ctypes.CDLL:
    """Loading it registers the back end with torch."""
    library.load()  # It needs that library, by a name that no folder on the search path has.
    if not is_attached():
        raise RuntimeError("there are no simulated cuda devices here, since torch is not served")
    loaded = ctypes.CDLL(os.environ[PATH_VARIABLE])
    loaded.simulated_cuda_command.restype = loaded.simulated_cuda_counts.restype = ctypes.c_char_p
    loaded.simulated_cuda_resize.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    loaded.simulated_cuda_refuse_pointers.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
    return loaded


def command(name: str, value: int = 0) -> int:
    """One of those that ``command`` in native/library.cpp lists."""
    cell = ctypes.c_int64(value)
    if error := load().simulated_cuda_command(name.encode(), ctypes.byref(cell)):
        raise RuntimeError(error.decode())
    return cell.value
