"""Calls of the public functions, with seeded inputs, or with unset ones where nothing executes."""

from collections.abc import Callable

import torch
from torch import Tensor

import lanewise_kernels.torch as lw
from ci.simulator.library import settings

Call = Callable[[], Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]


def values(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    return (
        tensor.normal_(generator=torch.Generator().manual_seed(0)) if settings().execute else tensor
    )


def indices(bound: int, *shape: int) -> Tensor:
    if not settings().execute:
        return torch.empty(shape, dtype=torch.int64)
    return torch.randint(bound, shape, generator=torch.Generator().manual_seed(0))


def index_add(count: int, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Call:
    dest, source = values(rows, width, dtype=dtype), values(count, width, dtype=dtype)
    index = indices(rows, count)
    return lambda: lw.index_add_(dest, 0, index, source)


def embedding_gradient(count: int, rows: int, width: int) -> Call:
    """Ours only under ``enable()``."""
    upstream, index = values(count, width), indices(rows, count)
    backward = torch.ops.aten.embedding_dense_backward.default
    return lambda: backward(upstream, index, rows, -1, False)


def loss_with_backward(loss: Loss, scores: Tensor) -> Call:
    scores.requires_grad_()
    target = indices(scores.shape[1], scores.shape[0], *scores.shape[2:])
    upstream = torch.ones((), dtype=scores.dtype)
    return lambda: torch.autograd.grad(loss(scores, target), scores, upstream)[0]
