"""How much of this process's CPUs other work takes, which distorts every time measured."""

import os
import time
from pathlib import Path

_BUSY_SHARE = 0.2
_SHORTEST_SECONDS = 0.25  # The kernel counts in hundredths.


class LoadWatch:
    """Counts from when it is made."""

    def __init__(self) -> None:
        self._cpus = os.sched_getaffinity(0)
        self._started, self._others = time.monotonic(), self._seconds_of_others()

    def warning(self) -> str | None:
        """What to tell the user, if the machine has been busy."""
        time.sleep(max(0, self._started + _SHORTEST_SECONDS - time.monotonic()))
        cores = (self._seconds_of_others() - self._others) / (time.monotonic() - self._started)
        if cores < _BUSY_SHARE * len(self._cpus):
            return None
        return (
            f"the machine is busy: other work took {cores:.1f} of {len(self._cpus)} CPUs, so the "
            "times are not reliable. Run this again when it is idle."
        )

    def _seconds_of_others(self) -> float:
        try:
            lines = Path("/proc/stat").read_text().splitlines()
        except OSError:
            lines = []
        names, ticks = {f"cpu{number}" for number in self._cpus}, 0
        for name, *fields in map(str.split, lines):
            if name in names:
                user, nice, system, _idle, _waiting, *interrupts_and_stolen = map(int, fields[:8])
                ticks += user + nice + system + sum(interrupts_and_stolen)
        # With the children, since Triton runs its assembler and linker in processes.
        return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])
