"""The CPU core's scratch memory, against its bound."""

from functools import cache

import torch

import lanewise_kernels.torch as lw
from benchmarks.families.scatter.problem import Problem
from benchmarks.harness import Measurement, quantity
from lanewise_kernels import _core
from lanewise_kernels.scatter.workloads import scatter_workloads

_BYTES_PER_INDEX = 32
_BYTES_PER_DESTINATION_ELEMENT = 2 * 4


def measure_scratch(threads: int, thread_counts: tuple[int, ...]) -> Measurement:
    share, name = max(_shares(thread_counts)[threads])
    return quantity("% of the bound", 100 * share, note=f"the worst is {name}")


@cache
def _shares(thread_counts: tuple[int, ...]) -> dict[int, list[tuple[float, str]]]:
    """All thread counts at once, since making a workload takes longer than running it."""
    shares: dict[int, list[tuple[float, str]]] = {threads: [] for threads in thread_counts}
    usual = torch.get_num_threads()
    for workload in scatter_workloads():
        if workload.gpu_only:
            continue
        problem = Problem(workload, "cpu")
        bound = _BYTES_PER_INDEX * workload.count
        bound += _BYTES_PER_DESTINATION_ELEMENT * problem.dest.numel()
        for threads in thread_counts:
            torch.set_num_threads(threads)
            _core.peak_scratch_bytes()
            with lw.use_backend("cpu"):
                lw.index_put_(problem.dest, problem.indices, problem.values, accumulate=True)
            shares[threads].append((_core.peak_scratch_bytes() / bound, workload.name))
        torch.set_num_threads(usual)
    return shares
