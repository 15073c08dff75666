"""The ``lanewise-miopen`` command."""

import os
import sys
from collections.abc import Sequence

from lanewise_miopen.cli import launcher
from lanewise_miopen.report import explain, tell


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failed check and 2 for bad input; ``run`` as its command."""
    try:
        match list(sys.argv[1:] if argv is None else argv):
            # These two start every rank, and argparse would add half a Python start to each.
            case ["run", "--", program, *arguments] if program:
                return launcher.run([program, *arguments], None)
            case ["run", "--store", store, "--", program, *arguments] if program and store != "--":
                return launcher.run([program, *arguments], store)
            case words:
                from lanewise_miopen.cli import commands

                return commands.dispatch(words)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError) as error:
        tell(f"error: {explain(error)}")
        return 2
    except KeyboardInterrupt:
        return 130
