"""Whatever is done with a fused head's logits gives what the plain ones would."""

import copy
import io
import pickle
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_testing import counted
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lanewise_kernels.torch as lw
from lanewise_kernels.head import plan
from lanewise_kernels.native import REUSED_FROM_BYTES
from lanewise_kernels.torch.fusing import for_transformers
from lanewise_kernels.torch.fusing.deferred import is_pending

V = 50
T = torch.tensor([[-100, -100, 7, 49, 0, 7], [3, 21, 22, 9, 40, 1]])
LABELS, SHARES = T.clamp(min=0), torch.linspace(0.5, 2, V)
again = partial(checkpoint, use_reentrant=False)


@pytest.fixture
def at_any_size():
    with lw.use_backend("cpu"):
        yield


def ce(z, target=T, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), target.flatten().to(z.device), **options)


def picked(z):
    return z.gather(-1, LABELS[..., None].to(z.device))


def with_learned_bias(z):
    bias = SHARES.clone().requires_grad_()
    loss = ce(z / 2 + bias)
    bias.data.zero_()
    return loss, *torch.autograd.grad(loss, bias, retain_graph=True)


def hooked_after(read):
    def use(z):
        result = read(z)
        z.register_hook(lambda gradient: gradient * 2)
        return result

    return use


def masked_in_place(z):
    z[..., 3] = -1e4
    return ce(z)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        plain = [each.as_subclass(torch.Tensor) if type(each) is cls else each for each in args]
        return 2 * func(*plain, **kwargs or {})


FUSED = {
    "shifted": lambda z: ce(z[:, :-1].contiguous().float(), T[:, 1:]),
    "classes-second": lambda z: F.cross_entropy(z.transpose(1, 2) * 2, T, reduction="none"),
    "options": lambda z: nn.CrossEntropyLoss(SHARES, label_smoothing=0.1)(z.permute(0, 2, 1), T),
    "time-first": lambda z: ce(z.transpose(0, 1), T.t()),
    "masked": lambda z: ce(z[T >= 0], T[T >= 0]),
    "chosen": lambda z: ce(z[:, [4, 2]].index_select(-3, T[1, 5:]), T[1:, [4, 2]]),
    "one-token": lambda z: F.cross_entropy(z[1, 2], T[1, 2]),
    "padded-classes": lambda z: ce(z[..., 2:40].float()[..., 1:], LABELS % 37),
    "scaled-and-capped": lambda z: ce(torch.tanh(3 * z / 0.5) * 0.7),
    "constant-bias": lambda z: ce((z * 2 + SHARES[None]) / 3),
    "learned-bias": with_learned_bias,
    "pieces": lambda z: sum(ce(a, b, reduction="sum") for a, b in zip(z, T, strict=True)),
    "no-tokens": lambda z: (ce(z, T * 0 - 100, reduction="sum") / 0, z.argmax(-1)),
    "z-loss": lambda z: ce(z) + z.logsumexp(-1, keepdim=True).square().mean(),
    "nll": lambda z: F.nll_loss(z.log_softmax(-1).view(-1, V), T.view(-1)),
    "log-probs": lambda z: picked(F.log_softmax(z / 0.7, dim=-1)),
    "logit-minus-logsumexp": lambda z: picked(z.tanh())[..., 0] - torch.logsumexp(z.tanh(), 2),
    "accuracy": lambda z: (ce(z), z.detach()[:, 1:].argmax(2, True), *z.max(-1), *z.topk(3)),
}
STORED = {
    "capped-twice": lambda z: ce(z.tanh().tanh()),
    "bias-after-cap": lambda z: ce(z.tanh() + SHARES),
    "part-of-softmax": lambda z: z.log_softmax(-1)[..., :9].gather(-1, LABELS[..., None] % 9),
    "scaled-softmax": lambda z: picked(z.log_softmax(-1) * 2),
    "regrouped": lambda z: ce(z.view(-1, 25), torch.zeros(24).long()),
    "over-tokens": lambda z: (z.logsumexp(1), z.argmax(1), z.argmax()),
    "soft-targets": lambda z: F.cross_entropy(z.view(-1, V), SHARES.expand(12, V)),
    "rounded": lambda z: ce(z.bfloat16().float()),
    "layout-kept": lambda z: (z.transpose(0, 1)[1:] * 2).transpose(0, 1).view(-1).sum(),
    "detached": lambda z: ce(z.detach()) * ce(z),
    "in-place": masked_in_place,
    "another-subclass": lambda z: torch.mul(z, SHARES.as_subclass(Doubling)).sum(),
    "checkpointed": lambda z: again(lambda z: ce(z.tanh()), z),
    "vmapped": lambda z: torch.vmap(F.cross_entropy)(z, LABELS),
    **{f"hooked-{name}": hooked_after(FUSED[name]) for name in ("options", "log-probs", "nll")},
    "hooked-logsumexp": hooked_after(lambda z: z.transpose(1, 2).logsumexp(1)),
}


