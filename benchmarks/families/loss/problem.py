"""A loss workload's tensors, and its float64 answer."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lanewise_kernels.loss.workloads import LossWorkload

_CHUNK_ELEMENTS = 1 << 20
_CACHE_LINE_BYTES = 64

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Problem:
    def __init__(self, workload: LossWorkload, device: str) -> None:
        self.workload = workload
        self.stock: LossFunction = getattr(F, workload.operation)
        generator = torch.Generator(device).manual_seed(0)
        self.scores = torch.randn(workload.shape, generator=generator, device=device)
        self.scores = self.scores.to(getattr(torch, workload.dtype))
        if workload.operation == "nll_loss":
            self.scores.abs_().neg_()  # Like log-probabilities, so that their sum does not cancel.
        self.scores.requires_grad_(workload.backward)
        # Copied, because NumPy puts its arrays on huge pages and torch does not.
        self.target = torch.tensor(workload.targets(), device=device)

    def step(self, function: LossFunction) -> Sequence[Tensor]:
        """The loss and, if the workload has a backward, a fresh gradient."""
        loss = function(self.scores, self.target)
        if not self.workload.backward:
            return (loss,)
        return loss, *torch.autograd.grad(loss, self.scores)

    def error(self, results: Sequence[Tensor]) -> float:
        """The worst error of the loss or of any element of the gradient, relative to that value.

        Against the largest element instead, the targets would hide every other probability.
        """
        worst = 0.0
        for result, expected in zip(results, self._expected, strict=True):
            pieces = (t.detach().reshape(-1).split(_CHUNK_ELEMENTS) for t in (result, expected))
            for got, wanted in zip(*pieces, strict=True):
                error = float((got - wanted).div_(wanted.abs().clamp_(min=1e-30)).abs_().max())
                worst = max(worst, math.inf if math.isnan(error) else error)
        return worst

    def floor(self) -> Callable[[], object]:
        """Stream over the targets and the scores that each pass reads, and write a gradient."""
        # As float32 whatever they hold, since torch streams no other type as fast.
        scores, target = (
            t.detach().view(-1).view(torch.float32) for t in (self.scores, self.target)
        )
        softmax = self.workload.operation == "cross_entropy"
        read = scores if softmax else scores[: self._floats_in_lines_with_a_target()]
        if not self.workload.backward:
            return lambda: (target.sum(), read.sum())
        gradient = torch.zeros_like(scores)
        write = partial(torch.neg, scores, out=gradient) if softmax else gradient.zero_
        return lambda: (target.sum(), read.sum(), target.sum(), write())

    def _floats_in_lines_with_a_target(self) -> int:
        offsets = torch.arange(self.scores.numel(), dtype=torch.int32, device=self.scores.device)
        picked = offsets.view_as(self.scores).gather(1, self.target.unsqueeze(1))
        lines = (picked // (_CACHE_LINE_BYTES // self.scores.itemsize)).unique()
        return len(lines) * _CACHE_LINE_BYTES // 4

    @cached_property
    def _expected(self) -> list[Tensor]:
        """Stock in float64, a few samples at a time. The gradient is kept in float32."""
        samples = max(1, _CHUNK_ELEMENTS // self.scores[0].numel())
        loss = self.scores.new_zeros((), dtype=torch.float64)
        gradient = torch.empty_like(self.scores, dtype=torch.float32)
        pieces = (t.split(samples) for t in (self.scores.detach(), self.target, gradient))
        for scores, target, part in zip(*pieces, strict=True):
            wide = scores.double().requires_grad_(self.workload.backward)
            share = self.stock(wide, target) * (target.numel() / self.target.numel())
            loss += share.detach()
            if self.workload.backward:
                part.copy_(torch.autograd.grad(share, wide)[0])
        return [loss, gradient] if self.workload.backward else [loss]
