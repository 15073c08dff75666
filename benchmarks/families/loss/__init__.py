"""NLL loss and cross-entropy through `lanewise_kernels.torch`: time, memory and launch policies."""

from functools import partial
from importlib import import_module

from benchmarks.families.loss import head
from benchmarks.harness import (
    HUGE_PAGES,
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
from lanewise_kernels.loss.workloads import LossWorkload, loss_workloads, policy_workloads

_TIMES_THE_FASTEST_PEER = {
    "nll-forward": 1.4,
    "nll-spatial-forward": 1.4,
    "nll": 2,
    "nll-spatial": 2,
    "cross-entropy": 2,
    "cross-entropy-spatial": 2.5,
    "cross-entropy-gpt2": 2.5,
    "cross-entropy-gpt2-bf16": 3,
}
_SHARE_OF_BANDWIDTH = 0.7
_WORKLOADS = {workload.name: workload for workload in loss_workloads()}


def _measure(what: str, workload: LossWorkload, run: Run, **options: bool) -> Measurement:
    measure = getattr(import_module("benchmarks.families.loss.race"), f"measure_{what}")
    measurement: Measurement = measure(workload, run, **options)
    return measurement


def _detail(workload: LossWorkload) -> str:
    shape = " x ".join(f"{extent:,}" for extent in workload.shape)
    return f"{shape} {workload.dtype}, {'with backward' if workload.backward else 'forward'}"


def _targets(workload: LossWorkload) -> list[Target]:
    if workload.gpu_only:
        return [within(round(1 / _SHARE_OF_BANDWIDTH, 2), of="floor")]
    if workload.name not in _TIMES_THE_FASTEST_PEER:
        return [within(2, of=STOCK)]
    times = _TIMES_THE_FASTEST_PEER[workload.name]
    return [faster(times, on="cpu"), faster(1, than=STOCK, on="gpu")]


_KERNELS = Group(
    "loss.kernels",
    "NLL loss and cross-entropy",
    [
        Workload(
            workload.name,
            partial(_measure, "time", workload),
            detail=_detail(workload),
            targets=_targets(workload),
            devices=("gpu",) if workload.gpu_only else ("cpu", "gpu"),
        )
        for workload in _WORKLOADS.values()
    ],
    description="The mean loss from `lw.nll_loss` and `lw.cross_entropy`. The error is that of the "
    "loss or of any element of its gradient, relative to that value. Lanewise hands the tiny "
    "calls to stock.",
)

_UNCHANGED = Group(
    "loss.unchanged",
    "Losses in unchanged PyTorch code",
    [
        Workload(
            workload.name,
            partial(_measure, "unchanged", workload),
            detail=_detail(workload),
            targets=[target],
            devices=("cpu", "gpu"),
            slow_on_cpu=workload.name == "cross-entropy-gpt2",
        )
        for workload, target in (
            (_WORKLOADS["cross-entropy-gpt2"], faster(2.5, than=STOCK, on="cpu")),
            (
                LossWorkload("nll-256-rows", "nll_loss", (256, 50_257)),
                faster(1, than=STOCK, on="cpu"),
            ),
            (LossWorkload("nll-64-rows", "nll_loss", (64, 50_257)), within(1.1, of=STOCK)),
        )
    ],
    description="`F.nll_loss` and `F.cross_entropy` with and without `lw.enable()`. Lanewise hands "
    "the last call to stock.",
)

_MEMORY = Group(
    "loss.memory",
    "Cross-entropy's peak memory",
    [
        Workload(
            name + "-autocast" * autocast + "-enable" * routed,
            partial(_measure, "memory", _WORKLOADS[name], autocast=autocast, routed=routed),
            detail=_detail(_WORKLOADS[name])
            + ", under autocast" * autocast
            + ", under enable()" * routed,
            targets=[at_most(1.1)],
            full_only=not routed,
            devices=("cpu", "gpu"),
        )
        for name, autocast, routed in (
            ("cross-entropy-gpt2", False, False),
            ("cross-entropy-gpt2", False, True),
            ("cross-entropy-gpt2-bf16", True, False),
        )
    ],
    description="The most memory in use beyond the logits during a forward and backward, in units "
    "of the logits' size. The gradient alone is 1.",
)

_POLICIES = Group(
    "loss.launch",
    "NLL launch policies",
    [
        Workload(
            workload.name,
            partial(_measure, "policies", workload),
            detail=_detail(workload),
            devices=("gpu",),
        )
        for workload in policy_workloads()
    ],
    description="One kernel launched three ways: one workgroup of 32 threads, one workgroup sized "
    "by PyTorch's rule, and Lanewise's plan, which goes on to many workgroups.",
)

GROUPS = [
    _KERNELS,
    _KERNELS.variant("huge-pages", "Losses, with huge pages for all", HUGE_PAGES),
    _UNCHANGED,
    _MEMORY,
    _POLICIES,
    head.GROUP,
]
