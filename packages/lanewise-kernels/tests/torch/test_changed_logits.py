"""Logits that change, or vanish, between the loss and its backward give stock's gradient."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from kernel_testing import counted
from loss_testing import random_case
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lanewise_kernels.torch as lw
from lanewise_kernels.cpu_core import READS_WITHOUT_COPYING, address

CHANGES = {
    "in-place": lambda logits: logits.div_(0.25),
    "through-data": lambda logits: logits.data.zero_(),
    "through-a-view": lambda logits: logits.detach()[1].fill_(7),
    "freed": lambda logits: logits.untyped_storage().resize_(0),
}


def offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


SURROUNDINGS = {
    "plain": lambda function, x: function(x),
    "checkpoint": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "offloaded": offloaded,
}
both_ways = pytest.mark.parametrize("ours", [F, lw], ids=["routed", "explicit"])


def assert_as_stock(backend, ours, run):
    with lw.enabled() if ours is F else nullcontext(), counted("cross_entropy") as calls:
        result = run(ours.cross_entropy)
    assert set(calls) == {backend.name}
    assert_close(result, run(F.cross_entropy))


@both_ways
@pytest.mark.parametrize("around", SURROUNDINGS.values(), ids=SURROUNDINGS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_after_the_loss(backend, ours, around, change):
    scores, target = random_case((4, 9), device=backend.device)

    def run(cross_entropy):
        def head(x):
            logits = x * 1
            loss = cross_entropy(logits, target)
            change(logits)
            return loss.square()

        return torch.autograd.grad(around(head, scores.requires_grad_()), scores)

    assert_as_stock(backend, ours, run)


@both_ways
@pytest.mark.parametrize("transformed", [False, True])
def test_a_loop_that_fills_one_buffer(backend, ours, transformed):
    scores, target = random_case((4, 9), device=backend.device)

    def run(cross_entropy):
        def decode(x):
            outputs, loss = x.new_zeros(3, 4, 9), 0
            for step in range(3):
                outputs[step] = x * (step + 1)
                loss = loss + cross_entropy(outputs[step], target)
            return loss

        if transformed:
            return torch.func.grad(decode)(scores)
        return torch.autograd.grad(decode(scores.requires_grad_()), scores)

    assert_as_stock(backend, ours, run)


@pytest.mark.parametrize("shared", ["before", "after"])
def test_changed_through_numpy(shared):
    scores, target = random_case((16, 4200))
    logits = scores.requires_grad_() * 1
    array = logits.detach().numpy() if shared == "before" else None
    loss = lw.cross_entropy(logits, target)
    (logits.detach().numpy() if array is None else array)[:] = 0
    assert not logits.any()
    expected = torch.autograd.grad(F.cross_entropy(scores, target), scores)
    assert_close(torch.autograd.grad(loss, scores), expected)


def saved_logits(loss):
    return loss.grad_fn.saved_tensors[0]


@pytest.mark.skipif(not READS_WITHOUT_COPYING, reason="this torch cannot read without copying")
def test_untouched_logits_are_never_copied_on_a_cpu():
    scores, target = random_case((16, 4200))
    start = address(scores.requires_grad_())
    with lw.enabled():
        loss = F.cross_entropy(scores, target)
        scores.argmax(1)
        loss.backward(retain_graph=True)
    assert address(saved_logits(loss)) == address(scores) == start


def test_one_step_of_a_buffer_keeps_no_more_than_itself():
    buffer, target = torch.randn(4, 16, 4200, requires_grad=True), torch.zeros(16).long()
    kept = saved_logits(loss := lw.cross_entropy(buffer[0], target))
    assert (len(kept.untyped_storage()), loss.requires_grad) == (buffer[0].nbytes, True)


def test_a_gpus_copy_becomes_the_gradient_in_the_last_backward_only(backend):
    if backend.name == "cpu":
        pytest.skip("the CPU makes no copy")
    scores, target = random_case((4, 9), device=backend.device)
    before = scores.clone()
    loss = lw.cross_entropy(scores.requires_grad_(), target)
    copy = address(saved_logits(loss))
    (first,) = torch.autograd.grad(loss, scores, retain_graph=True)
    (last,) = torch.autograd.grad(loss, scores)
    assert address(first) != copy == address(last)
    assert torch.equal(first, last)
    assert torch.equal(scores, before)
