"""`nll_loss` and `cross_entropy`, on every path."""

# ruff: noqa: F811  (Imported fixtures are named again as arguments.)
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax_testing import (
    DTYPES,
    as_double,
    assert_close,
    assert_rounded_once,
    integers,
    jax,
    lowered,
    normal,
    on_every_path,
    on_the_core,
    path,  # noqa: F401
    reference,  # noqa: F401
    run_once,
)

import lanewise_kernels.jax as lwj

jnp = jax.numpy
for_both_losses = pytest.mark.parametrize("name", ["nll_loss", "cross_entropy"])


@partial(jax.jit, static_argnums=(0, 4))
def _loss_and_gradient(name, scores, target, weight, options):
    loss, pullback = jax.vjp(
        lambda x: getattr(lwj, name)(x, target, weight, **dict(options)), scores
    )
    return loss, pullback(jnp.full_like(loss, 1.5))[0]


def loss_and_gradient(name, scores, target, weight=None, **options):
    return _loss_and_gradient(name, scores, target, weight, tuple(options.items()))


def assert_matches_torch(name, scores, target, weight=None, **options):
    loss, gradient = loss_and_gradient(name, scores, target, weight, **options)
    assert loss.dtype == gradient.dtype == scores.dtype
    x = as_double(scores).requires_grad_()
    target = as_double(target) if target.dtype.kind == "f" else as_double(target).long()
    exact = getattr(F, name)(x, target, None if weight is None else as_double(weight), **options)
    (exact_gradient,) = torch.autograd.grad(exact, x, torch.full_like(exact, 1.5))
    exact = exact.detach()
    # Terms cancel in the sum of NLL, and in cross-entropy's gradient at the target.
    assert_rounded_once(loss, exact, exact.abs().nan_to_num() + 1)
    assert_rounded_once(gradient, exact_gradient, np.abs(exact_gradient.numpy()).max(initial=0))


def case(shape, dtype="float32"):
    axis = min(len(shape) - 1, 1)
    return normal(shape, dtype), integers(0, shape[axis], shape[:axis] + shape[axis + 1 :])


def weights(classes):
    return np.linspace(0.5, 2, classes, dtype="f")


