"""The device under trial, and the timing of calls on it."""

import importlib.metadata
import math
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from lanewise_kernels import native
from lanewise_kernels.devices import Device, describe
from lanewise_kernels.frameworks import require

_BATCH_SECONDS = 0.002


class DeviceError(ValueError):
    """The device that was asked for cannot be used."""


class Contender(NamedTuple):
    call: Callable[[], object]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext


@dataclass(frozen=True)
class Bench:
    device: torch.device
    backend: Literal["cpu", "triton"]
    description: Device
    elements: int
    """The most elements of any one input."""

    @classmethod
    def open(cls, device: torch.device | str, elements: int | None = None) -> "Bench":
        device = torch.device(device)
        if device.type != "cpu":
            require("triton")
            return cls(device, "triton", describe(device), elements or 2**26)
        if native.WHY_MISSING:
            raise DeviceError(f"there is no CPU core to measure: {native.WHY_MISSING}")
        return cls(device, "cpu", describe(device), elements or 2**23)

    def versions(self) -> dict[str, str]:
        """What a figure measured here depends on, beside the device."""
        found = {"python": platform.python_version(), "torch": str(torch.__version__)}
        with suppress(importlib.metadata.PackageNotFoundError):
            found = {"lanewise-kernels": importlib.metadata.version("lanewise-kernels"), **found}
        if self.backend == "cpu":
            return found | {"threads": str(torch.get_num_threads())}
        runtimes = {"hip": torch.version.hip, "cuda": torch.version.cuda}
        found["triton"] = require("triton").__version__
        return found | {name: version for name, version in runtimes.items() if version}

    def race(self, contenders: Sequence[Contender], rounds: int) -> list[list[float]]:
        """Seconds per call, for each contender in each of several interleaved rounds.

        This is wall time for a batch of calls and one wait for the device, so it is the greater
        of the host's share and the device's, as in a training loop.
        """
        repeats = []
        for contender in contenders:
            self._time(contender, 1)  # Compiles, and fills the allocator's cache.
            repeats.append(math.ceil(_BATCH_SECONDS / self._time(contender, 1)))
        times: list[list[float]] = [[] for _ in contenders]
        for turn in range(rounds):
            for index in sorted(range(len(contenders)), reverse=bool(turn % 2)):
                times[index].append(self._time(contenders[index], repeats[index]))
        return times

    def ratio(self, challenger: Contender, holder: Contender) -> float:
        """The challenger's time over the holder's: the median of paired rounds."""
        new, old = self.race([challenger, holder], rounds=7)
        return statistics.median(first / second for first, second in zip(new, old, strict=True))

    def _time(self, contender: Contender, repeats: int) -> float:
        with contender.setting():
            self._wait()
            start = time.perf_counter()
            for _ in range(repeats):
                contender.call()
            self._wait()
            return (time.perf_counter() - start) / repeats

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
