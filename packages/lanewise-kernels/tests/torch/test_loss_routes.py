"""Unchanged calls of torch's losses under ``enable()``."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_testing import counted
from loss_testing import LOSSES, loss_and_gradient, random_case, random_weight
from torch.func import grad, hessian, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lanewise_kernels.torch as lw

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_loss = pytest.mark.parametrize("name", LOSSES)


def double_backward(loss, scores):
    scores = scores.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(scores) ** 2, scores, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), scores)


def checkpointed(loss, scores):
    scores = scores.clone().requires_grad_()
    result = torch.utils.checkpoint.checkpoint(loss, scores, use_reentrant=False)
    return torch.autograd.grad(result, scores)


def in_inference_mode(loss, scores):
    with torch.inference_mode():
        return loss(scores.clone())


def under_autocast(loss, scores):
    scores = scores.bfloat16().requires_grad_()
    with torch.autocast(scores.device.type, torch.bfloat16):
        result = loss(scores)
    return result, torch.autograd.grad(result, scores)


USES = {
    "double-backward": double_backward,
    "checkpoint": checkpointed,
    "inference-mode": in_inference_mode,
    "autocast": under_autocast,
    "grad": lambda loss, x: grad(loss)(x),
    "jvp": lambda loss, x: jvp(loss, (x,), (x.cos(),)),
    "hessian": lambda loss, x: hessian(loss)(x),
    "vmap-of-grad": lambda loss, x: vmap(grad(loss))(torch.stack([x, -x])),
}


@each_loss
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_routed_calls_behave_as_before(backend, name, use):
    scores, target = random_case((4, 3))
    weight = random_weight(scores)

    def used_on(device):
        loss = partial(getattr(F, name), target=target.to(device), weight=weight.to(device))
        return use(loss, scores.to(device))

    # A GPU's autocast leaves stock's log-softmax in half precision. Ours and the CPU's are wider.
    expected = used_on("cpu" if use is under_autocast else backend.device)
    with lw.enabled(), counted(name) as calls:
        assert_close(used_on(backend.device), expected, check_device=False)
    assert set(calls) == {backend.name}


@each_loss
@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_tiny_calls_give_stocks_bits(name, shape, use):
    scores, target = random_case(shape)
    loss = partial(getattr(F, name), target=target, weight=random_weight(scores))
    expected = use(loss, scores)
    with lw.enabled(), counted(name) as calls:
        assert_close(use(loss, scores), expected, rtol=0, atol=0)
    assert calls == {"stock": 2 if use is checkpointed else 1}


@each_loss
@pytest.mark.parametrize("layout", ["transposed", "channels-last"])
def test_the_gradient_is_contiguous_like_stocks(backend, name, layout):
    scores, target = random_case(
        (6, 5) if layout == "transposed" else (2, 5, 3), device=backend.device
    )
    scores = scores.transpose(1, -1 if scores.dim() > 2 else 0).contiguous()
    scores = scores.transpose(1, -1 if scores.dim() > 2 else 0).requires_grad_()
    with lw.enabled(), counted(name) as calls:
        (gradient,) = torch.autograd.grad(getattr(F, name)(scores, target), scores)
    assert gradient.is_contiguous()
    assert calls == {backend.name: 1}
    assert_close(gradient, loss_and_gradient(getattr(F, name), scores.contiguous(), target)[1])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_tangent_on_the_class_weights_is_stocks_business(smoothing):
    scores, target = random_case((16, 4200))
    primals = scores, random_weight(scores)

    def loss(scores, weight):
        return F.cross_entropy(scores, target, weight, label_smoothing=smoothing)

    expected = jvp(loss, primals, primals)
    with lw.enabled():
        assert_close(jvp(loss, primals, primals), expected)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_records_stocks_operators(mode):
    with lw.enabled(), lw.use_backend("cpu"), counted("cross_entropy") as calls:
        graph = make_fx(lambda x, t: F.cross_entropy(x, t), tracing_mode=mode)(*random_case((8, 9)))
    assert "lanewise" not in graph.code
    assert calls == {}


def test_few_half_precision_rows_go_to_stock_unless_we_are_called_by_name():
    case = random_case((32, 10), torch.bfloat16)
    with lw.enabled(), counted("cross_entropy") as calls:
        F.cross_entropy(*case)
        lw.cross_entropy(*case)
    assert calls == {"stock": 1, "cpu": 1}


@each_loss
def test_only_and_exclude(name):
    case = random_case((2**17, 4))
    for selection, expected in (({"only": name}, {"cpu": 1}), ({"exclude": name}, {})):
        with lw.enabled(**selection), counted(name) as calls:
            getattr(F, name)(*case)
        assert calls == expected


class RecordFloat32Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        leaves = torch.utils._pytree.tree_leaves(result)
        self.sizes += [leaf.numel() for leaf in leaves if leaf.dtype == torch.float32]
        return result


@pytest.mark.parametrize(
    "function", [F.cross_entropy, lw.cross_entropy], ids=["routed", "explicit"]
)
def test_autocast_makes_no_float32_copy_of_the_logits(function):
    scores, target = random_case((64, 4096), torch.bfloat16)
    with lw.enabled(), torch.autocast("cpu"), RecordFloat32Sizes() as recorded:
        loss, _ = loss_and_gradient(function, scores, target)
    assert loss.dtype == torch.float32
    assert max(recorded.sizes) == 2 * 64


def test_probability_targets_under_autocast_go_to_stock_once():
    scores, target = torch.randn(64, 4096).bfloat16(), torch.rand(64, 4096).bfloat16()
    with torch.autocast("cpu"):
        expected = F.cross_entropy(scores, target)
        with lw.enabled(), counted("cross_entropy") as calls:
            assert_close(F.cross_entropy(scores, target), expected, rtol=0, atol=0)
    assert calls == {"stock": 1}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.torchscript
def test_tracing_records_stocks_operator(autocast):
    case = random_case((1024, 1024))
    with lw.enabled(), torch.autocast("cpu", enabled=autocast):
        graph = str(torch.jit.trace(torch.nn.CrossEntropyLoss(), case, check_trace=False).graph)
    assert "aten::cross_entropy_loss" in graph


@each_loss
def test_compiling_and_exporting_see_stocks_operators(name):
    scores, target = random_case((1024, 1024))
    module = torch.nn.CrossEntropyLoss() if name == "cross_entropy" else torch.nn.NLLLoss()
    expected = loss_and_gradient(module, scores, target)
    with lw.enabled():
        compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
        assert_close(loss_and_gradient(compiled, scores, target), expected)
        assert "lanewise" not in torch.export.export(module, (scores, target)).graph_module.code
