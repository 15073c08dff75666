"""Scatter-accumulate: the functions, their JAX forms, and unchanged code under `enable()`."""

from benchmarks.families.scatter import in_jax, kernels, unchanged

GROUPS = [*kernels.GROUPS, *in_jax.GROUPS, *unchanged.GROUPS]
