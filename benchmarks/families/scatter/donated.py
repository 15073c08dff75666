"""Contestants that scatter in JAX: jitted, with the destination donated and int32 indices."""

from collections.abc import Callable

import jax
import torch
import torch.utils.dlpack
from jax import Array

from benchmarks.families.scatter.problem import Problem
from benchmarks.harness import Contestant


def at_add(name: str, problem: Problem) -> Contestant:
    """JAX's own ``.at[].add``."""

    def add(dest: Array, arrays: list[Array], values: Array) -> Array:
        return dest.at[(*[slice(None)] * problem.dim, *arrays)].add(values)

    return donated(name, problem, add)


def donated(name: str, problem: Problem, function: Callable[..., Array]) -> Contestant:
    """``function(dest, arrays, values)`` returns the new destination."""
    scatter = jax.jit(function, donate_argnums=0)
    arrays = [shared(array.int()) for array in problem.arrays]
    values = shared(problem.values)
    dest = shared(problem.start).copy()

    def call() -> None:
        nonlocal dest
        dest = scatter(dest, arrays, values).block_until_ready()

    def check() -> float:
        nonlocal dest
        dest = shared(problem.start).copy()
        call()
        return error_of(problem, dest)

    return Contestant(name, call, check)


def shared(tensor: torch.Tensor) -> Array:
    array: Array = jax.dlpack.from_dlpack(tensor)
    return array


def error_of(problem: Problem, result: Array) -> float:
    return problem.error(torch.utils.dlpack.from_dlpack(result))
