"""Time one call by the wall clock."""

import time
from collections.abc import Callable

_SETTLE_STEP = 0.002
_SETTLE_STEPS = 100


def wall_clock(call: Callable[[], object]) -> float:
    """Seconds that ``call`` takes. Freeing its result is not counted."""
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    del result
    return seconds


def settle() -> None:
    """Wait for this process's threads to rest.

    OpenMP and XLA workers spin for a while after a call, and would take cores from whoever is next.
    """
    for _ in range(_SETTLE_STEPS):
        before = time.process_time()
        time.sleep(_SETTLE_STEP)
        if time.process_time() - before < _SETTLE_STEP / 4:
            return
