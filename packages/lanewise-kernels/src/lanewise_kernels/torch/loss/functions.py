"""``nll_loss``, ``cross_entropy`` and their modules."""

import re
from typing import Any, Literal, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from lanewise_kernels.loss.cpu import out_of_bounds
from lanewise_kernels.loss.tensors import REDUCTIONS, Loss, Options, empty_gradient
from lanewise_kernels.torch import _compat
from lanewise_kernels.torch._memory import ALIGNMENT, prepared_for
from lanewise_kernels.torch._operator import REFUSED, leaves_python, scripted_as, widened
from lanewise_kernels.torch._report import count_stock
from lanewise_kernels.torch.loss import run
from lanewise_kernels.torch.loss.operators import FORWARD, class_dim

Caller = Literal["explicit", "routed", "graph", "owner"]
"""A routed call's gradient is contiguous, as stock's. A graph's size has been judged already.
An owner's scores are ours to keep, at any size."""

# What TorchScript and ONNX get: torch's own operators, in float32 for half precision.


def _portable_nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    if weight is not None:
        weight = widened(weight)
    loss = F.nll_loss(widened(input), target, weight, size_average, ignore_index, reduce, reduction)
    return loss.to(input.dtype)


def _portable_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if weight is not None:
        weight = widened(weight)
    wide, target = widened(input), widened(target)
    return F.cross_entropy(
        wide, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    ).to(input.dtype)


@scripted_as(_portable_nll_loss)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """``torch.nn.functional.nll_loss``, summed in float64 and in a fixed order.

    A row with log-probabilities ``x`` and target ``t`` loses ``-weight[t] * x[t]``. The mean
    divides by the sum of ``weight[t]`` over the rows whose target is not ``ignore_index``.
    """
    reduction = _one_reduction(size_average, reduce, reduction)
    if leaves_python():
        return _portable_nll_loss(input, target, weight, None, ignore_index, None, reduction)
    return _loss(Loss.NLL, input, target, weight, ignore_index, reduction, 0.0)


@scripted_as(_portable_cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """``torch.nn.functional.cross_entropy``, fused: it stores no log-probabilities.

    Class probabilities as ``target`` go to stock.
    """
    reduction = _one_reduction(size_average, reduce, reduction)
    if leaves_python():
        return _portable_cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
    return _loss(
        Loss.CROSS_ENTROPY, input, target, weight, ignore_index, reduction, label_smoothing
    )


class NLLLoss(torch.nn.NLLLoss):
    """``torch.nn.NLLLoss``, computed by :func:`nll_loss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """``torch.nn.CrossEntropyLoss``, computed by :func:`cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


def _one_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    # The module turns the deprecated pair into a name, with torch's warning.
    return torch.nn.NLLLoss(size_average=size_average, reduce=reduce).reduction


def _loss(
    loss: Loss,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    result: Tensor | str = REFUSED
    if isinstance(input, Tensor) and isinstance(reduction, str) and reduction in REDUCTIONS:
        options = Options(loss, REDUCTIONS[reduction], ignore_index, smoothing)
        result = compute(options, input, target, weight, "explicit")
    if not isinstance(result, str):
        return result
    count_stock(loss.value, input, result)
    try:
        if loss is Loss.NLL:
            return F.nll_loss(input, target, weight, None, ignore_index, None, reduction)
        return F.cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, smoothing
        )
    except IndexError as error:
        _raise_with_class_count(error, input)


def _raise_with_class_count(error: IndexError, input: Tensor) -> NoReturn:
    """Stock names a bad target but not the number of classes. Say both, whoever served the call."""
    found = re.fullmatch(r"Target (-?\d+) is out of bounds\.", str(error))
    if not found:
        raise error
    raise out_of_bounds(int(found[1]), input.shape[class_dim(input)]) from None


def compute(
    options: Options, input: Tensor, target: Any, weight: Any, caller: Caller, widen: bool = False
) -> Tensor | str:
    """The loss, or why stock must compute it. ``widen`` keeps it in float32, as autocast does."""
    autocast, tensors = run.under_autocast(input), (input, target, weight)
    if (
        torch.compiler.is_dynamo_compiling()
        or not (isinstance(target, Tensor) and (weight is None or isinstance(weight, Tensor)))
        or not (type(options.ignore_index) is int and type(options.smoothing) is float)
        or not _compat.nothing_intercepts(*tensors)
        or _compat.forward_ad_active()
    ):
        return _through_the_dispatcher(options, caller, widen or autocast, *tensors)
    graph = torch.is_grad_enabled()
    trains = graph and input.requires_grad
    settings = options, caller, widen or autocast, trains
    unfit = graph and weight is not None and weight.requires_grad
    call = prepared_for((settings, autocast, unfit), tensors, _prepare, *settings, tensors)
    if isinstance(call, str):
        return call
    if isinstance(call, torch.memory_format):
        return compute(options, input.clone(memory_format=call), target, weight, "owner", widen)
    rules: Any = FORWARD[options.loss].rules
    outputs = rules.apply(call, *tensors, *options[1:], widen) if trains else call(*tensors)
    return outputs[0]  # type: ignore[no-any-return]


def _prepare(
    options: Options, caller: Caller, widen: bool, trains: bool, tensors: Any
) -> run.Forward | str | torch.memory_format:
    """Or the format of a copy that must be made first.

    The backward must not see what is written to the logits later. Autograd's version check cannot
    stand in for a copy: checkpointing, offloading and ``.data`` get past it.
    """
    input = tensors[0]
    if why := _why_stock(options, caller, *tensors):
        return why
    if trains and caller == "routed" and not input.is_contiguous():
        return torch.contiguous_format
    if not (trains and options.softmax):  # NLL's backward reads no scores.
        return run.Forward(options, *tensors, widen=widen)
    dense = input.is_contiguous() or input.stride() == empty_gradient(input).stride()
    if caller != "owner" and (not dense or input.data_ptr() % ALIGNMENT):
        return torch.preserve_format
    return run.Forward(options, *tensors, widen=widen, copies=caller != "owner", owns=dense)


def _why_stock(options: Options, caller: Caller, *tensors: Any) -> str | None:
    input, weighted, why = tensors[0], tensors[2] is not None, None
    # A compiled graph does not choose by size, which would recompile it for each side.
    if caller in ("explicit", "routed") and not (torch.compiler.is_compiling() or input.is_nested):
        why = run.why_too_small(options, input, input.shape, weighted, caller == "explicit")
    return why or run.why_unfit(options, *tensors)


def _through_the_dispatcher(
    options: Options, caller: Caller, widen: bool, input: Tensor, *others: Any
) -> Tensor | str:
    if why := _why_stock(options, caller, input, *others):
        return why
    # Under a transform `requires_grad` tells too little. Inductor drops a copy that is not needed.
    trains = torch.is_grad_enabled() and (input.requires_grad or _compat.transforms_active())
    if trains and caller != "owner":
        if caller == "routed" and not input.is_contiguous():
            input = input.contiguous()
        elif options.loss is Loss.CROSS_ENTROPY:  # Torch 2.9 cannot trace a tuple's property.
            input = input.clone()
    loss: Tensor = FORWARD[options.loss](input, *others, *options[1:], widen)[0]
    return loss