@on_every_path
@for_both_losses
@pytest.mark.parametrize("dtype", DTYPES)
def test_weighted_mean_is_rounded_once(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        scores, target = case((300, 37), dtype)
        target = target.astype(np.int64)
        assert_matches_torch(name, scores, target, weights(37), ignore_index=3)


@on_every_path
@for_both_losses
@pytest.mark.parametrize(
    ("shape", "reduction"),
    [((5,), "none"), ((2, 5, 3, 7), "none"), ((9, 1), "sum"), ((0, 5), "mean"), ((0, 5), "sum")],
)
def test_shapes_and_reductions(name, shape, reduction):
    assert_matches_torch(name, *case(shape), reduction=reduction)


@on_every_path
@pytest.mark.parametrize(("weight", "smoothing"), [(None, 0.1), (weights(5), 0.3), (None, 1.0)])
def test_label_smoothing(weight, smoothing):
    options = {"label_smoothing": smoothing, "ignore_index": 1}
    assert_matches_torch("cross_entropy", *case((6, 5, 4)), weight, **options)


def test_probability_targets():
    scores, target = normal((6, 5, 2)), np.asarray(jax.nn.softmax(normal((6, 5, 2), seed=1), 1))
    assert_matches_torch("cross_entropy", scores, target, weights(5), label_smoothing=0.2)


@on_every_path
@for_both_losses
class TestEdges:
    """All of one shape, which is compiled once."""

    scores, target = normal((4, 3)), np.array([0, 2, -100, 1])

    def run(self, name, scores=scores, target=target, weight=(1, 1, 1)):
        return jax.device_get(loss_and_gradient(name, scores, target, np.array(weight, "f")))

    def test_nan_in_an_ignored_row_is_harmless(self, name):
        scores = self.scores.copy()
        scores[2] = np.nan
        assert_close(self.run(name, scores), self.run(name))

    def test_masked_and_huge_scores(self, name):
        scores = self.scores + 1e4
        scores[0, 1] = -np.inf
        assert_matches_torch(name, scores, self.target, weights(3))

    def test_all_ignored(self, name):
        loss, gradient = self.run(name, target=np.full(4, -100))
        assert np.isnan(loss)
        assert not gradient.any()

    def test_no_weight(self, name):
        loss, gradient = self.run(name, weight=(0, 0, 0))
        assert np.isnan(loss)
        assert np.isnan(gradient[0, 0])

    @pytest.mark.parametrize("bad", [3, -1, 2**31 - 1])
    def test_a_target_that_is_no_class_gives_nan(self, name, bad):
        target = np.array([0, bad, -100, 1])
        loss, gradient = self.run(name, target=target)
        assert np.isnan(loss)
        assert np.isnan(gradient[1]).any()
        rows = getattr(lwj, name)(self.scores, target, reduction="none")
        assert np.isnan(rows).tolist() == [False, True, False, False]


@on_every_path
def test_narrow_targets_are_compared_by_value():
    scores, target = -np.ones((2, 200), "f"), np.array([156, 0], "uint8")
    for ignore_index, rows in (-100, 2), (156, 1), (2**32 + 156, 2):
        assert lwj.nll_loss(scores, target, ignore_index=ignore_index, reduction="sum") == rows


def plain(name, scores, target, weight):
    smoothing = 0.2 if name == "cross_entropy" else 0
    log_p = jax.nn.log_softmax(scores) if smoothing else scores
    hot = jax.nn.one_hot(target, len(weight))
    shares = ((1 - smoothing) * hot + smoothing / len(weight)) * (target >= 0)[:, None]
    return -(shares * weight * log_p).sum() / (hot * weight).sum()


def ours(name, scores, target, weight):
    options = {"label_smoothing": 0.2} if name == "cross_entropy" else {}
    return getattr(lwj, name)(scores, target, weight, **options)


@on_every_path
@for_both_losses
def test_derivatives_to_second_order(reference, name):
    target, scores, weight = np.array([0, 2, -100, 2]), normal((4, 3)), weights(3)

    def derivatives(loss, *at):
        def f(scores, weight):
            return loss(name, scores, target, weight) ** 2

        def slope(*at):
            return jax.jvp(f, at, direction)[1]

        direction, gradient = (normal((4, 3), seed=1), normal(3)), jax.grad(f, (0, 1))
        return (
            jax.jvp(gradient, at, direction),
            jax.vjp(gradient, *at)[1](direction),
            jax.value_and_grad(slope, (0, 1))(*at),
        )

    expected = reference(run_once(derivatives, plain), scores, weight)
    scores[2] = np.nan
    assert_close(run_once(derivatives, ours)(scores, weight), expected)


@on_every_path
@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("cross_entropy", (1, 0, None)),
        ("nll_loss", (None, 1, None)),
        ("cross_entropy", (0, None, 0)),
    ],
)
def test_vmap_inside_and_outside_derivatives(reference, name, axes):
    def batched(shape, axis):
        return shape if axis is None else (*shape[:axis], 2, *shape[axis:])

    def run(loss, *operands):
        f = partial(loss, name)
        return (
            jax.vmap(jax.value_and_grad(f), axes)(*operands),
            jax.jacfwd(jax.vmap(f, axes))(*operands),
            jax.grad(lambda *at: jax.vmap(f, axes)(*at) @ np.array([1, 2], "f"))(*operands),
        )

    scores, target, weight = map(batched, [(5, 3), (5,), (3,)], axes)
    operands = normal(scores), integers(0, 3, target), abs(normal(weight))
    assert_close(run_once(run, ours)(*operands), reference(run_once(run, plain), *operands))


@on_every_path
@for_both_losses
def test_the_backward_is_left_only_a_few_numbers_per_row(name):
    scores, target = map(jnp.asarray, case((16, 1000), "bfloat16"))
    _, pullback = jax.vjp(lambda x: getattr(lwj, name)(x, target), scores)
    large = [array for array in jax.tree.leaves(pullback) if array.size > 2 * len(target)]
    assert len(large) == (name == "cross_entropy")
    assert all(array is scores for array in large)


