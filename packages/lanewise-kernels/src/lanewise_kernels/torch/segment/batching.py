"""The rule of ``vmap`` for every segment operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lanewise_kernels.torch._operator import Operator, with_batch_at


def batch_rule(operator: Callable[[], Operator], rows: tuple[int, ...]) -> Callable[..., Any]:
    """A batch that is only in the arguments at ``rows`` makes them wider. Any other is a loop."""

    def rule(size: int, dims: Any, *args: Any) -> Any:
        batched = {i for i, dim in enumerate(dims) if dim is not None and dim != [None] * _len(dim)}
        if batched <= set(rows):
            return _widened(operator(), size, dims, list(args), rows)
        if not size:
            raise RuntimeError("vmap over an empty batch of indices or weights is not supported")
        members = operator().one_by_one(size, dims, args)
        if isinstance(members[0], Tensor):
            return torch.stack(members), 0
        return tuple(map(torch.stack, zip(*members, strict=True))), (0,) * len(members[0])

    return rule


def _len(dim: Any) -> int:
    return len(dim) if isinstance(dim, list) else 0


def _widened(operator: Operator, size: int, dims: Any, args: Any, rows: tuple[int, ...]) -> Any:
    for i in rows:
        if args[i] is not None:
            stacked = with_batch_at(2, args[i], dims[i], size)
            args[i], shape = stacked.flatten(1), stacked.shape[1:]
    results = operator(*args)
    if isinstance(results, Tensor):
        return results.unflatten(1, shape), 2
    # Tallies that were not asked for are empty, with one dimension.
    outputs = tuple(each.unflatten(1, shape) if each.dim() == 2 else each for each in results)
    return outputs, tuple(2 if each.dim() == 3 else None for each in outputs)
