"""The simulator in this process: its settings, and what it counts."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from enum import IntEnum

TARGET_VARIABLE = "LANEWISE_SIMULATED_TARGET"
EXECUTE_VARIABLE = "LANEWISE_SIMULATOR_EXECUTES"


class Schedule(IntEnum):
    """The order of the waves between two barriers. Workgroups run last to first unless FORWARDS."""

    FORWARDS = 0
    BACKWARDS = 1
    RANDOM = 2


class Settings(ctypes.Structure):
    """``cdna::Settings`` in native/base.h."""

    execute: int
    """If 0, a launch is counted and does nothing."""
    schedule: int
    seed: int
    """Of the random schedule, and of the garbage in fresh registers and LDS."""
    find_races: int
    """Keep a history of every byte touched, which is several times slower."""
    count_lines: int
    ulp_error: int
    """1 or 2: exp, log and sqrt are one unit in the last place too high, or too low."""
    preload_arguments: int
    """If 0, act as firmware that cannot preload a kernel's arguments into registers."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in __annotations__)


@dataclass
class Counts:
    """``cdna::Counts`` in native/base.h. These are costs, and never a GPU's time."""

    launches: int = 0
    workgroups: int = 0
    instructions: int = 0
    """Each executed by a whole wave."""
    bytes_loaded: int = 0
    bytes_stored: int = 0
    line_bytes: int = 0
    """128 for each cache line that a vector instruction touches. Counted under ``count_lines``."""
    float_atomics: int = 0
    races: int = 0
    """Instructions that raced. Counted under ``find_races``."""


@functools.cache
def load() -> ctypes.CDLL:
    """The library that ``python -m ci.simulator`` built for this process."""
    if TARGET_VARIABLE not in os.environ:
        raise RuntimeError("there is no simulator here: run this under `./nox -s simulate`")
    library = ctypes.CDLL(os.environ["TRITON_LIBHIP_PATH"])
    library.simulator_settings.restype = ctypes.POINTER(Settings)
    library.simulator_counts.restype = ctypes.POINTER(ctypes.c_uint64)
    library.simulator_lend.argtypes = [ctypes.c_uint64, ctypes.c_uint64]
    library.simulator_take_first_race.restype = ctypes.c_char_p
    return library


def settings() -> Settings:
    """The live settings: assign to a field to change it."""
    live: Settings = load().simulator_settings()[0]
    return live


@contextmanager
def configured(**changes: int) -> Iterator[None]:
    """Change some of the settings for the duration of the block."""
    live = settings()
    before = {name: getattr(live, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(live, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(live, name, value)


@contextmanager
def counting() -> Iterator[Counts]:
    """After the block, what Triton and XLA launched in it. Wait for JAX's results within it."""
    names, totals = [field.name for field in fields(Counts)], load().simulator_counts()
    counts, before = Counts(), totals[: len(names)]
    try:
        yield counts
    finally:
        for name, earlier, now in zip(names, before, totals[: len(names)], strict=True):
            setattr(counts, name, now - earlier)


def take_first_race() -> str:
    """Where the first race since the last call was, or the empty string."""
    return str(load().simulator_take_first_race().decode())
