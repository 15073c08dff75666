"""The mathematics of the losses' higher derivatives, in torch's own operators."""

import math

import torch
from torch import Tensor

from lanewise_kernels.loss.tensors import MEAN, NONE, Options, wide_dtype


def class_dim(input: Tensor) -> int:
    return min(input.dim() - 1, 1)


def counted(target: Tensor, options: Options) -> Tensor:
    return target.long() != options.ignore_index


def row_weights(target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    kept = counted(target, options)
    if weight is None:
        return kept
    labels = target.long().where(kept, 0)
    return weight.gather(0, labels.flatten()).view_as(labels).where(kept, 0)


def averaged(value: Tensor, total_weight: Tensor, options: Options) -> Tensor:
    if options.reduction != MEAN:
        return value
    return value / total_weight.where(total_weight != 0, math.nan)


def along(
    slopes: Tensor, direction: Tensor, target: Tensor, total_weight: Tensor, options: Options
) -> Tensor:
    """The change of the loss along ``direction``, given the gradients of its unreduced rows."""
    rows = (slopes * direction).sum(class_dim(slopes)).where(counted(target, options), 0)
    if options.reduction == NONE:
        return rows
    return averaged(rows.sum(), total_weight, options).to(slopes.dtype)


def curvature(
    upstream: Tensor,
    direction: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    total_weight: Tensor,
    options: Options,
) -> Tensor:
    """The change of cross-entropy's gradient along ``direction``."""
    wide, smoothing, dim = wide_dtype(input.dtype), options.smoothing, class_dim(input)
    scale = averaged(upstream, total_weight, options).to(wide)
    if weight is not None:
        weight = weight.to(wide)
        at_target = row_weights(target, weight, options)
        scale = scale * ((1 - smoothing) * at_target + smoothing * weight.mean())
    kept = counted(target, options)
    scale = scale.expand_as(kept).unsqueeze(dim)
    p = input.softmax(dim, dtype=wide)
    change = scale * p * (direction - (p * direction).sum(dim, keepdim=True))
    return torch.where(kept.unsqueeze(dim), change, 0)
