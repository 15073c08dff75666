"""The subcommands of ``lanewise-kernels``: each has ``configure(parser)`` and ``run(args)``."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


class CommandError(Exception):
    """Bad input or an unusable environment, shown as one line with no traceback."""


def report_console() -> "Console":
    """Prints text as it is, and keeps a table's rows whole when they go to a file or a pipe."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else 200
    return Console(markup=False, emoji=False, highlight=False, width=width)


def progress_console() -> "Console":
    """On stderr, so that a report stays clean."""
    from rich.console import Console

    return Console(markup=False, highlight=False, stderr=True)


def module_command(module: str) -> list[str]:
    """``python -m module``, except that a torch/ in the user's current folder is not imported.

    That is what ``-P`` does, from Python 3.11.
    """
    start = "import sys; sys.path[:] = filter(None, sys.path); import runpy"
    return [sys.executable, "-c", f"{start}; runpy.run_module({module!r}, run_name='__main__')"]
