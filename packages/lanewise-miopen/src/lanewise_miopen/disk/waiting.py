"""How long to wait for a lock."""

import errno
import os
import time
from collections.abc import Iterator

TIMEOUT_VARIABLE = "LANEWISE_MIOPEN_TIMEOUT"


def timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or "120"
    try:
        if 0 <= float(text) <= 86400:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{TIMEOUT_VARIABLE} must be seconds from 0 to 86400, not {text!r}")


def attempts(lock: str) -> Iterator[None]:
    """Yield once per try, with growing and uneven pauses; raise when the time is up."""
    patience = timeout()
    deadline = time.monotonic() + patience
    pause = 0.001
    yield
    while time.monotonic() < deadline:
        time.sleep(pause * (0.5 + os.urandom(1)[0] / 256))
        pause = min(pause * 1.3, 0.02)
        yield
    raise TimeoutError(errno.ETIMEDOUT, f"still locked after {patience:g} s", lock)
