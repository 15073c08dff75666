"""``nll_loss``, ``cross_entropy`` and their modules."""

import re
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from lanewise_kernels.loss.cpu import out_of_bounds
from lanewise_kernels.loss.tensors import REDUCTIONS, Loss, Options
from lanewise_kernels.torch._operator import REFUSED, leaves_python, scripted_as, widened
from lanewise_kernels.torch._report import count_stock
from lanewise_kernels.torch.loss import repeats
from lanewise_kernels.torch.loss.calls import compute, why_too_small, why_unfit
from lanewise_kernels.torch.loss.derivatives import class_dim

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
    why: str | None = REFUSED
    if isinstance(input, Tensor) and isinstance(reduction, str) and reduction in REDUCTIONS:
        options, why = Options(loss, REDUCTIONS[reduction], ignore_index, smoothing), None
        plain = weight is None and type(ignore_index) is int and type(smoothing) is float
        key = repeats.signature(options, input, target, explicit=True) if plain else None
        if key is not None and (repeated := repeats.repeat(key, input, target)) is not None:
            return repeated
        # A compiled graph does not choose by size, which would recompile it for each side.
        if not (torch.compiler.is_compiling() or input.is_nested):
            why = why_too_small(options, input, input.shape, weight is not None, explicit=True)
        if not (why := why or why_unfit(options, input, target, weight)):
            return compute(options, input, target, weight, key=key)
    count_stock(loss.value, input, why or REFUSED)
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
