"""Where a workgroup's lanes lie in the rows of a contiguous matrix."""

import triton
import triton.language as tl

from lanewise_kernels.gpu.numerics import round_to, widen


@triton.jit
def place(
    unit: tl.tensor, vectors: tl.tensor, GROUPS: tl.constexpr, LANES: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """Each group's item and each lane's vector. Neighbouring workgroups share their items."""
    strips = tl.cdiv(vectors, LANES)
    item = (unit // strips) * GROUPS + tl.arange(0, GROUPS)[:, None, None]
    return item, (unit % strips).to(tl.int32) * LANES + tl.arange(0, LANES)[None, :, None]


@triton.jit
def at(
    row: tl.tensor,
    column: tl.tensor,
    vectors: tl.tensor,
    VECTOR: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    """Counted in vectors first, so that the compiler sees the alignment."""
    return (row.to(OFFSET) * vectors + column) * VECTOR + tl.arange(0, VECTOR)[None, None, :]


@triton.jit
def fetch(matrix: tl.tensor, offsets: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """In the wide type. What is not wanted is undefined."""
    return widen(tl.load(matrix + offsets, wanted))


@triton.jit
def as_compared(message: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A weighted message ties with another where their rounded products do."""
    return widen(round_to(message, like.dtype.element_ty))


@triton.jit
def if_equal(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A factor, so that an infinite share of a NaN result gives NaN as in torch."""
    return (left == right).to(left.dtype)
