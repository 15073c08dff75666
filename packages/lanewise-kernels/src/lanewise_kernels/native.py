"""The C++ CPU core, which an installation may lack. Importing this loads no framework."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = ["MAX_SCATTER_INDICES", "REUSED_FROM_BYTES", "WHY_MISSING", "core"]

MAX_SCATTER_INDICES = 2**32 - 1
"""Every backend holds positions in an index in 32 bits."""
REUSED_FROM_BYTES = 32 << 20
"""Below this glibc keeps freed memory itself; from here on it maps every allocation afresh."""

WHY_MISSING: str | None = None
"""Why there is no CPU core. Use ``core`` only where this is None."""


def _explain(error: ImportError) -> str:
    if not isinstance(error, ModuleNotFoundError):
        return f"it cannot be loaded ({error})"
    try:  # CMakeLists.txt leaves this in the core's place.
        reason = Path(__file__).with_name("why_no_core.txt").read_text("utf-8", "replace")
    except OSError:
        return "it was not built for this Python"
    return f"it was not built, because {' '.join(reason.split())}"


if TYPE_CHECKING:
    from lanewise_kernels import _core as core
else:
    try:
        core = importlib.import_module("lanewise_kernels._core")
    except ImportError as error:
        core, WHY_MISSING = None, _explain(error)
