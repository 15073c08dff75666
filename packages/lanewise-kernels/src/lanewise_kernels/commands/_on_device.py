"""What ``check`` and ``tune`` share."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lanewise_kernels.commands import CommandError, _arguments
from lanewise_kernels.devices import Device, describe
from lanewise_kernels.frameworks import require
from lanewise_kernels.trials.load import LoadWatch

if TYPE_CHECKING:
    from lanewise_kernels.trials.bench import Bench

_ELEMENTS = range(2**12, 2**28 + 1)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="cpu, cuda:N for any GPU, or a GPU's model or architecture "
        "(default: the first GPU, or else the CPU)",
    )
    _arguments.add_only(parser)
    parser.add_argument(
        "--elements",
        type=_arguments.count,
        metavar="N",
        help="the size of the largest inputs, such as 2^16, 64k or 1e6 "
        "(default: 2^26 on a GPU, 2^23 on a CPU)",
    )


def open_bench(args: argparse.Namespace) -> "Bench":
    if args.elements is not None and args.elements not in _ELEMENTS:
        raise CommandError(
            f"--elements must be from {_ELEMENTS[0]} to {_ELEMENTS[-1]}, not {args.elements}"
        )
    torch = require("torch")
    from lanewise_kernels.trials.bench import Bench, DeviceError

    gpus = [describe(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    if not (device := find_device(args.device, gpus)):
        choices = ["cpu", *(f"cuda:{i} ({gpu.name}, {gpu.target})" for i, gpu in enumerate(gpus))]
        raise CommandError(
            f"torch {torch.__version__} sees no device {args.device!r}: "
            f"choose from {', '.join(choices)}"
        )
    try:
        return Bench.open(device, args.elements)
    except DeviceError as error:
        raise CommandError(str(error)) from None


def find_device(name: str | None, gpus: Sequence[Device]) -> str | None:
    """torch's name for the device that the user means, if it is there."""
    if name is None:
        return "cuda:0" if gpus else "cpu"
    name = name.strip().lower()
    if name in ("cpu", "cpu:0"):
        return "cpu"
    if numbered := re.fullmatch(r"(?:(?:cuda|gpu|hip|rocm):?)?(\d{0,4})", name):
        index = int(numbered[1] or 0)
        return f"cuda:{index}" if name and index < len(gpus) else None
    # A model means that model, not another of its architecture.
    target = _arguments.target_named(name) or name.partition(":")[0]
    for index, gpu in enumerate(gpus):
        same_model = f" {name} " in f" {gpu.name.lower().replace('/', ' ')} "
        if same_model or (name.startswith(("gfx", "sm")) and target == gpu.target):
            return f"cuda:{index}"
    return None


def surroundings(bench: "Bench") -> dict[str, Any]:
    """The start of each report."""
    return {"device": bench.description._asdict(), "versions": bench.versions()}


def warn_if_busy(watch: LoadWatch) -> list[str]:
    """On stderr, and for the report."""
    if not (warning := watch.warning()):
        return []
    print(f"lanewise-kernels: warning: {warning}", file=sys.stderr)
    return [warning]


def heading(report: dict[str, Any]) -> str:
    device = report["device"]
    units = f", {device['compute_units']} compute units" if device["compute_units"] else ""
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    return f"{device['name']} ({device['target']}{units})\n{versions}"
