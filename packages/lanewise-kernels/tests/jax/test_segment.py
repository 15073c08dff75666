"""The segment functions, against torch's in float64."""

# ruff: noqa: F811  (Imported fixtures are named again as arguments.)
import numpy as np
import pytest
import torch
from jax_testing import as_double, assert_close, integers, jax, normal, path  # noqa: F401

import lanewise_kernels.jax as lwj
import lanewise_kernels.torch as lw
from lanewise_kernels.jax.segment import functions

jnp = jax.numpy
SOURCE, TARGET = integers(0, 6, 40, seed=1), integers(0, 4, 40)


def quarters(shape, dtype="float32", seed=0):
    """So that many tie."""
    return (np.round(2 * normal(shape, seed=seed)) / 4).astype(jnp.dtype(dtype))


def assert_as_torch(call, inputs, roundings=4):
    def total(*inputs):
        result = call(lwj, *inputs, SOURCE, TARGET)
        return (
            result * (1 + jnp.arange(len(result)) % 2)[:, None].astype(result.dtype)
        ).sum(), result

    gradients, result = jax.jit(jax.grad(total, tuple(range(len(inputs))), has_aux=True))(*inputs)
    leaves = [as_double(each).requires_grad_() for each in inputs]
    exact = call(lw, *leaves, torch.tensor(SOURCE), torch.tensor(TARGET))
    upstream = (1 + torch.arange(len(exact)) % 2)[:, None].expand_as(exact)
    expected = exact, *torch.autograd.grad(exact, leaves, upstream.double())
    for got, wanted in zip((result, *gradients), expected, strict=True):
        assert got.dtype == inputs[0].dtype
        allowed = roundings * float(jnp.finfo(got.dtype).eps) * max(wanted.abs().max().item(), 1)
        torch.testing.assert_close(as_double(got), wanted.detach(), rtol=0, atol=allowed)


@pytest.mark.parametrize(
    ("reduce", "dtype"), [("sum", "bfloat16"), ("mean", "float32"), ("min", "float32")]
)
def test_segment_reduce(path, reduce, dtype):
    def call(api, src, source, target):
        return api.segment_reduce(src, target, 5, reduce=reduce)

    assert_as_torch(call, [quarters((40, 3), dtype)])


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_gather_reduce_in_chunks(path, reduce, monkeypatch):
    def call(api, x, weight, source, target):
        return api.gather_reduce(x, source, target, 5, weight=weight, reduce=reduce)

    monkeypatch.setattr(functions, "_FEWEST_EDGES_IN_A_CHUNK", 16)
    assert_as_torch(call, [quarters((6, 3)), quarters(40, seed=1)])


def test_softmax(path):
    assert_as_torch(
        lambda api, x, _, index: api.segment_softmax(x, index, 5), [normal((40, 3)) + 50]
    )


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_all_the_messages_never_exist(reduce):
    def loss(x, weight, index):
        return lwj.gather_reduce(x, index, index, len(x), weight=weight, reduce=reduce).sum()

    edges, shapes = 2**21, [((1000, 32), "f"), ((2**21,), "f"), ((2**21,), "i")]
    with jax.default_device(jax.devices("cpu")[0]):
        step = jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
    assert step.compile().memory_analysis().temp_size_in_bytes < edges * 32 * 4 / 2


def test_half_precision_does_not_stall_and_nan_wins():
    ones, index = jnp.ones(1024, "bfloat16"), np.zeros(1024, "i")
    assert lwj.segment_reduce(ones, index).tolist() == [1024]
    assert jax.grad(lambda x: lwj.gather_reduce(x, index, index)[0])(ones[:1]).tolist() == [1024]
    assert np.isnan(lwj.segment_reduce([1.0, np.nan], [0, 0], reduce="min")).all()


def test_vmap_and_forward_mode():
    def peaks(src):
        return lwj.segment_reduce(src, TARGET, reduce="max")

    src = quarters((2, 40))
    assert_close(jax.vmap(peaks)(src), np.stack([peaks(each) for each in src]))
    assert_close(jax.jacfwd(peaks)(src[0]), jax.jacrev(peaks)(src[0]))


def test_a_traced_index_out_of_range_is_dropped():
    mean = jax.jit(lambda s, t: lwj.gather_reduce([1.0, 3.0], s, t, 2, reduce="mean"))
    assert mean(np.array([0, 1, 2, -1, 0]), np.array([0, 0, 0, 1, -1])).tolist() == [2, 0]


@pytest.mark.parametrize("size", [7, 600_000], ids=["counted", "sorted by digits"])
@pytest.mark.parametrize("ascending", [False, True])
def test_a_max_drops_traced_indices_out_of_range(path, size, ascending):
    index, src = integers(-2, 10, 3000) * (size // 7), normal((3000, 3))
    index = np.sort(np.maximum(index, 0)) if ascending else index
    peaks = jax.jit(lambda *arrays: lwj.segment_reduce(*arrays, size, reduce="max"))(src, index)
    expected, inside = np.full((size, 3), -np.inf, "f"), (index >= 0) & (index < size)
    np.maximum.at(expected, index[inside], src[inside])
    np.testing.assert_array_equal(peaks, np.where(np.isinf(expected), 0, expected))


def test_on_a_cpu_a_max_runs_in_the_core(path):
    peaks = jax.jit(lambda src: lwj.segment_reduce(src, TARGET, 5, reduce="max"))
    assert ("lanewise_scatter_max" in peaks.lower(np.ones(40, "f")).as_text()) == (path == "core")


def test_softmax_of_a_traced_index_out_of_range_is_nan_and_spoils_no_other(path):
    result = jax.jit(lambda index: lwj.segment_softmax(jnp.ones(3), index, 2))(np.array([0, 2, 0]))
    np.testing.assert_array_equal(result, [0.5, np.nan, 0.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lwj.segment_reduce([1.0], [3], 2), "index 3 is out of bounds for size 2"),
        (lambda: lwj.gather_reduce([1.0], [-1], [0]), "source -1 is out of bounds"),
        (lambda: lwj.segment_softmax([1.0], [0, 0]), "index has length 2"),
        (lambda: lwj.segment_reduce([1], [0]), "src must be float16"),
        (lambda: lwj.segment_reduce([1.0], [0], reduce="prod"), "reduce must be"),
        (lambda: lwj.gather_reduce([1.0], [0], [0], weight=[1.0, 2.0]), "weight has shape"),
        (lambda: jax.jit(lwj.segment_reduce)(np.ones(1), np.zeros(1, "i")), "size must be given"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()
