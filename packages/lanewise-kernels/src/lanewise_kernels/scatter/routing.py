"""Whether a scatter that ``enable()`` sees is worth taking."""

from typing import NamedTuple

from lanewise_kernels.profiles import NEVER
from lanewise_kernels.routing import below
from lanewise_kernels.scatter.cpu_plan import ScatterCpuTuning
from lanewise_kernels.scatter.plan import ScatterGpuTuning

FEW_ENTRIES = 8
"""Stock rounds a half-precision sum once per entry. Up to here that is four last places at most."""

# From this size stock's CPU index_put_ adds with atomics, in an order that varies between runs.
_STOCK_IS_REPEATABLE_BELOW = 1 << 15


class ScatterCall(NamedTuple):
    operation: str
    half: bool
    entries: int
    """Indices."""
    elements: int
    """Values that are added."""
    deterministic: bool = False
    compiled: bool = False
    """Stock is Inductor's code, which always uses atomics, and sums embeddings in float32."""


def why_stock(call: ScatterCall, tuning: ScatterCpuTuning | ScatterGpuTuning) -> str | None:
    """The reason to leave the call to stock, or None to take it."""
    stock_sums_widely = call.compiled and call.operation == "embedding"
    if call.half and call.entries > FEW_ENTRIES and not stock_sums_widely:
        return None
    if isinstance(tuning, ScatterCpuTuning):
        if call.operation == "index_put" and call.elements >= _STOCK_IS_REPEATABLE_BELOW:
            return None
        return below(call.elements, tuning.stock_below, "elements", "stock_below")
    return _why_stock_on_gpu(call, tuning)


def _why_stock_on_gpu(call: ScatterCall, tuning: ScatterGpuTuning) -> str | None:
    uses_atomics = call.compiled or call.operation in ("index_add", "scatter_add")
    if uses_atomics and not call.deterministic:
        if tuning.beats_atomics_from == NEVER:
            return "stock's atomics are faster (beats_atomics_from)"
        return below(call.elements, tuning.beats_atomics_from, "elements", "beats_atomics_from")
    if call.operation == "embedding":
        return below(call.entries, tuning.embedding_stock_below, "indices", "embedding_stock_below")
    return below(call.elements, tuning.stock_below, "elements", "stock_below")
