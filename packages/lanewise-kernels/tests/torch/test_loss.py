"""The losses as PyTorch operators: derivatives, transforms, compilation and what goes to stock."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_testing import counted
from loss_testing import LOSSES, REDUCTIONS, loss_and_gradient, random_case, random_weight
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lanewise_kernels.torch as lw
from lanewise_kernels.devices import host_cpu
from lanewise_kernels.loss.plan import LossCpuTuning

each_loss = pytest.mark.parametrize("name", LOSSES)
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


@pytest.fixture
def forced():
    with lw.use_backend("cpu"):
        yield


def with_options(module, name, reduction, weight=None):
    smoothing = {"label_smoothing": 0.2} if name == "cross_entropy" else {}
    options = {"weight": weight, "ignore_index": 1, "reduction": reduction, **smoothing}
    return partial(getattr(module, name), **options)


def small_case(shape):
    scores, target = random_case(shape, torch.float64)
    target.view(-1)[-1] = 1
    target.view(-1)[0] = 0
    return scores, target


@each_loss
@each_reduction
@pytest.mark.parametrize(("shape", "weighted"), [((3,), True), ((4, 3), False), ((2, 3, 2), True)])
def test_first_and_second_derivatives_in_both_modes(forced, name, reduction, shape, weighted):
    scores, target = small_case(shape)
    loss = with_options(lw, name, reduction, random_weight(scores) if weighted else None)
    arguments = (partial(loss, target=target), scores.requires_grad_())
    assert gradcheck(*arguments, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(*arguments, check_fwd_over_rev=True, check_batched_grad=True)


def test_double_backward_on_every_backend(backend):
    scores, target = random_case((5, 4), device=backend.device)

    def penalty_gradient(function):
        x = scores.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(function(x, target) ** 2, x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    assert_close(penalty_gradient(lw.cross_entropy), penalty_gradient(F.cross_entropy))


TRANSFORMS = {
    "grad": grad,
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
    "hessian": hessian,
    "reverse-twice": lambda f: jacrev(jacrev(f)),
    "forward-twice": lambda f: jacfwd(jacfwd(f)),
    "reverse-of-forward": lambda f: jacrev(jacfwd(f)),
    "third-order": lambda f: jacfwd(hessian(f)),
    "grad-of-vmap": lambda f: grad(lambda x: vmap(f)(torch.stack([x, 2 * x])).sum()),
    "functionalize": torch.func.functionalize,
}


@each_loss
@each_reduction
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_function_transforms(forced, name, reduction, transform):
    scores, target = small_case((4, 3))
    weight = random_weight(scores)

    def run(module):
        loss = with_options(module, name, reduction, weight)
        return transform(lambda x: loss(x.sin(), target).square().sum())(scores)

    with counted(name) as calls:
        assert_close(run(lw), run(F))
    assert set(calls) == {"cpu"}


@each_loss
@each_reduction
@pytest.mark.parametrize("shape", [(3,), (4, 3), (2, 3, 2, 2)], ids=str)
@pytest.mark.parametrize(
    "dims", [(0, 0, None), (-1, None, None), (None, 0, None), (0, 0, 0)], ids=str
)
def test_per_sample_gradients(forced, name, reduction, shape, dims):
    members = [(*case, random_weight(case[0])) for case in map(small_case, [shape] * 2)]
    members[1][1].view(-1)[0] = 2
    columns = list(zip(zip(*members, strict=True), dims, strict=True))
    batched = [column[0] if dim is None else torch.stack(column, dim) for column, dim in columns]

    def step(module, scores, target, weight):
        loss = with_options(module, name, reduction, weight)
        return torch.func.grad_and_value(lambda x: loss(x, target).square().sum())(scores)

    results = vmap(partial(step, lw), dims)(*batched)
    for i in range(2):
        member = [column[0 if dim is None else i] for column, dim in columns]
        assert_close([result[i] for result in results], step(F, *member))


class RecordOurOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "lanewise":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@each_loss
@pytest.mark.parametrize(("reduction", "channels_last"), [("mean", False), ("none", True)])
def test_opcheck(forced, name, reduction, channels_last):
    scores, target = random_case((2, 4, 3, 5) if channels_last else (5, 4))
    if channels_last:
        scores = scores.contiguous(memory_format=torch.channels_last)
    with RecordOurOperators() as recorded:
        loss_and_gradient(with_options(lw, name, reduction, random_weight(scores)), scores, target)
    assert [op.name() for op, _ in recorded.calls] == [
        f"lanewise::{name}",
        f"lanewise::{name}_backward",
    ]
    for op, args in recorded.calls:
        torch.library.opcheck(op, args)


def test_the_operators_refuse_tensors_that_do_not_fit():
    scores, target = random_case((5, 4))
    forward = torch.ops.lanewise.cross_entropy
    with pytest.raises(ValueError, match=r"do not fit.*\(5, 4\).*\(3,\)"):
        forward(scores, target[:3], None, 1, -100, 0.0, False)
    loss, total, statistics = forward(scores, target, None, 1, -100, 0.0, False)
    with pytest.raises(ValueError, match="not those of a forward"):
        torch.ops.lanewise.cross_entropy_backward(
            loss, scores, target, None, total, statistics[:, :3], 1, -100, 0.0
        )


@each_loss
def test_compiles_to_one_graph_for_every_size(name):
    torch.compiler.reset()
    compiled = torch.compile(
        with_options(lw, name, "mean"), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for shape, stance in (((5, 4), "default"), ((5000, 40), "fail_on_recompile")):
        case = random_case(shape)
        with counted(name) as calls, torch.compiler.set_stance(stance):
            result = loss_and_gradient(compiled, *case)
        assert calls == {"cpu": 1}
        assert_close(result, loss_and_gradient(with_options(F, name, "mean"), *case))


def test_compiles_with_inductor_under_autocast():
    scores, target = random_case((2, 5, 3, 4), torch.bfloat16)
    scores = scores.contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(lw.CrossEntropyLoss(), fullgraph=True)
    with torch.autocast("cpu"), counted("cross_entropy") as calls:
        assert_close(
            loss_and_gradient(compiled, scores, target),
            loss_and_gradient(F.cross_entropy, scores, target),
        )
    assert calls == {"cpu": 1}


@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_transforms_compile(transform):
    scores, target = random_case((5, 4))
    ours, stock = (TRANSFORMS[transform](partial(m.cross_entropy, target=target)) for m in (lw, F))
    compiled = torch.compile(lambda x: ours(x), fullgraph=True, backend="aot_eager")
    assert_close(compiled(scores), stock(scores))


def test_the_compiler_stays_out_of_the_kernels_around_a_graph_break(forced):
    graphs = []

    def step(scores, target):
        loss = lw.cross_entropy(scores, target)
        return torch.autograd.grad(loss, scores)

    scores, target = random_case((5, 4))
    compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
    (gradient,) = compiled(scores.requires_grad_(), target)
    assert_close(gradient, loss_and_gradient(F.cross_entropy, scores, target)[1])
    assert len(graphs) == 1


def test_probability_targets_go_to_stock_compiled_or_not(forced):
    scores, target = torch.randn(5, 4), torch.rand(5, 4)
    with counted("cross_entropy") as calls:
        assert torch.equal(lw.cross_entropy(scores, target), F.cross_entropy(scores, target))
    assert calls == {"stock": 1}
    compiled = torch.compile(lambda *a: lw.cross_entropy(*a), fullgraph=True, backend="eager")
    assert torch.equal(compiled(scores, target), F.cross_entropy(scores, target))


@each_loss
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_autograd(forced, name, mode):
    with mode(), counted(name) as calls:
        case = random_case((5, 4))
        assert_close(getattr(lw, name)(*case), getattr(F, name)(*case))
    assert calls == {"cpu": 1}


@each_loss
@pytest.mark.parametrize(
    ("rows", "dtype", "expected"),
    [(9, torch.float32, "stock"), (10, torch.float32, "cpu"), (9, torch.float16, "cpu")],
)
def test_small_calls_go_to_stock_where_it_is_right(name, rows, dtype, expected):
    scores, target = random_case((rows, 4), dtype)
    threshold = {f"{name.removesuffix('_loss')}_stock_below": 40}
    with LossCpuTuning.override(host_cpu(), **threshold), counted(name) as calls:
        getattr(lw, name)(scores, target)
    assert calls == {expected: 1}


@each_loss
def test_a_tiny_channels_last_call_has_a_backward(name):
    scores, target = random_case((2, 3, 4, 5))
    channels_last = scores.contiguous(memory_format=torch.channels_last)
    assert_close(
        loss_and_gradient(getattr(lw, name), channels_last, target),
        loss_and_gradient(getattr(F, name), scores, target),
    )


@each_loss
def test_a_bad_target_is_named_with_the_class_count_in_a_tiny_call(name):
    with pytest.raises(IndexError, match=r"Target 7 is out of bounds.* 3 classes"):
        getattr(lw, name)(torch.zeros(2, 3), torch.tensor([0, 7]))


ROWS, LABELS = torch.zeros(2, 3), torch.zeros(2, dtype=torch.int64)
BAD_CALLS = {
    "batch-sizes": (ROWS, LABELS[:1], {}),
    "spatial-sizes": (torch.zeros(2, 3, 4), LABELS[:, None], {}),
    "scalar-input": (ROWS[0, 0], LABELS[0], {}),
    "integer-input": (ROWS.long(), LABELS, {}),
    "list-input": (ROWS.tolist(), LABELS, {}),
    "list-target": (ROWS, [0, 0], {}),
    "int32-target": (ROWS, LABELS.int(), {}),
    "spatial-uint8-target": (ROWS[..., None], LABELS[:, None].byte(), {}),
    "weight-size": (ROWS, LABELS, {"weight": torch.ones(2)}),
    "weight-dtype": (ROWS, LABELS, {"weight": torch.ones(3).half()}),
    "weight-gradient": (ROWS, LABELS, {"weight": torch.ones(3, requires_grad=True)}),
    "reduction": (ROWS, LABELS, {"reduction": "average"}),
    "smoothing": (ROWS, LABELS, {"label_smoothing": 1.5}),
    "ignore-index": (ROWS, LABELS, {"ignore_index": None}),
}


@each_loss
@pytest.mark.parametrize(("scores", "target", "options"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_calls_raise_what_stock_raises(forced, name, scores, target, options):
    with pytest.raises((RuntimeError, ValueError, TypeError, IndexError)) as stock:
        getattr(F, name)(scores, target, **options)
    with pytest.raises(stock.type) as ours:
        getattr(lw, name)(scores, target, **options)
    assert str(ours.value) == str(stock.value)


@each_loss
def test_the_deprecated_reduction_arguments(forced, name):
    case = random_case((5, 4))
    with pytest.warns(UserWarning, match="reduction='sum'"):
        loss = getattr(lw, name)(*case, None, False)
    assert_close(loss, getattr(F, name)(*case, reduction="sum"))


@pytest.mark.parametrize(
    ("module", "name", "options"),
    [("NLLLoss", "nll_loss", {}), ("CrossEntropyLoss", "cross_entropy", {"label_smoothing": 0.1})],
)
def test_modules(forced, module, name, options):
    scores, target = small_case((5, 4))
    options = {"weight": random_weight(scores), "ignore_index": 1, "reduction": "sum", **options}
    ours, stock = getattr(lw, module)(**options), getattr(torch.nn, module)(**options)
    assert ours.state_dict().keys() == stock.state_dict().keys()
    with counted(name) as calls:
        assert_close(ours(scores, target), stock(scores, target))
    assert calls == {"cpu": 1}


def test_tensor_subclasses_and_meta_tensors_go_to_stock(forced):
    class Tagged(torch.Tensor):
        pass

    scores, target = random_case((5, 4))
    with counted("cross_entropy") as calls:
        assert type(lw.cross_entropy(scores.as_subclass(Tagged), target)) is Tagged
        assert lw.cross_entropy(scores.to("meta"), target.to("meta")).is_meta
    assert calls == {"stock": 2}
