"""index_add and index_put as operators: opcheck, torch.compile, torch.func and inference mode."""

import numpy as np
import pytest
import torch
from kernel_testing import counted
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import lanewise_kernels.torch as lw

ops = torch.ops.lanewise
INDEX = torch.tensor([2, 0, 2])


def leaf(*shape, grad=True):
    return torch.randn(shape, requires_grad=grad)


@pytest.mark.parametrize(
    ("operator", "arguments", "keywords"),
    [
        (ops.index_add, lambda: (leaf(3, 4).t(), 0, INDEX, leaf(3, 3)), {"alpha": 2.0}),
        (ops.index_add, lambda: (leaf(), 0, torch.tensor([0]), leaf()), {}),
        (ops.index_add_, lambda: (leaf(2, 4, grad=False), -1, INDEX, torch.ones(2, 3)), {}),
        (ops.index_put, lambda: (leaf(3, 4).t(), [None, INDEX], leaf(3), True), {}),
        (ops.index_put, lambda: (leaf(3, 4), [INDEX, INDEX], leaf(), True), {}),
        (ops.index_put, lambda: (leaf(3, 4), [INDEX[:2]], leaf(2, 4)), {}),
        (ops.index_put_, lambda: (leaf(3, 4, grad=False), [None, INDEX], torch.ones(3), True), {}),
    ],
)
def test_opcheck(operator, arguments, keywords):
    results = torch.library.opcheck(operator.default, arguments(), keywords)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: ops.index_add(x, 1, INDEX, y, alpha=-2),
        lambda x, y: ops.index_put(x, [None, INDEX], y[0], True),
        lambda x, y: ops.index_put(x, [INDEX[:2]], y[:2]),
    ],
)
def test_the_operators_own_derivatives(function):
    inputs = [torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def all_four(x, source):
    y = lw.index_add(x, 0, INDEX, source, alpha=2).sin()
    lw.index_add_(y, 0, INDEX, source)
    y = lw.index_put(y, [None, INDEX], source[0], accumulate=True).cos()
    return lw.index_put_(y, (INDEX,), source, accumulate=True)


@pytest.mark.parametrize(
    ("compiler", "grad"), [("aot_eager", True), ("aot_eager", False), ("inductor", False)]
)
def test_compiles_as_one_graph(compiler, grad):
    inputs = leaf(4, 3, grad=grad), leaf(3, 3, grad=grad)
    compiled = torch.compile(all_four, fullgraph=True, backend=compiler)
    with counted("index_add") as adds, counted("index_put") as puts:
        result = compiled(*inputs)
    assert adds == puts == {"cpu": 2}
    expected = all_four(*inputs)
    torch.testing.assert_close(result, expected)
    if grad:
        gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (result, expected))
        torch.testing.assert_close(*gradients)


def scatters(api):
    """Each of the four functions, as a function of the source."""
    put = api.index_put if api is lw else torch.index_put
    add_, put_ = (
        getattr(api if api is lw else torch.Tensor, n) for n in ("index_add_", "index_put_")
    )
    return {
        "index_add": lambda s: api.index_add(s.cos(), 0, INDEX, s, alpha=2),
        "index_put": lambda s: put(s.cos(), (INDEX,), s, True),
        "index_add_": lambda s: add_(s.cos(), 0, INDEX, s),
        "index_put_": lambda s: put_(s.cos(), (INDEX,), s, True),
    }


TRANSFORMS = {
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.sin(),))[1],
    "grad": lambda f: torch.func.grad(lambda x: f(x).square().sum()),
    "vmap": lambda f: lambda x: torch.vmap(f)(torch.stack([x, 2 * x])),
    "jacfwd-of-jacfwd": lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("name", scatters(lw))
@pytest.mark.parametrize(
    ("transform", "compiled"),
    [*((name, False) for name in TRANSFORMS), ("jvp", True), ("grad", True), ("vmap", True)],
)
def test_transforms_give_torchs_result(name, transform, compiled):
    source = torch.randn(3, 2)
    ours, stock = (TRANSFORMS[transform](scatters(api)[name]) for api in (lw, torch))
    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with counted(name.rstrip("_")) as calls:
        torch.testing.assert_close(ours(source), stock(source))
    assert set(calls) == {"cpu"}


