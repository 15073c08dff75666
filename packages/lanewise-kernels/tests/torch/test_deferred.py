"""The deferred tensor, with the simplest recipe: an outer product whose sum needs no buffer."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lanewise_kernels.torch as lw
from lanewise_kernels.torch.fusing.deferred import Recipe, defer, is_pending
from lanewise_kernels.torch.fusing.short_cut import short_cut


class Outer(Recipe):
    operation, noun = "outer", "products"

    def compute(self):
        return torch.outer(*self.operands)

    def above_autograd(self, func, args, kwargs):
        a, b = self.operands
        whole = func is torch.Tensor.sum and len(args) == 1 and args[0].numel() == len(a) * len(b)
        if not (whole and args[0].may_fuse()):
            return NotImplemented
        long_way = lambda link, a, b: link(0, torch.outer(a, b)).sum()  # noqa: E731
        return short_cut(a.sum() * b.sum(), args, long_way, a, b)


def deferred_outer(a, b):
    recipe = Outer([a.clone(), b.clone()])
    return defer(recipe, (len(a), len(b)), a.dtype, lambda g, needed, a, b: (g @ b, a @ g))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        with torch.enable_grad():
            return z.view(-1)

    @staticmethod
    def backward(ctx, upstream):
        return -upstream.view(3, 4)


def written_through_a_view(z):
    flat = z.view(-1)
    z[0].mul_(2)
    return flat.sum()


def hooked_after_use(z):
    total = z.sum()
    z.register_hook(lambda gradient: gradient * 2)
    return total


def node_hooked_after_use(z):
    total = z.sum()
    z.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    return total


def gradient_penalty(z):
    total = z.sum() ** 2
    return torch.autograd.grad(total, z, create_graph=True)[0].square().sum()


def read_in_inference_mode(z):
    with torch.inference_mode():
        first = z[0].sum().item()
    return z.square().sum() + first


USES = {
    "fused": lambda z: z.t().unsqueeze(0).sum(),
    "changed result": lambda z: z.sum().mul_(2),
    "unknown operator": lambda z: z[1:].exp().sum() + z.sum(),
    "detached": lambda z: z.detach().sum() * z.sum(),
    "custom function": lambda z: Reversed.apply(z).sum(),
    "checkpoint": lambda z: checkpoint(lambda z: z.sum() ** 2, z, use_reentrant=False) + z.max(),
    "copies": lambda z: z.sum() * (pickle.loads(pickle.dumps(z)) * copy.deepcopy(z.detach())).sum(),
    "raw": lambda z: z.sum() * z.tolist()[1][2] * float(z.detach().numpy()[2, 1]),
    "listed": lambda z: (torch.tensor([z[1, 2], z[2, 1:2]]) * z.sum()).sum(),
    "listed as complex": lambda z: torch.tensor([z[1, 2]], dtype=torch.cfloat).real.sum() * z.sum(),
    "as_subclass": lambda z: z.as_subclass(torch.Tensor).sum(),
    **{
        use.__name__: use
        for use in (
            *(written_through_a_view, hooked_after_use, node_hooked_after_use),
            *(gradient_penalty, read_in_inference_mode),
        )
    },
}


@pytest.mark.parametrize("use", USES)
def test_it_equals_the_plain_tensor(use):
    results = []
    for outer in (torch.outer, deferred_outer):
        a, b = torch.tensor([1.0, -2, 0.5]).requires_grad_(), torch.arange(4.0).requires_grad_()
        total = USES[use](outer(a, b))
        results.append((total, *torch.autograd.grad(total, (a, b))))
    torch.testing.assert_close(*results)


@pytest.mark.torchscript
def test_a_trace_records_the_operator_and_not_the_recipe():
    z = deferred_outer(torch.ones(3, requires_grad=True), torch.ones(4))
    traced = torch.jit.trace(lambda z: z.sum(), z, check_trace=False)
    assert traced(torch.full((3, 4), 2.0)) == 24


def test_it_is_computed_only_for_a_reader_whom_the_report_names():
    z = deferred_outer(torch.ones(3, requires_grad=True), torch.ones(4))
    z.view(-1).sum().backward()
    assert is_pending(z)
    z.cos()
    assert not is_pending(z)
    assert "aten.cos.default needed the whole products" in str(lw.report())


def test_another_tensor_may_take_its_data():
    other = torch.zeros(1)
    other.data = deferred_outer(torch.ones(3), torch.ones(4))
    assert other.tolist() == [[1] * 4] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_gpus_torch_refuses_the_pointer_only_until_it_is_computed(device):
    z = deferred_outer(torch.ones(3, device=device), torch.ones(4, device=device))
    with torch._C.DisableTorchFunction(), pytest.raises(RuntimeError, match="put off"):
        z.data_ptr()
    assert z[1:].mul_(2).sum().item() == 16
    assert z.tolist() == [[1] * 4, [2] * 4, [2] * 4]


def test_memory_that_is_reached_behind_its_back_is_an_error():
    z = deferred_outer(torch.ones(3), torch.ones(4))
    with (
        torch._C.DisableTorchFunction(),
        pytest.raises(RuntimeError, match=r"data pointer|put off"),
    ):
        z.data_ptr()
