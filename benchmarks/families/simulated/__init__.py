"""What the GPU path costs, counted on the simulator of gfx942. None of it is a GPU's time.

The simulator is test equipment, so it runs in a process of its own: see ``ci/simulator/costs``.
"""

import functools
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from benchmarks import ROOT
from benchmarks.harness import (
    Group,
    Measurement,
    Run,
    Skip,
    Target,
    Workload,
    WrongResult,
    at_most,
    quantity,
    within,
)
from benchmarks.results import Series

_CANNOT_BUILD = 77
_HOST_ONLY = ["--no-jax", "--no-execute"]
_OPTIONS = {"host": _HOST_ONLY, "compilations": _HOST_ONLY, "xla": []}
_ON_CUDA = ("logits", "head", "steps")
_SIDE_BY_SIDE = (_ON_CUDA, ("device", "xla"))  # Counts, unlike times, cannot disturb each other.
_NO_DEVICES = re.compile(r"No cuda devices are simulated: .*?\.(?= )")
_NOT_YET_WRITTEN = re.compile(r"AttributeError: module 'lanewise_kernels[\w.]*' has no attribute")
_UNIT = "stock's 2 x 2 cross-entropy on the CPU"


def _simulate(module: str) -> subprocess.CompletedProcess[str]:
    together = next((each for each in _SIDE_BY_SIDE if module in each), (module,))
    return _simulate_together(together)[together.index(module)]


@functools.cache
def _simulate_together(modules: tuple[str, ...]) -> list[subprocess.CompletedProcess[str]]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_run, modules))


def _run(module: str) -> subprocess.CompletedProcess[str]:
    script = ("--run", "-m", "ci.simulator.costs", module)
    command = [sys.executable, "-m", "ci.simulator", *_OPTIONS.get(module, ["--no-jax"]), *script]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def _figure(module: str, name: str) -> Any:
    done = _simulate(module)
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])[name]
    lines = done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}"]
    if done.returncode == _CANNOT_BUILD:
        raise Skip(f"not measured. {lines[0]}")
    if module in _ON_CUDA and (why := _NO_DEVICES.search(done.stderr)):
        raise Skip(f"not measured. {why[0]}")
    if _NOT_YET_WRITTEN.match(lines[-1]):
        raise ImportError("these kernels lack what the simulator calls", name="lanewise_kernels")
    print(done.stderr, file=sys.stderr)
    raise (WrongResult if "AssertionError" in done.stderr else RuntimeError)(lines[-1])


def _host_time(name: str, detail: str, units: float) -> Workload:
    def measure(run: Run) -> Measurement:
        times = _figure("host", name)
        series = [
            Series("Lanewise", "lanewise", times["ours"]),
            Series(_UNIT, "stock", times["unit"]),
        ]
        return Measurement("seconds", series)

    return Workload(name, measure, detail, [within(units)])


def _count(module: str, name: str, unit: str, detail: str, most: float | None = None) -> Workload:
    targets = [] if most is None else [at_most(most)]
    return Workload(name, lambda run: quantity(unit, _figure(module, name)), detail, targets)


def _beside_rivals(module: str, name: str, unit: str, detail: str, target: Target) -> Workload:
    def measure(run: Run) -> Measurement:
        peers = _figure(module, name)
        ours, stock = peers.pop("Lanewise"), peers.pop("stock")
        note = "liger-kernel is not installed." if peers and "Liger" not in peers else ""
        return quantity(unit, ours, ("stock", stock), peers, note=note)

    return Workload(name, measure, detail, [target])


def _compilations(loop: str, detail: str) -> Workload:
    row = _count("compilations", f"compilations-{loop}", "kernels", f"1,500 calls: {detail}", 8)
    return replace(row, full_only=True)


_LOOPS = {
    "embedding": "an embedding's gradient, 8 x 16 to 2,048 tokens",
    "graph": "index_add of width 128, up to 100,000 nodes with 10 edges each",
    "language-model": "cross-entropy of 50,257 classes, 1 to 4 x 16 to 2,048 rows",
    "contrastive": "cross-entropy of N x N, N from 2 to 2,048",
    "segmentation": "cross-entropy of 1 to 8 x 21 x 200 to 520 x 200 to 520",
    "nll": "NLL of 1,000 classes, up to 20,000 rows",
}
_SCORES = {
    "few-classes": "50,000 x 10",
    "few-classes-bf16": "50,000 x 10, bfloat16",
    "spatial": "2 x 21 x 96 x 96",
    "vocabulary-bf16": "16 x 50,257, bfloat16",
}
_SMALL, _SORTED = "4,096 x 64 into 2,000 rows", "20,000 x 64 into 4,000 rows"
_LINES = "x the bytes used"
_LOGITS = "cross-entropy of 64 x 32,000 bfloat16"
_HEADS = {
    "few-rows": "64 x 1,024 x 8,192",
    "even": "256 x 256 x 2,048",
    "many-rows": "1,024 x 32 x 2,048",
}
_NETWORKS = {"gcn": "GCN", "gat": "GAT", "sage": "GraphSAGE"}

