"""Scatter-accumulate through `lanewise_kernels.jax`."""

from functools import partial
from importlib.util import find_spec

from benchmarks.families.scatter import kernels
from benchmarks.harness import Group, Measurement, Run, Skip, Workload, faster
from lanewise_kernels.scatter.workloads import ScatterWorkload, scatter_workloads

_SPEED_UP = {"float32": 1, "bfloat16": 3}
_DETAILS = {workload.name: workload.detail for workload in kernels.GROUPS[0].workloads}
_GRADIENTS = ("gpt2-embedding", "gpt2-embedding-bf16")
_DEFAULT_RUN = ("histogram", "narrow", "medium", "medium-bf16", "gpt2-embedding")


def _measure(workload: ScatterWorkload, gradient: bool, run: Run) -> Measurement:
    if not find_spec("jax"):
        raise Skip("needs JAX")
    from benchmarks.families.scatter.jax_race import measure_index_add, measure_take_gradient

    return (measure_take_gradient if gradient else measure_index_add)(workload, run)


def _timed(workload: ScatterWorkload, *, gradient: bool) -> Workload:
    return Workload(
        f"{workload.name}-gradient" if gradient else workload.name,
        partial(_measure, workload, gradient),
        detail=_DETAILS[workload.name],
        targets=[faster(_SPEED_UP[workload.dtype], on="cpu")],
        tags=[workload.dtype],
        devices=("cpu", "gpu"),
        full_only=workload.name not in _DEFAULT_RUN,
    )


_ALONG_ONE_AXIS = [w for w in scatter_workloads() if len(w.bounds) == 1 and not w.gpu_only]

GROUPS = [
    Group(
        "scatter.jax",
        "Scatter-accumulate in JAX",
        [
            *(_timed(w, gradient=False) for w in _ALONG_ONE_AXIS),
            *(_timed(w, gradient=True) for w in _ALONG_ONE_AXIS if w.name in _GRADIENTS),
        ],
        description="`lwj.index_add` against `.at[].add`, both jitted and donated, with int32 "
        "indices. The gradient rows set the backward of `lwj.take` against that of `jnp.take`.",
    )
]