def outcome(use, fuse, device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    head = nn.Linear(8, V).to(device, dtype)
    hidden = torch.randn(2, 6, 8).to(device, dtype).requires_grad_()
    if fuse:
        lw.fuse(head, head=head)
    results = use(head, hidden)
    results = list(results) if isinstance(results, tuple) else [results]
    results[0].backward(torch.ones_like(results[0]))
    return [*results, hidden.grad, head.weight.grad, head.bias.grad]


@pytest.mark.parametrize("name", FUSED | STORED)
def test_a_use_of_the_logits(at_any_size, name):
    def use(head, hidden):
        return (FUSED | STORED)[name](head(hidden))

    with counted("linear_cross_entropy") as calls:
        found = outcome(use, fuse=True)
    assert_close(found, outcome(use, fuse=False), equal_nan=True)
    assert ("stock" in calls) == (name in STORED)


@pytest.mark.parametrize("how", ["half", "autocast"])
def test_in_half_precision(backend, how):
    def use(head, hidden):
        with torch.autocast(backend.device.type, torch.bfloat16, enabled=how == "autocast"):
            z = head(hidden)
            loss = ce(z.float(), weight=SHARES.to(z.device))
            floats = loss, z.logsumexp(-1), picked(z.log_softmax(-1)), picked(z)
            return sum(each.mean() for each in floats), *floats, z.argmax(-1)

    dtype = torch.bfloat16 if how == "half" else torch.float32
    with counted("linear_cross_entropy") as calls:
        found = outcome(use, True, backend.device, dtype)
    assert_close(found, outcome(use, False, backend.device, dtype), rtol=0.02, atol=0.02)
    assert calls == {backend.name: 1}


def after_the_step(head, hidden):
    z = head(inner := hidden * 1)
    ce(z).backward()
    torch.optim.AdamW(head.parameters(), 1.0, fused=True).step()  # It bumps no version.
    inner.data.zero_()
    return hidden.sum(), z.detach() + 0, z.argmax(-1)


def penalised(head, hidden):
    loss = ce(z := head(hidden))
    gradients = torch.autograd.grad(loss, (hidden, z), create_graph=True)
    return loss + sum(each.square().sum() for each in gradients)


def read_outside_its_checkpoint(head, hidden):
    loss, z = again(lambda x: (ce(z := head(x)), z), hidden)
    return loss + z.square().mean()


@pytest.mark.parametrize("use", [after_the_step, penalised, read_outside_its_checkpoint])
def test_a_use_of_the_head(at_any_size, use):
    assert_close(outcome(use, fuse=True), outcome(use, fuse=False))


@pytest.mark.parametrize("loss", [partial(again, ce), STORED["capped-twice"]])
def test_a_loss_that_is_not_fused_is_still_routed_by_enable(at_any_size, loss):
    def use(head, hidden):
        return loss(head(hidden))

    with lw.enabled(), counted("cross_entropy") as calls:
        assert_close(outcome(use, fuse=True), outcome(use, fuse=False))
    assert set(calls) == {"cpu"}


class Model(nn.Module):
    """Its positions are as many as its inner layer's features."""

    def __init__(self, classes=V):
        super().__init__()
        self.words, self.positions = nn.Embedding(classes, 8), nn.Embedding(16, 8)
        self.out, self.up, self.down = nn.Linear(8, classes), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, tokens):
        z = self.out(self.down(self.up(self.words(tokens)).tanh()))[:, :-1] * 0.5
        return F.cross_entropy(z.flatten(0, 1), tokens[:, 1:].flatten()), z


def test_the_head_is_found_or_named():
    model = Model()
    assert list(lw.fuse(model).changed) == list(lw.fuse(model).changed) == ["out"]
    assert len(model.out._forward_pre_hooks) == 1
    assert "head=" in lw.fuse(nn.Sequential(nn.Linear(2, 3))).left[""]
    assert list(lw.fuse(nn.Sequential(nn.Linear(2, 3)), head="0").changed) == ["0"]
    with pytest.raises(ValueError, match="head must be a module of the model"):
        lw.fuse(model, head=nn.Linear(2, 3))


