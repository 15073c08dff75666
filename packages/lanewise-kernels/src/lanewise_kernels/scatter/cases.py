"""The scatter's launch cases: see ``lanewise_kernels.gpu.cases``."""

from collections.abc import Callable
from functools import partial

import torch

from lanewise_kernels.gpu.cases import LaunchCase
from lanewise_kernels.gpu.launch import Launch
from lanewise_kernels.scatter.gpu import scatter_add_
from lanewise_kernels.scatter.workloads import ScatterWorkload, scatter_workloads


def benchmark_cases() -> list[LaunchCase]:
    """The workloads, then an embedding's gradient, and an expert's output that needs no sort."""
    gradients = [
        ScatterWorkload("embedding", (50_257,), 768, 16_384, "zipf"),
        ScatterWorkload("short-embedding-bf16", (50_257,), 768, 2048, "zipf", "bfloat16"),
    ]
    expert = ScatterWorkload("expert-bf16", (8192,), 2048, 512, "permutation", "bfloat16")
    cases = [_case(workload) for workload in (*scatter_workloads(), expert)]
    return cases + [_case(workload, overwrite=True) for workload in gradients]


def small_cases() -> list[LaunchCase]:
    return [
        _case(workload, overwrite)
        for workload in (
            ScatterWorkload("skewed", (300,), 24, 4200, "zipf", "bfloat16", outer=2),
            ScatterWorkload("distinct", (4500,), 68, 4200, "permutation"),
            ScatterWorkload("two-indices", (20, 9), 1, 4200, "uniform"),
            ScatterWorkload("few", (70,), 1100, 7, "zipf"),
        )
        for overwrite in (False, True)[: 1 + (workload.distribution == "zipf")]
    ]


def _case(workload: ScatterWorkload, overwrite: bool = False) -> LaunchCase:
    itemsize = getattr(torch, workload.dtype).itemsize
    # The source, a key of up to four bytes, and the sort's eight-byte position.
    entry_bytes = workload.outer * workload.width * itemsize + 12
    return LaunchCase(
        workload.name + "-gradient" * overwrite,
        partial(_prepare, workload, overwrite),
        main_kernels=("sum_runs", "sum_unsorted"),
        bytes_read=workload.count * entry_bytes,
        wide_rows=workload.width >= 64 and workload.width * itemsize % 16 == 0,
        rows_summed=_tile,
    )


def _tile(launch: Launch) -> int | None:
    arguments = launch.arguments
    if launch.name == "sum_unsorted":
        return int(arguments["count"])
    return arguments["GROUPS"] * arguments["chunk"] if launch.name == "sum_runs" else None


def _prepare(
    workload: ScatterWorkload, overwrite: bool, device: torch.device
) -> Callable[[], list[torch.Tensor]]:
    shape, dtype = (workload.outer, workload.count, workload.width), getattr(torch, workload.dtype)
    if device.type == "meta":
        source = torch.empty(shape, dtype=dtype, device=device)
        indices = [source.new_empty(workload.count, dtype=torch.int64) for _ in workload.bounds]
    else:
        source = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        indices = [torch.from_numpy(index).to(device) for index in workload.indices()]

    def call() -> list[torch.Tensor]:
        dest = source.new_full((workload.outer, workload.rows, workload.width), 7)
        scatter_add_(
            dest, indices, workload.bounds, source, wrap_negative=True, overwrite=overwrite
        )
        return [dest]

    return call
