"""``jax.export`` with symbolic sizes, and JAX's switches for finding NaNs."""

from functools import partial

import numpy as np
import pytest
from jax_testing import assert_close, integers, jax, normal, on_every_path, path  # noqa: F401

import lanewise_kernels.jax as lwj

jnp = jax.numpy


def exported(function, specs, *examples, platforms=("cpu", "rocm")):
    shapes = jax.export.symbolic_args_specs(examples, specs)
    return jax.export.export(jax.jit(function), platforms=platforms)(*shapes)


def call_on_cpu(program, *operands):
    return program.call(*jax.device_put(operands, jax.devices("cpu")[0]))


@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
def test_scatter_and_gather_with_every_size_symbolic(x64):
    def both(take, add, x, index, updates):
        gradient = jax.grad(lambda x: (take(x, index, 1) * updates).sum())(x)
        return take(x, index, 1), gradient, add(x, index, updates, 1)

    def case(outer, rows, count, width):
        index = integers(-rows, rows, (count, 2))
        return normal((outer, rows, width)), index, normal((outer, count, 2, width))

    with jax.enable_x64(x64):
        specs = ("o, r, w", "n, 2", "o, n, 2, w")
        program = exported(partial(both, lwj.take, lwj.index_add), specs, *case(1, 1, 1, 1))
        # Runs of about a hundred, then more rows than indices.
        for operands in case(2, 3, 150, 5), case(1, 40, 1, 1):
            expected = both(
                jnp.take, lambda x, i, u, _: x.at[:, i].add(u), *map(jnp.asarray, operands)
            )
            assert_close(call_on_cpu(program, *operands), expected)


def test_a_symbolic_scatter_drops_what_is_out_of_range_and_rounds_once():
    operands = jnp.zeros(3, "bfloat16"), np.array([1] * 1000 + [3, -4]), jnp.ones((), "bfloat16")
    program = exported(lwj.index_add, (None, "n", None), *operands)
    assert call_on_cpu(program, *operands).tolist() == [0, 1000, 0]


def test_the_losses_with_every_size_symbolic():
    def losses(scores, target, weight):
        options = {"weight": weight, "label_smoothing": 0.1}
        return (
            lwj.nll_loss(scores, target, weight, ignore_index=1)
            + lwj.cross_entropy(scores, target, **options)
            + lwj.cross_entropy(scores, jax.nn.softmax(2 * scores, 1), **options)
        )

    step = jax.value_and_grad(losses, (0, 2))
    operands = normal((5, 7, 3)), integers(0, 7, (5, 3)), 1 + normal(7) ** 2
    program = exported(step, ("b, c, t", "b, t", "c"), *operands)
    assert_close(call_on_cpu(program, *operands), jax.jit(step)(*operands))


def test_an_export_for_the_cpu_needs_nothing_of_ours_to_run():
    operands = normal(4), integers(0, 4, 9), normal(9)
    program = exported(lwj.index_add, None, *operands, platforms=("cpu",))
    assert "custom_call @lanewise" not in program.mlir_module()
    assert_close(call_on_cpu(program, *operands), lwj.index_add(*operands))


@on_every_path
@pytest.mark.parametrize("jit", [True, False], ids=["jit", "no jit"])
def test_debug_nans_reports_nothing_in_a_healthy_step(jit):
    target = np.array([0, -100, 2])
    masks = np.array([[0, -np.inf, 0], [-np.inf] * 3, [0] * 3], np.float32)  # One row is padding.

    def step(table, weight):
        scores = lwj.index_add(lwj.take(table, np.array([1, 1, 0])), np.array([7, 0]), 1.0)
        return lwj.cross_entropy(scores + masks, target, weight) + lwj.nll_loss(scores, target)

    with jax.debug_nans(True), jax.disable_jit(not jit):
        results = jax.value_and_grad(step, (0, 1))(normal((2, 3)), np.ones(3, np.float32))
    assert all(np.isfinite(result).all() for result in jax.tree.leaves(results))


@pytest.mark.parametrize("target", [[0, 3], [-100, -100]], ids=["not a class", "all ignored"])
def test_debug_nans_still_reports_a_loss_that_is_nan(target):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        lwj.nll_loss(normal((2, 3)), target)
