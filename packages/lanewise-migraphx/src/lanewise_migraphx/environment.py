"""The environment variables that steer the provider, and keeping them under control."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lanewise_migraphx.errors import InputError

EXHAUSTIVE = "ORT_MIGRAPHX_EXHAUSTIVE_TUNE"
COMPILE_THREADS = "MIGRAPHX_GPU_COMPILE_PARALLEL"
_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

# Prefixes, and what each would do to a plain session. The first that matches applies.
_EFFECTS = {
    EXHAUSTIVE: "overrides the provider option; session() follows it when not told otherwise",
    "ORT_MIGRAPHX_MODEL_CACHE_PATH": "loads programs whatever their weights, precision or tuning",
    "ORT_MIGRAPHX_CACHE_DIR": "loads programs whatever their weights, precision or tuning",
    "ORT_MIGRAPHX_LOAD_": "loads one program whatever the model or shape",
    "ORT_MIGRAPHX_": "overrides the provider's options",
    "ORT_ROCM_": "overrides the ROCm provider's options",
    "ORT_LOAD_CONFIG_FROM_MODEL": "takes session options from the model",
    "MIGRAPHX_PROBLEM_CACHE": "makes exhaustive tuning skip the kernels that it lists",
    "MIGRAPHX_": "changes what MIGraphX compiles; to keep it, pass it with --set or switches=",
    "MIOPEN_": "changes which convolutions MIOpen picks",
    "HIPBLASLT_TUNING_": "changes which GEMMs hipBLASLt picks",
    "ROCBLAS_LAYER": "logs every call, which skews timings",
    "AMD_LOG_LEVEL": "logs every call, which skews timings",
    "AMD_SERIALIZE_": "waits for every kernel, which skews timings",
    "HIP_LAUNCH_BLOCKING": "waits for every kernel, which skews timings",
}
_HONOURED = {"MIOPEN_SYSTEM_DB_PATH", COMPILE_THREADS}

_lock = threading.RLock()


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_lock)


def snapshot() -> dict[str, str]:
    """The caller's environment, never one that another thread's ``overridden`` has set up."""
    with _lock:
        return dict(os.environ)


def exhaustive_requested(argument: bool | None) -> bool | None:
    """The argument, else the variable, else ``None``."""
    if argument is not None:
        if argument not in (True, False):
            raise InputError(f"exhaustive_tune must be True, False or None, not {argument!r}")
        return bool(argument)
    with _lock:
        value = os.environ.get(EXHAUSTIVE, "")
    word = value.strip().lower()
    if word and word not in _WORDS:
        raise InputError(f"{EXHAUSTIVE} is {value!r}; use 1, true or on, or 0, false or off")
    return _WORDS.get(word)


def checked_switches(given: Mapping[str, object] | None) -> dict[str, str]:
    """The ``MIGRAPHX_`` variables that the user wants for every compile."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"switches must be a dict of names and values, not {given!r}")
    switches = {}
    for name, value in (given or {}).items():
        if not (isinstance(name, str) and re.fullmatch("MIGRAPHX_[A-Z0-9_]+", name)):
            raise InputError(f"{name!r} is not a switch: their names begin with MIGRAPHX_")
        if name == "MIGRAPHX_PROBLEM_CACHE":
            raise InputError(f"{name} cannot be set: it {_EFFECTS[name]}")
        if not isinstance(value, str | int) or "\0" in str(value):
            raise InputError(f"the switch {name} needs a word or a number, not {value!r}")
        # MIGraphX would take "True" for off.
        switches[name] = {"True": "1", "False": "0"}.get(str(value), str(value))
    if not switches.get(COMPILE_THREADS, "1").isdecimal():
        raise InputError(f"{COMPILE_THREADS} must be a count, not {switches[COMPILE_THREADS]!r}")
    return dict(sorted(switches.items()))


def interfering() -> dict[str, str]:
    """The variables now set that would change a compile or a timing, each with its effect."""
    return {
        name: next(effect for prefix, effect in _EFFECTS.items() if name.startswith(prefix))
        for name in sorted(snapshot())
        if name.startswith(tuple(_EFFECTS)) and name not in _HONOURED
    }


def clean() -> dict[str, str]:
    unwanted = interfering()
    return {name: value for name, value in snapshot().items() if name not in unwanted}


@contextmanager
def overridden(prefix: str, values: Mapping[str, str]) -> Iterator[None]:
    """For a while, the variables that start with ``prefix`` are ``values`` and no others."""
    with _lock:
        saved = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(prefix)}
        try:
            os.environ.update({prefix + name: value for name, value in values.items()})
            yield
        finally:
            for name in values:
                os.environ.pop(prefix + name, None)
            os.environ.update(saved)
