"""Scatter-accumulate: the functions, their JAX forms, and unchanged code under `enable()`."""

from benchmarks.families.scatter import in_jax, kernels, sweep, unchanged

GROUPS = [*kernels.GROUPS, *sweep.GROUPS, *in_jax.GROUPS, *unchanged.GROUPS]
