"""MIOpen's variables that decide what a run learns."""

import os

from lanewise_miopen.disk import waiting
from lanewise_miopen.workers import versions

KEEP_PARTIAL_VARIABLE = "LANEWISE_MIOPEN_KEEP_PARTIAL"

_OFF = {"0", "no", "off", "false", "disable", "disabled"}
_SOLVER_FAMILIES = (
    "MIOPEN_DEBUG_CONV_DIRECT",
    "MIOPEN_DEBUG_CONV_FFT",
    "MIOPEN_DEBUG_CONV_GEMM",
    "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM",
    "MIOPEN_DEBUG_CONV_WINOGRAD",
    "MIOPEN_DEBUG_GCN_ASM_KERNELS",
    "MIOPEN_DEBUG_HIP_KERNELS",
    "MIOPEN_DEBUG_OPENCL_CONVOLUTIONS",
)


def validate() -> None:
    """Refuse a bad value of ours before the job starts, not when it is time to merge."""
    waiting.timeout()
    versions.named_version()


def is_on(variable: str) -> bool:
    return (os.environ.get(variable) or "0").lower() not in _OFF


def solver_restriction() -> str | None:
    """A variable that makes find records partial. Those would hide better solvers later."""
    if is_on(KEEP_PARTIAL_VARIABLE):
        return None
    if is_on("MIOPEN_DEBUG_FIND_ONLY_SOLVER"):
        return "MIOPEN_DEBUG_FIND_ONLY_SOLVER"
    return next(
        (name for name in _SOLVER_FAMILIES if os.environ.get(name) and not is_on(name)), None
    )
