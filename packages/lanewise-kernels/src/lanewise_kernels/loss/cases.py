"""Calls of the loss launchers, for ``inspect`` and for the compile, race and capture checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from lanewise_kernels.gpu.cases import LaunchCase
from lanewise_kernels.gpu.launch import launch_device
from lanewise_kernels.loss import gpu
from lanewise_kernels.loss.plan import LAUNCH_POLICIES, LossGpuTuning
from lanewise_kernels.loss.tensors import MEAN, NONE, Loss, Options, empty_gradient, empty_outputs
from lanewise_kernels.loss.workloads import LossWorkload, loss_workloads, policy_workloads


def benchmark_cases() -> list[LaunchCase]:
    """The loss workloads, then each launch policy at each batch size."""
    cases = [_benchmark_case(workload) for workload in loss_workloads()]
    for workload in policy_workloads():
        cases += [
            LaunchCase(f"{workload.name}/{policy}", partial(_prepare, workload, tuning=tuning))
            for policy, tuning in LAUNCH_POLICIES.items()
        ]
    return cases


def small_cases() -> list[LaunchCase]:
    """Every layout, whole and split, plainly and with every option."""
    shapes = {
        "narrow": (300, 5),
        "medium": (140, 21),
        "wide": (3, 1031),
        "spatial": (2, 5, 70),
        "long-columns": (2, 37, 3),
    }
    workloads = [LossWorkload(name, "cross_entropy", shape) for name, shape in shapes.items()]
    workloads += [
        LossWorkload(f"nll-{name}", "nll_loss", shapes[name])
        for name in ("narrow", "wide", "spatial")
    ]
    tuning = {"waves": 1, "vectors_per_lane": 2, "rows_per_lane": 2, "single_workgroup_rows": 100}
    return [
        LaunchCase(
            workload.name + "-with-options" * options,
            partial(_prepare, workload, tuning=tuning, with_options=options),
        )
        for workload in workloads
        for options in (False, True)
    ]


def _benchmark_case(workload: LossWorkload) -> LaunchCase:
    itemsize = getattr(torch, workload.dtype).itemsize
    if workload.operation == "nll_loss":
        bytes_read = math.prod(workload.target_shape) * (8 + itemsize)
    else:
        bytes_read = workload.elements * itemsize
    wide = workload.operation == "cross_entropy" and workload.classes >= 1024
    first_pass = "cross_entropy_scan_wide" if wide else "loss_reduce_rows"
    return LaunchCase(
        workload.name,
        partial(_prepare, workload, tuning={}),
        main_kernels=(first_pass, "loss_gradient") if workload.backward else (first_pass,),
        bytes_read=bytes_read,
        wide_rows=wide,
    )


def _prepare(
    workload: LossWorkload,
    device: torch.device,
    *,
    tuning: Mapping[str, int],
    with_options: bool = False,
) -> Callable[[], Sequence[Tensor]]:
    scores = torch.empty(workload.shape, dtype=getattr(torch, workload.dtype), device=device)
    target = torch.empty(workload.target_shape, dtype=torch.int64, device=device)
    if device.type != "meta":
        scores.normal_(generator=torch.Generator(device).manual_seed(0))
        target.copy_(torch.from_numpy(workload.targets()))
    softmax = workload.operation == "cross_entropy"
    loss = Loss.CROSS_ENTROPY if softmax else Loss.NLL
    options, weight = Options(loss, MEAN, -100, 0.0), None
    if with_options:
        options = Options(loss, NONE, 1, 0.1 * softmax)
        weight = torch.linspace(0.5, 2, workload.classes, device=device)

    def call() -> Sequence[Tensor]:
        with LossGpuTuning.override(launch_device(scores), **tuning):
            outputs = empty_outputs(scores, target, options, widen=False)
            gpu.forward(scores, target, weight, options, outputs)
            if not workload.backward:
                return outputs
            upstream, gradient = torch.ones_like(outputs.loss), empty_gradient(scores)
            gpu.backward(upstream, scores, target, weight, *outputs[1:], options, gradient)
            return (*outputs, gradient)

    return call