GROUPS = [
    Group(
        "simulated.host",
        "The host's work for a GPU call, simulated",
        [
            _host_time("host-index-add", "512 indices, bfloat16", 1),
            _host_time("host-sorted-index-add", "16,384 indices", 1.5),
            _host_time("host-embedding-gradient", "16,384 indices, under enable()", 1.5),
            _host_time("host-nll", "8,192 rows, with backward", 2.5),
            _host_time("host-cross-entropy", "1,000 classes, bfloat16, with backward", 2.5),
            *(_compilations(name, detail) for name, detail in _LOOPS.items()),
        ],
        description="Simulated: Triton's real driver launches on a stand-in for gfx942 where "
        "launches do nothing. Times are the host's alone, without HIP's own share, and are not a "
        f"GPU's time. The yardstick in the place of stock is {_UNIT}, with its backward.",
    ),
    Group(
        "simulated.kernels",
        "What the GPU kernels execute, simulated",
        [
            _count("device", "launches-small-scatter", "launches", _SMALL, 1),
            _count("device", "sorts-small-scatter", "sorts", _SMALL, 0),
            _count("device", "instructions-small-scatter", "instructions", _SMALL),
            _count("device", "instructions-sorted-scatter", "instructions", _SORTED),
            _count("device", "lines-keys", _LINES, f"cache lines of the keys; {_SORTED}", 1.5),
            _count(
                "device",
                "stores-embedding-gradient",
                "x the table",
                "8,192 x 64 into 20,000 rows",
                1.1,
            ),
            *(
                _count(
                    "device", f"lines-{name}", _LINES, f"cache lines of cross-entropy; {shape}", 1.5
                )
                for name, shape in _SCORES.items()
            ),
            *(
                _count("device", f"instructions-{name}", "instructions", f"cross-entropy; {shape}")
                for name, shape in _SCORES.items()
            ),
            _count("xla", "jax-instructions", "x .at[].add", f"JAX's index_add; {_SORTED}", 5),
            _count("xla", "jax-bytes-loaded", "x .at[].add", f"JAX's index_add; {_SORTED}", 2.5),
        ],
        description="Simulated: counts from executing gfx942 machine code on a stand-in, after the "
        "result has been checked. They are costs, and not a GPU's time. An instruction is a whole "
        "wave's. Losses include their backward. torch's sort and assertion are not counted.",
    ),
    Group(
        "simulated.cuda",
        "Whole calls on device=cuda beside their rivals, simulated",
        [
            _beside_rivals("logits", "passes-cross-entropy", "passes", _LOGITS, at_most(4.1)),
            _beside_rivals(
                "logits",
                "passes-cross-entropy-compiled",
                "passes",
                f"{_LOGITS}, compiled under enable()",
                at_most(3.2),
            ),
            _beside_rivals("logits", "waits-cross-entropy", "waits", _LOGITS, at_most(0)),
            *(
                _beside_rivals(
                    "head",
                    f"memory-head-{name}",
                    "bytes",
                    f"the fused head's peak; rows x hidden x classes of {size}, bfloat16",
                    within(1.1),
                )
                for name, size in _HEADS.items()
            ),
            *(
                _beside_rivals(
                    "steps",
                    f"launches-{name}",
                    "launches",
                    f"a fused step of two {kind} layers; 300 nodes, 3,000 edges",
                    within(1.2),
                )
                for name, kind in _NETWORKS.items()
            ),
            _beside_rivals(
                "steps",
                "waits-language-model",
                "waits",
                "a fused step of a two-layer Llama; 4 x 80 tokens, none of them ignored",
                at_most(0),
            ),
        ],
        description="Simulated: counts from a stand-in for torch's cuda device on gfx942, after "
        "the result has been checked. They are costs, and not a GPU's time. Each is a second call, "
        "with its backward. One of torch's operators counts as one launch, which moves each of its "
        "inputs and results once. Passes are all bytes moved over those of the logits, which Liger "
        "overwrites. A wait is the host's, for the device. Peak memory leaves out the inputs.",
    ),
]
