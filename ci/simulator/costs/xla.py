"""What XLA's ROCm back end makes of the JAX functions, over what it makes of JAX's own."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import lanewise_kernels.jax as lwj
from ci.simulator.library import Counts, counting


def executed(function: Callable[..., Any], *operands: Any) -> tuple[Any, Counts]:
    """The result of a jitted call on the simulated GPU, and its counts."""
    operands = jax.block_until_ready(jax.device_put(operands, jax.devices("gpu")[0]))
    compiled = jax.jit(function).lower(*operands).compile()
    with counting() as counts:
        result = jax.block_until_ready(compiled(*operands))
    return result, counts


def measure() -> dict[str, Any]:
    random = np.random.default_rng(0)
    index = random.integers(4000, size=20_000, dtype=np.int32)
    updates = random.standard_normal((20_000, 64), np.float32)
    table, exact = np.zeros((4000, 64), np.float32), np.zeros((4000, 64))
    np.add.at(exact, index, updates)
    result, ours = executed(lwj.index_add, table, index, updates)
    np.testing.assert_allclose(result, exact, atol=1e-4)
    _, stock = executed(lambda x, i, u: x.at[i].add(u), table, index, updates)
    return {
        "jax-instructions": ours.instructions / stock.instructions,
        "jax-bytes-loaded": ours.bytes_loaded / stock.bytes_loaded,
    }
