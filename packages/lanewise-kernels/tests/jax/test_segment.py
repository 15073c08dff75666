"""The segment functions, against torch's in float64."""

# ruff: noqa: F811  (Imported fixtures are named again as arguments.)
import numpy as np
import pytest
import torch
from jax_testing import as_double, assert_close, integers, jax, normal, path, run_once  # noqa: F401

import lanewise_kernels.jax as lwj
import lanewise_kernels.torch as lw
from lanewise_kernels.jax.segment import sums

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

    monkeypatch.setattr(sums, "_EDGES_IN_A_CHUNK", 16)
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


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_padding_edges_change_no_value_and_no_gradient(path, reduce):
    def loss(x, scores, source, target):
        attention = lwj.segment_softmax(scores, target, 5)
        weight = attention * jnp.where(scores == scores, 1, np.nan)
        total = lwj.gather_reduce(x, source, target, 5, weight=weight, reduce=reduce)
        return (total**2).sum(), attention

    x, scores = normal((6, 2, 3)), normal((40, 2))
    padded = np.append(scores, [[np.nan] * 2, [1e4] * 2], 0).astype("f")
    step = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
    ends = np.append(SOURCE, [0, 6]), np.append(TARGET, [-1, 5])
    (total, attention), (for_x, for_scores) = step(x, padded, *ends)
    found = (total, attention[:40]), (for_x, for_scores[:40])
    assert_close(found, step(x, scores, SOURCE, TARGET))
    assert not np.any([attention[40:], for_scores[40:]])


def test_under_jit_a_constant_index_may_be_padded():
    index = np.array([0, -1, 3, 2**32])
    assert jax.jit(lambda: lwj.segment_reduce(jnp.ones(4), index, 3))().tolist() == [1, 0, 0]


@pytest.mark.parametrize("shape", [(40,), (40, 2), (40, 1, 3), (40, 2, 3)], ids=str)
def test_second_derivatives_and_vmap_of_a_gathered_sum(shape):
    def plain(x, source, target, size, weight):
        weight = weight.reshape(*shape, *[1] * (3 - len(shape)))
        return jax.ops.segment_sum(x[source] * weight, target, size)

    def derivatives(function):
        def loss(x, weight):
            return jnp.sin(function(x, SOURCE, TARGET, 5, weight=weight) / 9).sum()

        def of_slopes(*inputs):
            return sum((each**2).sum() for each in jax.grad(loss, (0, 1))(*inputs))

        def both(x, weight):
            batch = jax.vmap(jax.grad(loss, (0, 1)), (0, None))
            return jax.grad(of_slopes, (0, 1))(x[0], weight), batch(x, weight)

        # As arguments, since JAX 0.8 gets the plain batch wrong when it folds constants.
        return run_once(both)(normal((2, 6, 2, 3)), normal(shape))

    assert_close(derivatives(lwj.gather_reduce), derivatives(plain))


X, LABELS = np.ones((4, 3), jnp.bfloat16), np.array([0, 2, 1, 0], np.int32)
STRICTLY = {
    "mean": lambda x: lwj.segment_reduce(x, LABELS, 3, reduce="mean"),
    "min": lambda x: lwj.gather_reduce(x, LABELS, LABELS, 3, weight=x[:, 0], reduce="min"),
    "sum": lambda x: lwj.gather_reduce(x, LABELS.astype("uint8"), LABELS, 3, weight=x[:, 0]),
    "softmax": lambda x: lwj.segment_softmax(x, LABELS, 3),
    "index_add": lambda x: lwj.index_add(lwj.index_add(x, LABELS, x[0]), LABELS, 1.0),
    "take": lambda x: lwj.take(x, LABELS.astype("uint32"), 1),
    "nll": lambda x: lwj.nll_loss(x, LABELS, weight=x[0]),
    "smoothed": lambda x: lwj.cross_entropy(x, LABELS, weight=x[0], label_smoothing=0.1),
    "probabilities": lambda x: lwj.cross_entropy(x, x, weight=x[0], label_smoothing=0.1),
}


@pytest.mark.parametrize("name", STRICTLY)
def test_the_strict_modes_of_promotion(path, name):
    def slope(x):
        return jax.grad(lambda x: (STRICTLY[name](x) ** 2).sum())(x)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.jit(lambda x: jax.jvp(slope, (x,), (x,))).lower(X)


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
