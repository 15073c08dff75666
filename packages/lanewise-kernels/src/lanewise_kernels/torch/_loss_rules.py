"""Derivatives and batching of the loss operators.

``torch.library.register_autograd`` has no forward mode and fails under ``torch.func``, and Dynamo
refuses an ``autograd.Function`` that has one. So these rules sit at the dispatcher's Autograd key,
one level at a time, as those of torch's own operators do, and compose with every transform.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from lanewise_kernels.loss.tensors import MEAN, NONE, Loss, Options, wide_dtype
from lanewise_kernels.torch._loss_ops import BACKWARD, FORWARD, NAMES, library
from lanewise_kernels.torch._untraced import untraced


@dataclass
class _Forward:
    """The inputs and by-products of a forward, and the derivatives that follow from them."""

    options: Options
    input: Tensor
    target: Tensor
    weight: Tensor | None
    total_weight: Tensor
    statistics: Tensor

    @property
    def class_dim(self) -> int:
        return min(self.input.dim() - 1, 1)

    def gradient(self, upstream: Tensor) -> Tensor:
        softmax, options = self.options.softmax, self.options[1:]
        tensors = self.input, self.target, self.weight, self.total_weight, self.statistics
        result: Tensor = BACKWARD[softmax](upstream, *tensors, *options)
        return result

    def tangent(self, direction: Tensor) -> Tensor:
        """The change of the loss along ``direction``, in the wide type."""
        softmax, options = self.options.softmax, self.options[1:]
        if not softmax:
            linear: Tensor = FORWARD[False](direction, self.target, self.weight, *options, True)[0]
            return linear
        wide = self.input.to(wide_dtype(self.input.dtype))
        unreduced = replace(self, input=wide, options=self.options._replace(reduction=NONE))
        slopes = unreduced.gradient(wide.new_ones(self.target.shape))
        rows = (slopes * direction).sum(self.class_dim)
        rows = rows.where(_counted(self.target, self.options), 0)
        if self.options.reduction == NONE:
            return rows
        return _averaged(rows.sum(), self.total_weight, self.options).to(wide.dtype)

    def curvature(self, upstream: Tensor, direction: Tensor) -> Tensor:
        """The change of cross-entropy's ``gradient(upstream)`` along ``direction``."""
        wide, smoothing = wide_dtype(self.input.dtype), self.options.smoothing
        scale = _averaged(upstream, self.total_weight, self.options).to(wide)
        if self.weight is not None:
            weight = self.weight.to(wide)
            at_target = _row_weights(self.target, weight, self.options)
            scale = scale * ((1 - smoothing) * at_target + smoothing * weight.mean())
        counted = _counted(self.target, self.options)
        scale = scale.expand_as(counted).unsqueeze(self.class_dim)
        p = self.input.softmax(self.class_dim, dtype=wide)
        change = scale * p * (direction - (p * direction).sum(self.class_dim, keepdim=True))
        return change.where(counted.unsqueeze(self.class_dim), 0)


def _counted(target: Tensor, options: Options) -> Tensor:
    return target.long() != options.ignore_index