@pytest.mark.parametrize("name", scatters(lw))
def test_derivatives_in_both_modes(name):
    function, source = scatters(lw)[name], torch.randn(3, 2, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(
        function, source, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, source, check_fwd_over_rev=True)


def test_writing_to_a_view_has_torchs_gradient():
    def run(add_):
        base, source = (torch.arange(float(n)).requires_grad_() for n in (5, 3))
        result = base * 2
        add_(result[1:4], 0, INDEX, source)
        return torch.autograd.grad(result.square().sum(), (base, source))

    torch.testing.assert_close(run(lw.index_add_), run(torch.Tensor.index_add_))


def test_a_view_that_autograd_forbids_writing_to_is_not_written():
    view = (leaf(2, 3) * 1).unbind()[0]
    before = view.detach().clone()
    with pytest.raises(RuntimeError, match="returns multiple views"):
        lw.index_add_(view, 0, INDEX, torch.ones(3))
    assert torch.equal(view.data, before)


@pytest.mark.parametrize("alpha", [np.float32(2), torch.tensor(2.0), 2])
def test_numbers_as_torch_takes_them(alpha):
    with counted("index_add") as calls:
        result = lw.index_add(torch.zeros(3), np.int64(0), INDEX, torch.ones(3), alpha=alpha)
    assert (result.tolist(), calls) == ([2, 0, 4], {"cpu": 1})


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_with_its_own_dispatch_gets_torchs_operator(compiled):
    def add(x):
        return lw.index_put(lw.index_add(x, 0, INDEX, x), [INDEX], x, True)

    function = torch.compile(add, backend="aot_eager", fullgraph=True) if compiled else add
    with counted("index_add") as calls:
        result = function(TwoTensor(torch.ones(3), torch.zeros(3)))
    assert (result.a.tolist(), "cpu" in calls) == ([3, 1, 5], False)


def test_a_subclass_without_one_keeps_its_type_and_our_accuracy():
    class Tagged(torch.Tensor):
        pass

    ones = torch.ones(512).bfloat16().as_subclass(Tagged)
    result = lw.index_put(ones[:1] * 0, [torch.zeros(512).long()], ones, True)
    assert (type(result), result.item()) == (Tagged, 512)


def test_tracing_records_our_operator():
    graph = make_fx(lambda x, y: lw.index_add(x, 0, INDEX, y))(torch.ones(3), torch.ones(3)).graph
    assert [node.target for node in graph.nodes][-2] == ops.index_add.default


@pytest.mark.parametrize("in_dims", [(0, None, 0), (None, None, 0), (0, 0, 0), (None, 0, None)])
def test_vmap_keeps_the_accuracy(in_dims):
    batch = torch.zeros(2, 3).bfloat16(), torch.ones(2, 1000).long(), torch.ones(2, 1000).bfloat16()
    inputs = [x if dim == 0 else x[0] for x, dim in zip(batch, in_dims, strict=True)]
    for function in (
        lambda x, index, source: lw.index_add(x, 0, index, source),
        lambda x, index, source: lw.index_put(x, [index], source, True),
    ):
        assert torch.vmap(function, in_dims)(*inputs).tolist() == [[0, 1000, 0]] * 2


def test_hessian_through_torch_func():
    def loss(add):
        return lambda source: add(torch.ones(3), 0, INDEX, source).pow(3).sum()

    source = torch.randn(3)
    ours, stock = (torch.func.hessian(loss(add))(source) for add in (lw.index_add, torch.index_add))
    torch.testing.assert_close(ours, stock)


def test_inference_mode():
    with torch.inference_mode(), counted("index_add") as calls:
        result = lw.index_add_(torch.zeros(3), 0, INDEX, torch.ones(3))
    assert (result.tolist(), calls) == ([1, 0, 2], {"cpu": 1})


def test_lazily_negated_source():
    source = (1j * torch.ones(3)).conj().imag
    assert lw.index_add(torch.zeros(3), 0, INDEX, source).tolist() == [-1, 0, -2]


def test_meta_tensors_go_to_stock():
    meta = torch.ones(3, device="meta")
    with counted("index_add") as calls:
        assert lw.index_add(meta, 0, INDEX.to("meta"), meta).is_meta
    assert calls == {"stock": 1}
