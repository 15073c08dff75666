"""Which backend can serve a tensor. Each family's ``routing`` then judges the call's size.

Routing is pure: it sees names, numbers and flags, never a tensor, so a GPU's decisions are tested
without one.
"""

from typing import Literal, NamedTuple

Backend = Literal["cpu", "triton", "stock"]

HALF_DTYPES = frozenset({"float16", "bfloat16"})
FLOAT_DTYPES = HALF_DTYPES | {"float32", "float64"}


class Place(NamedTuple):
    backend: Backend
    why_stock: str = ""


def place(
    device_type: str,
    dtype: str,
    *,
    forced: Backend | None = None,
    has_cpu_core: bool = True,
    gpu_takes_cpu_tensors: bool = False,
) -> Place:
    """Where a dense tensor can run, whatever its size. A forced backend that cannot is an error."""
    if dtype not in FLOAT_DTYPES:
        return Place("stock", f"there is no kernel for {dtype}")
    if device_type == "cuda":
        if forced == "cpu":
            raise RuntimeError("use_backend('cpu') got a tensor on a GPU")
        return Place("triton")
    if device_type != "cpu":
        return Place("stock", f"there is no kernel for the {device_type} device")
    if forced == "triton":
        if not gpu_takes_cpu_tensors:
            raise RuntimeError(
                "use_backend('triton') got a CPU tensor: move it to a GPU, "
                "or set TRITON_INTERPRET=1 before Python starts to run Triton's interpreter"
            )
        return Place("triton")
    if has_cpu_core:
        return Place("cpu")
    why = "the CPU core is not installed; `lanewise-kernels doctor` says why"
    if forced == "cpu":
        raise RuntimeError(f"use_backend('cpu') cannot work: {why}")
    return Place("stock", why)


def below(size: int, threshold: int, unit: str, setting: str) -> str | None:
    """The reason to leave a call that is smaller than a profile's threshold to stock."""
    return f"stock is faster under {threshold:,} {unit} ({setting})" if size < threshold else None
