"""Make a Hugging Face causal language model compute its training loss without its logits.

Nearly all of them end in ``self.loss_function(self.lm_head(hidden), labels, ...)``. So the model's
own ``forward`` runs, but its head is given no rows, and its loss function gets the hidden states
instead. A trial on two tokens shows whether the model does anything else to its logits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from lanewise_kernels.torch import _compat
from lanewise_kernels.torch._report import count_stock
from lanewise_kernels.torch.fusing import Outcome
from lanewise_kernels.torch.fusing.logit_trial import UnfusableError, find_softcap
from lanewise_kernels.torch.head.functions import NOT_PLAIN, Call, fused, unfused, why_unfused
from lanewise_kernels.torch.head.run import OPERATION

_DONE = "its training loss comes from linear_cross_entropy"


class _Deferral:
    """A hook on the head. While it is armed, it keeps the head's input and passes on no rows."""

    def __init__(self, softcap: float | None) -> None:
        self.softcap = softcap
        self.armed = False
        self.hidden: Tensor | None = None

    def __call__(self, head: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
        if not self.armed:
            return None
        self.hidden = inputs[0]
        return (inputs[0][..., :0, :],)


def adapt(module: nn.Module) -> Outcome | None:
    """Give a language model a subclass of its own class, of the same name."""
    model: Any = module
    if not isinstance(module, PreTrainedModel) or model.get_output_embeddings() is None:
        return None
    if hasattr(model, "_lanewise_deferral"):
        return Outcome(True, _DONE)
    if "forward" in vars(model):
        return Outcome(False, "something has replaced its forward: call fuse before that")
    if why := _why_not(model, hooks=0):
        return Outcome(False, why)
    try:
        softcap = find_softcap(model)
    except UnfusableError as error:
        return Outcome(False, str(error))
    model._lanewise_deferral = _Deferral(softcap)
    model.get_output_embeddings().register_forward_pre_hook(model._lanewise_deferral)
    model.__class__ = _fused_class(model.__class__)
    return Outcome(True, _DONE + (f", with a soft cap of {softcap:g}" if softcap else ""))


def _why_not(model: Any, hooks: int) -> str | None:
    """Asked again at each step, since adapters and sharding are often applied after ``fuse``."""
    head = model.get_output_embeddings()
    if model.loss_function is not ForCausalLMLoss or model.config.is_encoder_decoder:
        return "its loss is not the causal language-modelling loss"
    if type(head) is not nn.Linear:
        return f"its head is a {type(head).__name__}, not a plain torch.nn.Linear"
    if type(head.weight) not in _compat.TRACEABLE_TYPES:
        return NOT_PLAIN
    if "forward" in head.__dict__ or _compat.count_hooks(head) != hooks:
        return "its head has hooks, or has been replaced since fuse"
    if getattr(model, "_is_replica", False):
        return "DataParallel's replicas share their hooks"
    return None


@functools.cache
def _fused_class(base: Any) -> type:
    own_loss: Callable[[Any], Callable[..., Tensor]] = base.loss_function.fget

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.training and torch.is_grad_enabled() and kwargs.get("labels") is not None):
            return base.forward(self, *args, **kwargs)
        if why := _why_not(self, hooks=1):
            count_stock(OPERATION, kwargs["labels"], why)
            return base.forward(self, *args, **kwargs)
        deferral = self._lanewise_deferral
        try:
            deferral.armed = True
            return _without_logits(base.forward(self, *args, **kwargs))
        finally:
            deferral.armed, deferral.hidden = False, None

    def loss_function(self: Any) -> Callable[..., Tensor]:
        if self._lanewise_deferral.armed:
            return functools.partial(_loss, self.get_output_embeddings(), self._lanewise_deferral)
        return own_loss(self)

    def reduce(self: Any, protocol: int) -> Any:
        return _new_fused, (base,), self.__getstate__()

    members = {
        "forward": forward,
        "loss_function": property(loss_function, base.loss_function.fset),
        "__reduce_ex__": reduce,
        # transformers saves the class's name, and looks its module's source up.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    return type(base.__name__, (base,), members)


def _new_fused(base: type) -> Any:
    return object.__new__(_fused_class(base))


def _loss(
    head: nn.Linear,
    deferral: _Deferral,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """What ``ForCausalLMLoss`` would give. Each position predicts the next one's label."""
    hidden = deferral.hidden
    assert hidden is not None
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    call = Call(
        *(hidden.flatten(0, -2), head.weight, shift_labels.flatten().to(hidden.device), head.bias),
        reduction="mean" if num_items_in_batch is None else "sum",
        ignore_index=ignore_index,
        softcap=deferral.softcap,
        skip_ignored=True,
    )
    if why := why_unfused(call):
        count_stock(OPERATION, hidden, why)
    loss = (unfused if why else fused)(call, widen=True)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _without_logits(output: Any) -> Any:
    """None is harder to mistake for logits than a tensor with no rows."""
    if isinstance(output, tuple):
        return tuple(None if _has_no_rows(each) else each for each in output)
    return type(output)(**{name: each for name, each in output.items() if name != "logits"})


def _has_no_rows(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() > 1 and item.shape[-2] == 0
