"""The C++ CPU core, which an installation may lack. Importing this loads no framework."""

from typing import TYPE_CHECKING

__all__ = ["WHY_MISSING", "core"]

WHY_MISSING: str | None = None
"""Why there is no CPU core. Use ``core`` only where this is None."""

if TYPE_CHECKING:
    from lanewise_kernels import _core as core
else:
    try:
        from lanewise_kernels import _core as core
    except ImportError as error:
        core, WHY_MISSING = None, f"it cannot be loaded ({error})"
