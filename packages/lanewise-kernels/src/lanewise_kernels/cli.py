"""The ``lanewise-kernels`` command."""

import argparse
import importlib
import importlib.metadata
import inspect
import pkgutil
import sys
from collections.abc import Sequence

from lanewise_kernels import commands
from lanewise_kernels.frameworks import MissingFrameworkError


def build_parser() -> argparse.ArgumentParser:
    """One subcommand per module of ``commands``, which import frameworks only when they run.

    Each takes ``--json``, unless its module sets ``TAKES_JSON = False``.
    """
    parser = argparse.ArgumentParser(
        prog="lanewise-kernels", description="Inspect, check and tune Lanewise's kernels."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        description = inspect.getdoc(module) or ""
        subparser = subparsers.add_parser(
            found.name, help=description.partition("\n")[0], description=description
        )
        if getattr(module, "TAKES_JSON", True):
            subparser.add_argument("--json", action="store_true", help="print the report as JSON")
        module.configure(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("lanewise-kernels")
    except importlib.metadata.PackageNotFoundError:
        return "(run from source, not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failed check and 2 for bad input."""
    args = build_parser().parse_args(argv)
    try:
        return int(args.run(args))
    except (MissingFrameworkError, commands.CommandError) as error:
        print(f"lanewise-kernels: error: {error}", file=sys.stderr)
        return 2