def test_only_a_large_head_in_training_is_deferred():
    model, tokens = Model(1 << 15), torch.ones(2, 8).long()
    lw.fuse(model)
    assert is_pending(model(tokens)[1])
    assert type(model(tokens[:1])[1]) is torch.Tensor
    with torch.no_grad():
        assert type(model(tokens)[1]) is torch.Tensor
    assert type(model.eval()(tokens)[1]) is torch.Tensor
    assert "copying" in plan.why_not_deferred(2000, 4096, 128_256, on_gpu=True)


def test_the_report_tells_of_a_head_that_nobody_calls():
    def told():
        return "has called the fused head unusual" in str(lw.report())

    model = nn.ModuleDict({"unusual": nn.Linear(8, V)})
    lw.fuse(model, head="unusual")
    assert told()
    copy.deepcopy(model).unusual(torch.ones(8))
    assert not told()


def test_another_thread_gets_its_own_logits(at_any_size):
    model, found = Model(), []
    other = threading.Thread(target=torch.no_grad()(lambda: found.append(model(LABELS)[1])))

    def in_the_middle_of_the_head(*_):
        if torch.is_grad_enabled():
            other.start()
            other.join()

    lw.fuse(model)
    model.out.register_forward_pre_hook(in_the_middle_of_the_head)
    assert_close(model(LABELS)[1], found[0])
    assert type(found[0]) is torch.Tensor


def loaded_from_an_older_pickle(model):
    class Older(pickle.Pickler):
        def reducer_override(self, item):
            if type(item) is not Model:
                return NotImplemented
            return for_transformers._new_fused, (Model,), vars(item)

    model.out._forward_pre_hooks.clear()
    model.out.register_forward_pre_hook(for_transformers._Deferral())
    Older(file := io.BytesIO()).dump(model)
    return pickle.loads(file.getvalue())


compiled = partial(torch.compile, backend="aot_eager")
WAYS = {
    "pickled": (lambda model: pickle.loads(pickle.dumps(model)), {"cpu"}),
    "older-pickle": (loaded_from_an_older_pickle, {"cpu"}),
    "compiled": (compiled, {"cpu"}),
    "fullgraph": (partial(compiled, fullgraph=True), {"stock"}),
    "scripted": (lambda model: torch.jit.script(model), set()),
    "traced": (lambda model: torch.jit.trace(model, LABELS), {"stock"}),
    "exported": (lambda model: torch.export.export(model, (LABELS,)).module(), set()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "way",
    [
        pytest.param(way, marks=pytest.mark.torchscript) if way in ("scripted", "traced") else way
        for way in WAYS
    ],
)
def test_a_model_that_is_copied_or_compiled(at_any_size, way):
    torch.compiler.reset()
    plain, (convert, places) = Model(), WAYS[way]
    lw.fuse(model := copy.deepcopy(plain))
    with counted("linear_cross_entropy") as calls:
        model = convert(model)
        found = model(LABELS)
    expected = plain(LABELS)
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found[0], model.out.weight),
        torch.autograd.grad(expected[0], plain.out.weight),
    )
    assert set(calls) == places


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_loss_of_eager_logits(at_any_size, fullgraph):
    torch.compiler.reset()
    function = compiled(lambda z: ce(z.float(), LABELS[:, 1:]), fullgraph=fullgraph)
    expected = outcome(lambda head, x: ce(head(x)[:, :-1], LABELS[:, 1:]), fuse=False)
    for _ in range(2):
        with counted("linear_cross_entropy") as calls:
            assert_close(outcome(lambda head, x: function(head(x)[:, :-1]), fuse=True), expected)
        assert calls == {"stock" if fullgraph else "cpu": 1}


def test_flops_are_the_plain_models(at_any_size):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(LABELS)[0].backward()
        return counter.get_total_flops()

    lw.fuse(model := Model())
    assert flops(model) == flops(Model())


def test_each_call_of_a_large_head_keeps_its_own_weights(at_any_size):
    head, x = nn.Linear(1024, REUSED_FROM_BYTES // 4096, bias=False), torch.ones(2, 1024)
    lw.fuse(nn.Sequential(head), head=head)
    head(x)  # Leaves its pages for the next.
    logits = []
    for value in (1, 2):
        head.weight.data.fill_(value)
        logits.append(head(x))
    assert all(map(is_pending, logits))
    assert [each.unique().tolist() for each in logits] == [[1024], [2048]]
    logits[0].sum().backward()
    assert head.weight.grad.unique().tolist() == [2]
