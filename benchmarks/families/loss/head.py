"""A language model's head fused with its loss."""

from importlib import import_module

from benchmarks.harness import (
    STOCK,
    Group,
    Measurement,
    Run,
    Target,
    Workload,
    at_most,
    faster,
    within,
)

PRODUCTS = "floor"
_SHAPE = "x 768 into 50,257 classes, float32, with backward"


def _row(
    name: str,
    detail: str,
    target: Target,
    function: str,
    *arguments: float,
    full_only: bool = True,  # Most take half a minute on two cores.
) -> Workload:
    def measure(run: Run) -> Measurement:
        measure_it = getattr(import_module("benchmarks.families.loss.head_race"), function)
        measurement: Measurement = measure_it(run, *arguments)
        return measurement

    return Workload(name, measure, detail, [target], devices=("cpu", "gpu"), full_only=full_only)


GROUP = Group(
    "loss.head",
    "The head fused with its loss",
    [
        _row("head", f"1,024 {_SHAPE}", within(1.1, of=PRODUCTS), "measure_time", 0),
        _row(
            "head-masked",
            "the same with 60% of the targets ignored",
            *(faster(2.2, than=STOCK), "measure_time", 0.6),
        ),
        _row("head-memory", f"8,192 {_SHAPE}", at_most(0.125), "measure_memory", 8192),
        _row(
            "head-memory-16384",
            f"16,384 {_SHAPE}",
            *(at_most(0.0625), "measure_memory", 16_384),
        ),
        _row(
            "step-distilgpt2",
            "a training step after lw.fuse; 4 x 128 tokens, 60% of the labels masked",
            *(faster(1.4, than=STOCK), "measure_step"),
            full_only=False,
        ),
    ],
    description="`lw.linear_cross_entropy` beside a linear layer followed by `F.cross_entropy`. "
    "The floor is the three bare matrix products. Memory is the peak beyond the inputs and their "
    "gradients, in units of the float32 logits. The step has distilgpt2's architecture with "
    "random weights, and includes the optimiser.",
)
