"""Skip the routing and the checks of a GPU loss that has been trained on before.

They depend only on the shapes and settings, and would cost the host more than the launches do. This
covers the usual call: contiguous tensors, no class weights, and a backward to come.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lanewise_kernels.loss.tensors import Options
from lanewise_kernels.torch import _backends, _compat
from lanewise_kernels.torch._memory import as_private, may_overwrite, require_storage
from lanewise_kernels.torch._report import count
from lanewise_kernels.torch.loss.eager import LanewiseEagerLoss

_MOST_REMEMBERED = 4096
_ALIGNMENT = 16


class _Known:
    """Runs such calls for ``LanewiseEagerLoss``."""

    def __init__(self, options: Options, launches: Any) -> None:
        self.options, self.launches = options, launches
        self._name, self.softmax = options.loss.value, options.softmax
        self._labels = f"lanewise::{self._name}", f"lanewise::{self._name}_backward"

    def forward(self, input: Tensor, target: Tensor, weight: None) -> Any:
        with _compat.profiled_as(self._labels[0]):
            outputs = self.launches.forward(input, target)
        count(self._name, "triton", input)
        return outputs

    def backward(self, upstream: Tensor, input: Tensor, *saved: Any) -> Tensor:
        gradient = input.detach() if may_overwrite(input) else torch.empty_like(input)
        with _compat.profiled_as(self._labels[1]):
            self.launches.backward(upstream, input, *saved, gradient)
        return gradient


_known: dict[Hashable, _Known] = {}


def signature(options: Options, input: Any, target: Any, explicit: bool) -> Hashable | None:
    """All that routing and the checks depend on, or None for a call of another kind."""
    if (
        torch.compiler.is_dynamo_compiling()
        or type(input) is not Tensor
        or type(target) is not Tensor
    ):
        return None
    if not (
        (input.is_cuda or _backends.forced == "triton")
        and input.requires_grad
        and torch.is_grad_enabled()
        and _compat.nothing_intercepts(input, target)
        and not _compat.forward_ad_active()
        and input.is_contiguous()
        and target.is_contiguous()
    ):
        return None
    autocast = torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu")
    tensors = input.shape, input.dtype, input.device, target.shape, target.dtype, target.device
    return options, explicit, _backends.forced, autocast, tensors


def repeat(key: Hashable, input: Tensor, target: Tensor) -> Tensor | None:
    """The loss, if a call with this signature is remembered."""
    known = _known.get(key)
    if known is None or not known.launches.are_current():
        return None
    require_storage(known.options.loss.value, input, target)
    if known.softmax:
        input = as_private(input.clone())
    elif input.data_ptr() % _ALIGNMENT:
        return None
    loss: Tensor = LanewiseEagerLoss.record(known, input, target, None)
    return loss


def remember(key: Hashable, options: Options, input: Tensor, target: Tensor, loss: Tensor) -> None:
    """After a call that the kernels took."""
    if input.dim() > 1 and input.numel():
        if len(_known) >= _MOST_REMEMBERED:
            _known.clear()
        launches = _backends.gpu_launcher("loss").Launches(input, target, options, loss.dtype)
        _known[key] = _Known(options, launches)