@for_both_losses
@on_the_core
@pytest.mark.usefixtures("path")
def test_lowering_follows_the_platform(name):
    step, operands = jax.value_and_grad(getattr(lwj, name)), case((256, 1000), "bfloat16")
    on_cpu = lowered(step, *operands, platform="cpu")
    assert "@lanewise_row_losses(" in on_cpu
    assert "@lanewise_loss_gradient(" in on_cpu
    on_gpu = lowered(step, *operands, platform="rocm")
    assert "custom_call" not in on_gpu
    assert "stablehlo.scatter" not in on_gpu


@on_every_path
def test_the_compiled_step_holds_nothing_of_the_logits_size():
    shapes = jax.ShapeDtypeStruct((2048, 50257), "float32"), jax.ShapeDtypeStruct((2048,), "int32")
    step = jax.jit(jax.value_and_grad(lwj.cross_entropy)).lower(*shapes).compile()
    share = 7 if jax.__version_info__ < (0, 9) else 10  # 0.8 holds a float for each 32 logits.
    assert step.memory_analysis().temp_size_in_bytes < shapes[0].size / share


@on_every_path
class TestUsersReports:
    @for_both_losses
    def test_float16_mean_of_more_than_65520_rows(self, name):
        """pytorch/pytorch#29429."""
        scores, target = case((1, 2, 256, 256), "float16")
        assert_matches_torch(name, abs(scores), target)

    def test_spatial_loss_is_accurate_and_repeatable(self):
        """pytorch/pytorch#17350."""
        scores, target = case((16, 2, 256, 256))
        assert_matches_torch("cross_entropy", scores, target)
        runs = [loss_and_gradient("cross_entropy", scores, target) for _ in range(3)]
        assert len({np.append(*run).tobytes() for run in runs}) == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": np.zeros((2, 3), "i")}, TypeError, "float64, not int32"),
        ({"input": np.zeros((2, 0))}, ValueError, "has no classes"),
        ({"input": 1.0}, ValueError, "has no classes"),
        ({"target": [0, 1, 2]}, ValueError, r"classes on axis 1 needs \(2,\)"),
        ({"target": [0.0, 1.0]}, TypeError, r"integers, or probabilities of shape \(2, 3\)"),
        ({"weight": np.ones(2)}, ValueError, "input has 3 classes"),
        ({"weight": np.ones(0)}, ValueError, "input has 3 classes"),
        ({"reduction": "avg"}, ValueError, "not 'avg'"),
        ({"label_smoothing": np.nan}, ValueError, "between 0 and 1"),
        ({"ignore_index": 2**63}, ValueError, "fit in 64 bits"),
        ({"ignore_index": None}, TypeError, "ignore_index must be a static integer, not None"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        lwj.cross_entropy(**{"input": np.zeros((2, 3)), "target": [0, 1], **change})


def test_options_must_be_static():
    with pytest.raises(TypeError, match="label_smoothing must be a static number"):
        jax.jit(lwj.cross_entropy)(np.zeros(3), 0, label_smoothing=0.1)


@on_every_path
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("loss", [lwj.nll_loss, lwj.cross_entropy])
def test_a_float32_loss_of_half_precision_scores_is_not_rounded_to_half(loss, reduction):
    scores, target = normal((50, 9), "bfloat16"), integers(0, 9, 50)

    def total(scores, **options):
        losses = loss(scores, target, reduction=reduction, **options)
        return losses.sum(), losses

    gradient, losses = jax.grad(total, has_aux=True)(scores, dtype=np.float32)
    exact_gradient, exact = jax.grad(total, has_aux=True)(scores.astype(np.float32))
    assert_close(losses, exact)
    assert gradient.dtype == total(scores)[1].dtype == scores.dtype
    np.testing.assert_allclose(gradient.astype(np.float32), exact_gradient, rtol=2**-7)


def test_a_result_dtype_must_be_a_float():
    with pytest.raises(TypeError, match=r"dtype must be float16, .* not int32"):
        lwj.cross_entropy(normal((2, 3)), [0, 1], dtype="int32")
