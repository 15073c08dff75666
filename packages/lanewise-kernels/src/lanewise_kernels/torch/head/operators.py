"""``torch.ops.lanewise.linear_cross_entropy``, and the unfused form that stands in for it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lanewise_kernels.loss.tensors import NONE, REDUCTIONS
from lanewise_kernels.torch import _backends, _compat
from lanewise_kernels.torch._memory import require_storage
from lanewise_kernels.torch._operator import Operator, Rules, widened
from lanewise_kernels.torch._report import count
from lanewise_kernels.torch.head.run import OPERATION, Head, Results, compute, empty_results

_REDUCTION_NAMES = {number: name for name, number in REDUCTIONS.items()}


def logits_of(input: Tensor, matrix: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    """All of them, for what cannot be fused."""
    logits = F.linear(input, matrix, bias)
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def _kernel(*args: Any) -> Results:
    head = Head(*args)
    results = compute(head)
    if head.upstream is None:
        count(OPERATION, _backends.place_of(head.input).backend, head.input)
    return results


class LanewiseLinearCrossEntropy(Rules):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *args: Any) -> Any:
        loss, *by_products = run(*args)
        ctx.settings = args[5:]
        ctx.save_for_backward(*args[:5], *by_products)
        ctx.mark_non_differentiable(*by_products)
        ctx.set_materialize_grads(False)
        return loss, *by_products

    @staticmethod
    @_compat.untraced
    def backward(ctx: Any, *upstreams: Any) -> Any:
        upstream, saved, wanted = upstreams[0], ctx.saved_tensors, ctx.needs_input_grad[1:4]
        head, (factor, *sums) = Head(*saved[:5], *ctx.settings), saved[5:]
        if upstream is None:
            gradients: Any = (None, None, None)
        elif torch.is_grad_enabled():
            gradients = _differentiable_gradients(head, upstream, wanted)
        elif head.reduction == NONE:
            _, factor, *sums = HEAD(*head._replace(upstream=upstream, wanted=list(wanted)))
            gradients = _scaled(head, sums, factor, wanted, are_spent=True)
        else:
            gradients = _scaled(head, sums, factor * upstream, wanted, not _compat.graph_is_kept())
        return None, *gradients, *[None] * (len(head) - 3)


def _scaled(head: Head, sums: Any, factor: Tensor, wanted: Any, are_spent: bool) -> list[Any]:
    """In their own memory if nothing will read them again: the weight's is as large as the head."""
    reuse = (
        not torch.compiler.is_dynamo_compiling()
        and are_spent
        and _compat.nothing_intercepts(factor, *sums)
    )
    if reuse:
        require_storage(OPERATION, *sums)
    leaves: Any = head[:3]
    return [
        (total.detach().mul_(factor) if reuse else total * factor).to(like.dtype)
        if needed
        else None
        for total, like, needed in zip(sums, leaves, wanted, strict=True)
    ]


def _differentiable_gradients(head: Head, upstream: Tensor, wanted: Any) -> list[Any]:
    """For ``create_graph``. Higher derivatives need the logits."""
    # Views, so that a weight which also made the input gets only the head's share here.
    leaves = [None if each is None else each.view_as(each) for each in head[:3]]
    input, matrix, bias = (None if each is None else widened(each) for each in leaves)
    assert input is not None and matrix is not None  # noqa: PT018
    loss = F.cross_entropy(
        logits_of(input, matrix, bias, head.softcap),
        head.target,
        None if head.weight is None else head.weight.to(input.dtype),
        ignore_index=head.ignore_index,
        reduction=_REDUCTION_NAMES[head.reduction],
        label_smoothing=head.smoothing,
    )
    needed: Any = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(loss, needed, upstream, create_graph=True))
    return [next(found) if want else None for want in wanted]


HEAD = Operator(
    OPERATION,
    "(Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    "Tensor? upstream, int reduction, int ignore_index, float label_smoothing, float? softcap, "
    "bool skip_ignored, ScalarType product_dtype, bool[] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _kernel,
    lambda *args: empty_results(Head(*args)),
    LanewiseLinearCrossEntropy,
)
