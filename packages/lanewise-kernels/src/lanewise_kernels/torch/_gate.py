"""Build and load ``gate.cpp``, which hands small calls to stock without entering Python."""

import atexit
import ctypes
import enum
import fcntl
import functools
import hashlib
import json
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lanewise_kernels import prepared
from lanewise_kernels.routing import Rule

_SOURCE = Path(__file__).with_name("gate.cpp")
_LONGEST_BUILD_SECONDS = 300

library: Any = None
"""The gate's functions, once ``load`` has succeeded."""


class Measure(enum.IntEnum):
    """How the gate finds a call's entries and width, from the arguments of its index and data."""

    LISTED = 0  # Each value of the index stands for an equal share of the data.
    BAGGED = 1  # Or for one of the data's rows.
    EXPANDED = 2  # As in `scatter_add`.
    SELECTED = 3  # As in `index_put`.


@functools.cache
def load() -> str | None:
    """Why there is no gate, or None."""
    global library
    try:
        library = _from_cache()
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines() or [str(error)]
        return f"it did not compile: {next((x for x in lines if 'error' in x), lines[-1])}"
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f"it cannot be built: {error}"
    library.gate_take_tallies.restype = ctypes.c_char_p
    prepared.forgetters.append(library.gate_forget)
    atexit.register(library.gate_remove)  # Before torch removes the kernels under it.
    return None


def teach(rule: Rule) -> None:
    """Let the gate apply the rule to calls like the one that this thread has from it."""
    if library:
        bounds = [bound for sizes in rule.ranges for bound in (sizes.start, sizes.stop)]
        library.gate_teach(rule.encode(), (ctypes.c_int64 * len(bounds))(*bounds))


def take_tallies() -> Iterator[tuple[str, str, torch.dtype, int, list[int], list[int]]]:
    """Each operation, reason and dtype, with its new calls and their extreme shapes."""
    for line in library.gate_take_tallies().decode().splitlines() if library else ():
        operation, why, dtype, *numbers = line.split("\t")
        yield operation, why, getattr(torch, dtype), *map(json.loads, numbers)


def _from_cache() -> ctypes.PyDLL:
    """Or, where the user has no cache of their own, built for this process alone."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lanewise")  # noqa: PTH111
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return _from_folder(folder)
    with tempfile.TemporaryDirectory() as private:
        return _from_folder(Path(private))


def _from_folder(folder: Path) -> ctypes.PyDLL:
    # Conda keeps the libraries and headers outside the package, and links only the libraries.
    root = Path(torch.__file__).with_name("lib").joinpath("libc10.so").resolve().parents[1]
    options = ["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", f"-I{root}/include"]
    options += [f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    options += [f"-L{root}/lib", "-ltorch_cpu", "-lc10"]
    build = options, torch.__version__, torch.version.git_version, os.uname().machine
    digest = hashlib.sha256(repr(build).encode() + _SOURCE.read_bytes()).hexdigest()
    path = folder / f"gate-{digest[:16]}.so"
    if not path.exists():
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # One rank compiles, and the others wait.
            if not path.exists():
                _compile(options, path)
    # Through the descriptor, which stays open, so that the file cannot be swapped after the check.
    descriptor = os.open(path, os.O_RDONLY)
    if not _is_private(os.fstat(descriptor)):
        raise PermissionError(f"others can write to {path}")
    return ctypes.PyDLL(f"/proc/self/fd/{descriptor}")


def _compile(options: list[str], path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        subprocess.run(
            [*compiler, _SOURCE, *options, "-o", draft],
            check=True, capture_output=True, errors="replace", timeout=_LONGEST_BUILD_SECONDS,
            stdin=subprocess.DEVNULL, umask=0o077,
        )  # fmt: skip
        draft.replace(path)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


if __name__ == "__main__":
    raise SystemExit(load())
