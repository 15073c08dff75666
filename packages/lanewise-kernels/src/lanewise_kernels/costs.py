"""The cost model behind the GPU's default thresholds. No GPU has confirmed it; ``tune`` measures.

A call takes as long as the busier of the host and the device. The host pays for the call and for
each launch. The device pays for each launch, for the bytes that it moves, and for each time that a
lone workgroup waits for memory. A threshold is the size from which we expect to take at most a
tenth longer than stock.
"""

from collections.abc import Callable
from typing import NamedTuple

from lanewise_kernels.profiles import NEVER

ALLOWED_SLOWDOWN = 1.1

# Microseconds on the host, without HIP's share of a launch. Ours are the simulated benchmarks'
# ratios to stock's smallest loss, taken at 65 microseconds.
OUR_SMALL_SCATTER_HOST = 40.0
OUR_SORTING_SCATTER_HOST = 95.0
OUR_LOSS_HOST = 220.0
STOCK_OPERATOR_HOST = 6.0
STOCK_LOSS_HOST = 65.0
# Assumed.
HOST_PER_LAUNCH = 3.0
DEVICE_PER_LAUNCH = 2.0
MEMORY_LATENCY = 0.5
# An MI300X's peak. Slower memory would only lower the thresholds.
BYTES_PER_MICROSECOND = 5.3e6

_SORT_LAUNCHES = 6
_STOCK_EMBEDDING_SORTS_ABOVE = 3072
_WE_SORT_ABOVE = 4096
_STOCK_NLL_THREADS = 1024
# The shapes that the thresholds are worked out for, in float32.
_WIDTH = 128
_VOCABULARY = 50_257
_NLL_CLASSES = 10


class Cost(NamedTuple):
    host: float
    launches: int
    bytes_moved: float
    waits: float = 0

    @property
    def microseconds(self) -> float:
        moving = self.bytes_moved / BYTES_PER_MICROSECOND + self.waits * MEMORY_LATENCY
        host = self.host + self.launches * HOST_PER_LAUNCH
        return max(host, self.launches * DEVICE_PER_LAUNCH + moving)


Race = Callable[[int], tuple[Cost, Cost]]
"""Our cost and stock's, at a size."""


def break_even(race: Race) -> int:
    """The power of two from which we are never expected to be too slow."""
    threshold = NEVER
    for size in (1 << exponent for exponent in range(34, -1, -1)):
        ours, stock = race(size)
        if ours.microseconds > ALLOWED_SLOWDOWN * stock.microseconds:
            return threshold
        threshold = size
    return 0


def index_put(elements: int) -> tuple[Cost, Cost]:
    """At every size, stock makes about ten launches to prepare its indices, sorts, and sums."""
    return _our_scatter(elements), _stock_scatter(11, 12 * elements, sorts=True)


def index_add(elements: int) -> tuple[Cost, Cost]:
    """Stock makes one launch, and with few repeats its atomics cost no more than our sums."""
    return _our_scatter(elements), _stock_scatter(1, 8 * elements)


def embedding(indices: int) -> tuple[Cost, Cost]:
    """Stock fills the table and makes one launch, or sorts and sums in two stages."""
    sorts, elements = indices > _STOCK_EMBEDDING_SORTS_ABOVE, indices * _WIDTH
    return _our_scatter(elements), _stock_scatter(12 if sorts else 2, 12 * elements, sorts)


def nll_loss(rows: int) -> tuple[Cost, Cost]:
    """Both fill the gradient. Stock's threads wait for a target, then for a score, both ways."""
    filled = 4 * rows * _NLL_CLASSES
    return Cost(OUR_LOSS_HOST, 4, filled), _stock_loss(3, filled, rows)


def cross_entropy(logits: int) -> tuple[Cost, Cost]:
    """We pass over the logits five times, with the copy that guards them, and stock six."""
    return Cost(OUR_LOSS_HOST, 6, 20 * logits), _stock_loss(5, 24 * logits, logits / _VOCABULARY)


def _our_scatter(elements: int) -> Cost:
    entries = elements // _WIDTH
    if entries <= _WE_SORT_ABOVE:
        return Cost(OUR_SMALL_SCATTER_HOST, 2, 12 * elements)
    return Cost(OUR_SORTING_SCATTER_HOST, 4 + _SORT_LAUNCHES, 12 * elements)


def _stock_scatter(operators: int, bytes_moved: float, sorts: bool = False) -> Cost:
    host = (operators + sorts) * STOCK_OPERATOR_HOST
    return Cost(host, operators + sorts * _SORT_LAUNCHES, bytes_moved)


def _stock_loss(launches: int, bytes_moved: float, rows: float) -> Cost:
    return Cost(STOCK_LOSS_HOST, launches, bytes_moved, waits=4 * rows / _STOCK_NLL_THREADS)
