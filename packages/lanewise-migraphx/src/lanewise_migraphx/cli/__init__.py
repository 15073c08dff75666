"""The ``lanewise-migraphx`` command."""

import argparse
import json
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any, NoReturn

from rich.console import RenderableType

from lanewise_migraphx import drawing
from lanewise_migraphx.cli import doctor, housekeeping, tables
from lanewise_migraphx.errors import Error, printable
from lanewise_migraphx.providers import PROVIDERS
from lanewise_migraphx.search import tuning
from lanewise_migraphx.search.tables import verdict_tables
from lanewise_migraphx.store import VARIABLE

PROG = "lanewise-migraphx"
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
Result = tuple[dict[str, Any], Iterable[RenderableType], bool]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROG}: error: {printable(message)}\nSee `{self.prog} --help`.\n")


def _duration(text: str, bare_unit: str = "s") -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _SECONDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 30m, 2h or 7d")
    return float(match[1]) * _SECONDS[match[2] or bare_unit]


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _devices(text: str) -> list[int]:
    if not all(word.isdecimal() for word in _words(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of GPUs such as 0,1,2")
    return [int(word) for word in _words(text)]


def _switch(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip(), value.strip()


def _version() -> str:
    try:
        return metadata.version(PROG)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _tune(args: argparse.Namespace) -> Result:
    shapes: dict[str, list[str]] = {}
    for text in args.shape or ():
        name, _, shape = text.rpartition("=")
        shapes.setdefault(name.strip(), []).append(shape)
    passed_on = (
        *("provider", "inputs", "store", "precision", "candidates", "budget", "timeout"),
        *("measure", "tolerance", "seed", "fresh", "devices", "cluster", "check"),
    )
    options = {name: getattr(args, name) for name in passed_on}
    options["switches"] = dict(args.set or ())
    report = tuning.tune(args.model, shapes or None, progress=not args.quiet, **options)
    return report.to_dict(), verdict_tables(report.model, report.stack, report.verdicts), report.ok


def _show(args: argparse.Namespace) -> Result:
    found = housekeeping.inventory(args.store, args.model)
    return found, tables.inventory(found), True


def _prune(args: argparse.Namespace) -> Result:
    found = housekeeping.prune(
        args.store,
        args.model,
        unused_for=args.older_than,
        everything=args.all,
        dry_run=args.dry_run,
    )
    return found, tables.pruned(found), True


def _doctor(args: argparse.Namespace) -> Result:
    found = doctor.diagnose(args.provider, args.store)
    return found, tables.diagnosis(found), not found["problems"]


def _tune_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="an ONNX file")
    add(
        "--shape",
        action="append",
        metavar="NAME=1x3x224x224",
        help="an input's shape, or a named dimension's sizes (batch=1,8); "
        "repeat a name for several shapes",
    )
    add("--inputs", action="append", metavar="FILE.npz", help="real inputs; repeat for each shape")
    several: dict[str, Any] = {"action": "extend", "type": _words, "metavar": "NAME,..."}
    add("--precision", **several, help="model (the default), fp16 or bf16")
    add("--candidates", **several, help="try only these, and the default")
    time: dict[str, Any] = {"type": _duration, "metavar": "TIME"}
    add("--budget", **time, default=tuning.BUDGET, help="for all trials (default: 4h)")
    add("--timeout", **time, default=tuning.TIMEOUT, help="for one trial (default: 2h)")
    add("--measure", **time, default=tuning.MEASURE, help="for timing each finalist (default: 1s)")
    add("--tolerance", type=float, help="the error to allow (default: by precision)")
    add("--no-check", dest="check", action="store_false", help="only time, as a random model needs")
    add(
        "--set",
        action="append",
        type=_switch,
        metavar="NAME=VALUE",
        help="a MIGRAPHX_ variable for every compile; repeat for several",
    )
    add("--seed", type=int, default=0, help="for generated inputs")
    add("--fresh", action="store_true", help="run every trial again instead of resuming")
    add("--devices", type=_devices, metavar="0,1,...", help="the GPUs to use (default: all)")
    add("--cluster", metavar="ADDRESS", help="a Dask scheduler to run the trials on")
    add("--quiet", action="store_true", help="show no progress")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROG, description="Tune ONNX models for ONNX Runtime's MIGraphX provider."
    )
    parser.add_argument("--version", action="version", version=f"{PROG} {_version()}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {}
    for name, run, summary in (
        ("tune", _tune, "find, check and store the fastest configuration"),
        ("show", _show, "list what the store holds"),
        ("prune", _prune, "remove leftovers and the programs that lost"),
        ("doctor", _doctor, "check the wheel, its libraries and the environment"),
    ):
        command = commands[name] = subparsers.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        if name in ("tune", "doctor"):
            command.add_argument(
                "--provider", type=str.lower, choices=PROVIDERS, default="migraphx"
            )
        else:
            command.add_argument("model", nargs="?", help="only this model")
        command.add_argument(
            "--store", metavar="DIR", help=f"default: ${VARIABLE}, or ~/.cache/lanewise/migraphx"
        )
        command.add_argument("--json", action="store_true", help="print the report as JSON")
    _tune_arguments(commands["tune"])
    extent = commands["prune"].add_mutually_exclusive_group()
    extent.add_argument(
        "--older-than",
        type=lambda text: _duration(text, "d"),
        metavar="DAYS",
        help="also remove what has not been used for this long",
    )
    extent.add_argument("--all", action="store_true", help="remove winners too")
    commands["prune"].add_argument("--dry-run", action="store_true", help="remove nothing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failed check and 2 for bad input."""
    args = build_parser().parse_args(argv)
    # A batch system's SIGTERM gets the same orderly stop as Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        record, parts, ok = args.run(args)
    except (Error, OSError) as error:
        print(f"{PROG}: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{PROG}: interrupted; run the same command again to resume", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    try:
        if args.json:
            print(json.dumps(record, indent=2), flush=True)
        else:
            drawing.show(parts)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0 if ok else 1