def _row_weights(target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    counted = _counted(target, options)
    if weight is None:
        return counted
    labels = target.long().where(counted, 0)
    return weight.gather(0, labels.flatten()).view_as(labels).where(counted, 0)


def _averaged(value: Tensor, total_weight: Tensor, options: Options) -> Tensor:
    if options.reduction != MEAN:
        return value
    return value / total_weight.where(total_weight != 0, math.nan)


@dataclass
class _Redispatch:
    """The rest of an operator's call, as seen from its Autograd key."""

    op: Any
    softmax: bool
    keys: Any
    grad_enabled: bool
    forward_grad_enabled: bool

    def __call__(self, *args: Any) -> Any:
        if not torch._C._are_functorch_transforms_active():
            return self._below_autograd(args)
        # A Function's forward runs with both modes off, but outer transforms need them.
        with (
            torch.set_grad_enabled(self.grad_enabled),
            forward_ad._set_fwd_grad_enabled(self.forward_grad_enabled),
        ):
            return self._below_autograd(args)

    def _below_autograd(self, args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.op.redispatch(self.keys & torch._C._after_autograd_keyset, *args)


def _save(ctx: Any, options: Options, *tensors: Tensor | None) -> None:
    ctx.options = options
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _primals(ctx: Any) -> list[Any]:
    """The saved tensors, which keep the tangents of outer transforms only."""
    return [
        t if t is None else forward_ad.unpack_dual(t, level=0).primal for t in ctx.saved_tensors
    ]


class LanewiseLoss(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        redispatch, input, target, weight, *options, widen = args
        if weight is not None and weight.requires_grad and redispatch.grad_enabled:
            raise RuntimeError("the loss is not differentiable with respect to 'weight'")
        loss, *by_products = redispatch(input, target, weight, *options, widen)
        _save(
            ctx,
            Options(Loss(NAMES[redispatch.softmax]), *options),
            input,
            target,
            weight,
            *by_products,
        )
        ctx.loss_dtype = loss.dtype
        ctx.mark_non_differentiable(*by_products)
        return loss, *by_products

    @staticmethod
    @untraced
    def backward(ctx: Any, *upstreams: Any) -> Any:
        gradient = None
        if upstreams[0] is not None:
            gradient = _Forward(ctx.options, *ctx.saved_tensors).gradient(upstreams[0])
        return None, gradient, *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _, direction, _, weight_direction, *_ = tangents
        if weight_direction is not None:
            raise RuntimeError("the loss is not differentiable with respect to 'weight'")
        with forward_ad._set_fwd_grad_enabled(True):
            tangent = _Forward(ctx.options, *_primals(ctx)).tangent(direction)
            return tangent.to(ctx.loss_dtype), None, None


class LanewiseLossGradient(_SingleLevelFunction):
    """The statistics count as constants: ``curvature`` has the whole dependence on the input."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        redispatch = args[0]
        _save(ctx, Options(Loss(NAMES[redispatch.softmax]), *args[7:]), *args[1:7])
        return redispatch(*args[1:])

    @staticmethod
    @untraced
    def backward(ctx: Any, *directions: Any) -> Any:
        upstream, *saved = ctx.saved_tensors
        forward, (direction,) = _Forward(ctx.options, *saved), directions
        for_upstream = for_input = None
        if direction is not None and ctx.needs_input_grad[1]:
            for_upstream = forward.tangent(direction)
        if direction is not None and ctx.needs_input_grad[2] and ctx.options.softmax:
            for_input = forward.curvature(upstream, direction)
        return None, for_upstream, for_input, *[None] * 7

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _, upstream_direction, direction, *_ = tangents
        with forward_ad._set_fwd_grad_enabled(True):
            upstream, *saved = _primals(ctx)
            forward = _Forward(ctx.options, *saved)
            change = torch.zeros_like(forward.input)
            if upstream_direction is not None:
                change = change + forward.gradient(upstream_direction)
            if direction is not None and ctx.options.softmax:
                change = change + forward.curvature(upstream, direction)
            return change.to(forward.input.dtype)


@untraced
def _autograd(function: Any, op: Any, softmax: bool, keys: Any, *args: Any) -> Any:
    modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
    redispatch = _Redispatch(op, softmax, keys, *modes)
    if not torch._C._are_functorch_transforms_active():
        return function.apply(redispatch, *args)
    with enable_single_level_autograd_function():
        return function.apply(redispatch, *args)


def _batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _one_by_one(op: Any, size: int, dims: Any, args: Any) -> list[Any]:
    """For a batch of class weights, which cannot be folded into the rows."""
    pairs = list(zip(args, dims, strict=True))
    return [op(*(a if d is None else a.select(d, i) for a, d in pairs)) for i in range(size)]


@untraced
def _vmap_forward(softmax: bool, info: Any, dims: Any, *args: Any) -> Any:
    """Fold the batch into the rows, then reduce each member's rows."""
    input, target, weight, reduction, ignore_index, smoothing, widen = args
    options, size = (
        Options(Loss(NAMES[softmax]), reduction, ignore_index, smoothing),
        info.batch_size,
    )
    if dims[2] is not None:
        members = _one_by_one(FORWARD[softmax], size, dims, args)
        return tuple(map(torch.stack, zip(*members, strict=True))), (0, 0, 0)
    input, target = _batch_first(input, dims[0], size), _batch_first(target, dims[1], size)
    last = min(target.dim() - 1, 1)
    folded = input.flatten(0, last), target.flatten(0, last)
    loss, _, statistics = FORWARD[softmax](*folded, weight, NONE, ignore_index, smoothing, True)

    def member_sums(rows: Tensor) -> Tensor:
        return rows.reshape(size, math.prod(target.shape[1:])).sum(1, dtype=torch.float64)

    total_weight = member_sums(_row_weights(target, weight, options))
    dtype = loss.dtype if widen else input.dtype
    if reduction == NONE:
        loss = loss.view(target.shape)
    else:
        loss = _averaged(member_sums(loss), total_weight, options)
    statistics = statistics.view(len(statistics), *target.shape)
    return (loss.to(dtype), total_weight, statistics), (0, 0, 1)


@untraced
def _vmap_backward(softmax: bool, info: Any, dims: Any, *args: Any) -> Any:
    options, size = Options(Loss(NAMES[softmax]), *args[6:]), info.batch_size
    if dims[3] is not None:
        return torch.stack(_one_by_one(BACKWARD[softmax], size, dims, args)), 0
    upstream, input, target, total_weight, statistics = (
        _batch_first(args[i], dims[i], size) for i in (0, 1, 2, 4, 5)
    )
    if options.reduction != NONE:
        upstream = _averaged(upstream, total_weight, options).to(statistics.dtype)
        upstream = upstream.view(size, *[1] * (target.dim() - 1)).expand_as(target)
    last = min(target.dim() - 1, 1)
    folded = _Forward(
        options._replace(reduction=NONE),
        input.flatten(0, last),
        target.flatten(0, last),
        args[3],
        total_weight.new_ones(()),
        statistics.movedim(1, 0).flatten(1, last + 1),
    )
    return folded.gradient(upstream.flatten(0, last)).view(input.shape), 0


for _ops, _function, _vmap in (
    (FORWARD, LanewiseLoss, _vmap_forward),
    (BACKWARD, LanewiseLossGradient, _vmap_backward),
):
    for _softmax, _op in _ops.items():
        library.impl(
            _op, partial(_autograd, _function, _op, _softmax), "Autograd", with_keyset=True
        )
        torch.library.register_vmap(_op, partial(_vmap, _softmax), lib=library)
