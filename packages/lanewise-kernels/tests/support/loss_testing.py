"""The float64 oracle for the losses."""

import torch
import torch.nn.functional as F
from kernel_testing import assert_rounded_once, counted

import lanewise_kernels.torch as lw
from lanewise_kernels.loss.tensors import empty_gradient, empty_outputs

LOSSES = ["nll_loss", "cross_entropy"]
REDUCTIONS = ["none", "mean", "sum"]


def random_case(shape, dtype=torch.float32, device="cpu"):
    """Scores of this shape, and targets for them."""
    class_dim = min(len(shape) - 1, 1)
    rows = shape[:class_dim] + shape[class_dim + 1 :]
    scores = (3 * torch.randn(shape, dtype=torch.float64)).to(device, dtype)
    return scores, torch.randint(shape[class_dim], rows).to(device)


def random_weight(scores):
    return (0.5 + torch.rand(scores.shape[min(scores.dim() - 1, 1)])).to(scores)


def loss_and_gradient(function, scores, target, upstream=None, **options):
    scores = scores.detach().requires_grad_()
    loss = function(scores, target, **options)
    upstream = torch.ones_like(loss) if upstream is None else upstream.to(loss)
    return loss.detach(), torch.autograd.grad(loss, scores, upstream)[0]


def _by_rows(name):
    """Stock sums classes that lie apart one by one, which is less exact than our float64."""

    def loss(scores, target, **options):
        rows = scores.movedim(min(scores.dim() - 1, 1), -1).unsqueeze(0).flatten(0, -2)
        result = getattr(F, name)(rows, target.flatten(), **options)
        return result.view(target.shape) if result.dim() else result

    return loss


def assert_matches_float64(name, backend_name, scores, target, **options):
    """Our loss and its gradient are stock's in float64, rounded once, and `scores` is untouched."""
    unreduced = options.get("reduction") == "none"
    upstream = (0.5 + torch.rand(target.shape if unreduced else ())).to(scores.dtype)
    before = scores.clone()
    with counted(name) as calls:
        loss, gradient = loss_and_gradient(getattr(lw, name), scores, target, upstream, **options)
    assert calls == {backend_name: 1}
    assert loss.dtype == gradient.dtype == scores.dtype
    torch.testing.assert_close(scores, before, rtol=0, atol=0, equal_nan=True)

    scores, target = scores.detach().cpu().double().contiguous(), target.cpu().long()
    if options.get("weight") is not None:
        options["weight"] = options["weight"].cpu().double()
    exact, exact_gradient = loss_and_gradient(_by_rows(name), scores, target, upstream, **options)

    # What the terms of each sum add up to in magnitude. A softmax's terms add up to 1.
    smoothing = options.pop("label_smoothing", 0)
    if name == "nll_loss":
        assert_rounded_once(loss, exact, F.nll_loss(-scores.abs(), target, **options))
        assert_rounded_once(gradient, exact_gradient)
        return
    ones, at_target = loss_and_gradient(
        F.nll_loss, -torch.ones_like(scores), target, upstream, **options
    )
    assert_rounded_once(loss, exact, exact.abs() + ones)
    class_dim = min(scores.dim() - 1, 1)
    row_scale = at_target.abs().sum(class_dim, keepdim=True)
    # exp(x) inherits the rounding of x, which is relative to x.
    log_p = scores.log_softmax(class_dim).clamp(min=-100)
    terms = log_p.exp() * (1 - log_p / 8) + smoothing / scores.shape[class_dim]
    magnitude = exact_gradient.abs() + at_target.abs() + row_scale * terms
    # Probabilities that would be subnormal in float32 are taken for 0.
    assert_rounded_once(gradient, exact_gradient, magnitude + row_scale * 1e-31)


def launch_both_ways(kernels, scores, target, weight, options, gradient=None):
    """A backend's own functions. Without a `gradient` to fill, dense logits are copied into one."""
    outputs, copy = empty_outputs(scores, target, options, widen=False), None
    if gradient is None:
        gradient = empty_gradient(scores)
        dense = gradient.stride() == scores.stride() and not scores.storage_offset()
        copy = gradient if options.softmax and dense else None
    flat = scores.flatten(2) if scores.dim() > 3 else scores
    kernels.prepare_forward(flat, options)(flat, target, weight, outputs, copy)
    saved = flat, target, weight, *outputs[1:], gradient
    kernels.prepare_backward(flat, gradient, options)(torch.ones_like(outputs.loss), *saved)
    return outputs.loss
