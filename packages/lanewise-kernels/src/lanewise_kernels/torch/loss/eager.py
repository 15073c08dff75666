"""The loss of a plain eager call, whose arguments have been checked and which nothing intercepts.

The general rules would check them again in both directions, at more cost than the launches.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lanewise_kernels.loss.tensors import Options, Outputs
from lanewise_kernels.routing import Backend
from lanewise_kernels.torch import _compat
from lanewise_kernels.torch._memory import require_storage
from lanewise_kernels.torch._operator import Rules
from lanewise_kernels.torch.loss import run
from lanewise_kernels.torch.loss.operators import Saved


class Checked(NamedTuple):
    """Runs any such call."""

    backend: Backend
    options: Options
    widen: bool

    def forward(self, input: Tensor, target: Tensor, weight: Tensor | None) -> Outputs:
        return run.forward_on(self.backend, self.options, input, target, weight, self.widen)

    def backward(self, upstream: Tensor, *saved: Any) -> Tensor:
        return run.backward_on(self.backend, self.options, upstream, *saved)


class LanewiseEagerLoss(Rules):
    """Takes something like ``Checked``, then the scores, the targets and the class weights."""

    @staticmethod
    def forward(ctx: Any, runner: Any, input: Tensor, target: Tensor, weight: Any) -> Any:
        loss, total_weight, statistics = runner.forward(input, target, weight)
        ctx.save_for_backward(input, target, weight, total_weight, statistics)
        ctx.runner, ctx.form = runner, (input.shape, input.stride(), input.dtype, target.shape)
        return loss

    @staticmethod
    @_compat.untraced
    def backward(ctx: Any, *upstreams: Tensor) -> Any:
        upstream, saved = upstreams[0], ctx.saved_tensors
        input, target, weight = saved[:3]
        if (
            torch.compiler.is_dynamo_compiling()
            or torch.is_grad_enabled()
            or _compat.forward_ad_active()
            or not _compat.nothing_intercepts(upstream)
            or ctx.form
            != (input.shape, input.stride(), input.dtype, target.shape)  # Hooks may differ.
            or upstream.is_cpu != input.is_cpu
        ):
            gradient = Saved(ctx.runner.options, *saved).gradient(upstream)
        else:
            # The scores are a snapshot of ours, or are not read.
            require_storage("the backward of a loss", upstream, target, weight)
            gradient = ctx.runner.backward(upstream, *saved)
        return None, gradient, None, None
