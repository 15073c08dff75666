"""The arrays and dtypes that the kernels take."""

from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def wide_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The type that ``dtype`` is summed in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def as_array(value: ArrayLike) -> ArrayLike:
    """``jax.jit`` would take a list for a tree of scalars."""
    return jnp.asarray(value) if isinstance(value, list | tuple) else value


def as_traced(*values: ArrayLike) -> list[Array]:
    """What ``jax.jit`` makes of its arguments. Under ``jax.disable_jit`` they come as they were."""
    return [jnp.asarray(value) for value in values]


def static_integer(name: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be a static integer, not {value!r}")
    return int(value)


def is_static(*sizes: object) -> bool:
    """Whether none is symbolic, as ``jax.export`` allows. Those cannot always be compared."""
    return all(isinstance(size, Integral) for size in sizes)


def nan_where(condition: Array, values: ArrayLike) -> Array:
    """``jnp.where(condition, nan, values)``, with no constant NaN for ``debug_nans`` to report."""
    nan_bits = np.float32("nan").view(np.int32)
    nans = lax.bitcast_convert_type(jnp.where(condition, nan_bits, np.int32(0)), np.float32)
    return jnp.where(condition, nans.astype(jnp.result_type(values)), values)


def is_integer(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer)


def signed(index: Array) -> Array:
    """As int32 or int64. An unsigned value too large for that stays out of range."""
    dtype = np.int64 if index.dtype.itemsize == 8 else np.int32
    if index.dtype in (np.uint32, np.uint64):
        index = jnp.minimum(index, np.asarray(np.iinfo(dtype).max, index.dtype))
    return index.astype(dtype)
