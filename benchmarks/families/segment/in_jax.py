"""The same jobs in jitted JAX, with int32 indices."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch.utils.dlpack
from jax import Array

from benchmarks.families.scatter.donated import shared
from benchmarks.families.segment.problem import Problem
from benchmarks.harness import Contestant


def jitted(problem: Problem) -> Contestant:
    nodes = problem.nodes

    @jax.jit
    def results(x: Array, grad: Array, source: Array, target: Array) -> Sequence[Array]:
        def job(x: Array) -> Array:
            if problem.job == "gather":
                return jax.ops.segment_sum(x[source], target, nodes)
            if problem.job == "max":
                largest = jax.ops.segment_max(x, target, nodes)
                return jnp.where(largest == -jnp.inf, 0, largest)
            largest = jax.ops.segment_max(jax.lax.stop_gradient(x), target, nodes)
            terms = jnp.exp(x - largest[target])
            return terms / jax.ops.segment_sum(terms, target, nodes)[target]

        if not problem.backward:
            return (job(x),)
        out, pull_back = jax.vjp(job, x)
        return out, *pull_back(grad)

    tensors = problem.x, problem.grad, problem.source.int(), problem.target.int()
    arrays = [shared(tensor) for tensor in tensors]

    def call() -> Sequence[Array]:
        ready: Sequence[Array] = jax.block_until_ready(results(*arrays))
        return ready

    def check() -> float:
        return problem.error([torch.utils.dlpack.from_dlpack(each) for each in call()])

    return Contestant("JAX", call, check)
