"""Scatter-accumulate through `lanewise_kernels.torch`, and the CPU core's scratch memory."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

from benchmarks.harness import (
    STOCK,
    Group,
    MeanTarget,
    Measurement,
    Run,
    Workload,
    at_most,
    faster,
    within,
)
from lanewise_kernels.scatter.workloads import ScatterWorkload, scatter_workloads

_THREAD_COUNTS = (1, 2, 8, 64)
_SHARE_OF_BANDWIDTH = 0.7


def _measure_time(workload: ScatterWorkload, run: Run) -> Measurement:
    from benchmarks.families.scatter.race import measure_time

    return measure_time(workload, run)


def _measure_beside_a_busy_core(workload: ScatterWorkload, run: Run) -> Measurement:
    # It ends by itself if this process is killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin]) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, {max(os.sched_getaffinity(0))})
            return _measure_time(workload, replace(run, full=False))
        finally:
            spinner.kill()


def _measure_scratch(threads: int, run: Run) -> Measurement:
    from benchmarks.families.scatter.scratch import measure_scratch

    return measure_scratch(threads, _THREAD_COUNTS)


def _timed(workload: ScatterWorkload) -> Workload:
    targets = [faster(1, on="cpu")]
    skewed = workload.distribution in ("zipf", "equal", "text")
    targets.append(faster(5 if skewed else 1, than=STOCK, on="gpu"))
    if workload.gpu_only:
        targets.append(within(round(1 / _SHARE_OF_BANDWIDTH, 2), of="floor", on="gpu"))
    extents = [workload.outer, *workload.bounds, workload.width]
    shape = " x ".join(f"{extent:,}" for extent in extents if extent > 1)
    return Workload(
        workload.name,
        partial(_measure_time, workload),
        detail=f"{shape} {workload.dtype}; {workload.count:,} indices, {workload.distribution}",
        targets=targets,
        tags=[workload.dtype],
        devices=("gpu",) if workload.gpu_only else ("cpu", "gpu"),
    )


GROUPS = [
    Group(
        "scatter.kernels",
        "Scatter-accumulate",
        [_timed(workload) for workload in scatter_workloads()],
        description="`lw.index_put_(..., accumulate=True)`, the backward of `x[idx]`, against "
        "stock `index_put_` and every other way to do the same sum. Each element's error is "
        "relative to the size of its own sum.",
        targets=[
            MeanTarget(faster(2, on="cpu"), tag="float32"),
            MeanTarget(faster(4, on="cpu"), tag="bfloat16"),
            MeanTarget(faster(10, than=STOCK, on="cpu")),
        ],
    ),
    Group(
        "scatter.busy",
        "Scatter-accumulate beside a busy core",
        [
            replace(
                _timed(workload),
                measure=partial(_measure_beside_a_busy_core, workload),
                devices=("cpu",),
            )
            for workload in scatter_workloads()
            if not workload.gpu_only
        ],
        description="Another process keeps one core busy, as a DataLoader's worker does.",
        full_only=True,
    ),
    Group(
        "scatter.scratch",
        "Scatter scratch memory",
        [
            Workload(
                f"threads-{threads}",
                partial(_measure_scratch, threads),
                detail="the worst of the scatter workloads",
                targets=[at_most(100)],
            )
            for threads in _THREAD_COUNTS
        ],
        description="The CPU core's peak scratch memory, as a share of its bound: 32 bytes per "
        "index plus two float32 copies of the destination.",
        full_only=True,
    ),
]
