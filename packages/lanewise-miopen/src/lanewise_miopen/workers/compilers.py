"""The caches of Triton, Inductor and comgr: used on local disk, and kept in a lasting folder.

All three name their files by content and are safe among the processes of one node, so those share
one copy. It is the network filesystem that breaks them.
"""

import fcntl
import hashlib
import json
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress

from lanewise_miopen.disk import files, waiting
from lanewise_miopen.disk.layout import home_dir
from lanewise_miopen.report import DamagedError, explain
from lanewise_miopen.workers import scratch

VARIABLES = {
    "triton": "TRITON_CACHE_DIR",
    "inductor": "TORCHINDUCTOR_CACHE_DIR",
    "comgr": "AMD_COMGR_CACHE_DIR",
}
_HOME, _SEEDED = "home-1", "seeded"
_GROUP = "__grp__"  # Triton's list of one kernel's files, by absolute path


def home_of(name: str, store: str | None) -> str:
    """Where a compiler's cache is kept: in a named store, else where the compiler would write."""
    if store is not None:
        return os.path.join(store, name)
    if named := os.environ.get(VARIABLES[name]):
        outer = os.path.dirname(named)
        if os.path.basename(outer).startswith(scratch.CACHE_PREFIX):  # a run inside a run
            with suppress(OSError):
                return os.fsdecode(files.read(os.path.join(outer, _HOME)))
        return os.path.abspath(os.path.expanduser(named))
    if name == "triton":
        return os.path.abspath(f"{os.environ.get('TRITON_HOME') or home_dir()}/.triton/cache")
    caches = os.environ.get("XDG_CACHE_HOME") or f"{home_dir()}/.cache"
    # Inductor's own default is in the temporary folder, which does not last.
    return os.path.abspath(f"{caches}/{'comgr' if name == 'comgr' else 'lanewise/inductor'}")


class LocalCache:
    def __init__(self, path: str, home: str, claim: int) -> None:
        self.path, self.home, self.claim = path, home, claim
        self.folder = os.path.join(path, "cache")
        self._saved_at = 0.0

    @classmethod
    def open(cls, root: str, name: str, home: str, notes: list[str]) -> "LocalCache":
        """Join this node's copy of ``home``, which is filled once for ranks that start together."""
        started = time.time()
        digest = hashlib.sha256(os.fsencode(home)).hexdigest()[:12]
        path = os.path.join(root, f"{scratch.CACHE_PREFIX}{name}-{digest}")
        for _ in waiting.attempts(path):
            with suppress(FileExistsError):
                os.mkdir(path, 0o700)
            if (claim := scratch.claim(path, fcntl.LOCK_SH)) is not None:
                cache = cls(path, home, claim)
                break
        try:
            os.makedirs(cache.folder, exist_ok=True)
            files.replace(os.path.join(path, _HOME), os.fsencode(home), durable=False)
            with open(os.path.join(path, _SEEDED), "ab") as stamp:
                fcntl.flock(stamp, fcntl.LOCK_EX)
                if not stamp.tell() or os.path.getmtime(stamp.name) < started:
                    failures = copy_newer(home, cache.folder)
                    notes += [f"starting without some of {home}: {why}" for why in failures[:1]]
                    stamp.write(b".")
        except OSError:
            os.close(cache.claim)
            raise
        return cache

    def save(self) -> list[str]:
        """Keep what has been compiled since the last call. Returns what went wrong."""
        started = time.time()
        if not (failures := copy_newer(self.folder, self.home, since=self._saved_at)):
            self._saved_at = started - 2  # file times are coarser than the clock
        return failures

    def close(self, notes: list[str]) -> None:
        """Save, and remove the copy unless another process is using it."""
        failures = copy_newer(self.folder, self.home)
        notes += [f"new files are not being kept in {self.home}: {why}" for why in failures[:1]]
        os.close(self.claim)
        if (claim := scratch.claim(self.path)) is not None:
            with suppress(OSError):
                # Whatever a rank that was killed meanwhile had added is saved first.
                lasting = not os.path.isdir(self.home) or os.access(self.home, os.W_OK)
                if not (copy_newer(self.folder, self.home) and lasting):
                    files.remove_tree(self.path)
            os.close(claim)


def recover(path: str, notes: list[str]) -> bool:
    """Save and remove a copy that a killed job left. False if it is in use."""
    if (claim := scratch.claim(path)) is None:
        return False
    try:
        home = os.fsdecode(files.read(os.path.join(path, _HOME)))
    except (OSError, DamagedError):  # it was never filled
        os.close(claim)
        return False
    LocalCache(path, home, claim).close(notes)
    return True


def copy_newer(source: str, destination: str, since: float = 0) -> list[str]:
    """Copy each finished file that ``destination`` lacks or has older. Returns the failures."""
    failures = []
    # A group goes last, so that no reader finds one whose files are not there yet.
    for name in sorted(_files_in(source), key=lambda name: _GROUP in name):
        path, target = os.path.join(source, name), os.path.join(destination, name)
        try:
            status = os.stat(path)
            if status.st_ctime >= since and not _is_current(target, status):
                _copy(path, target, status)
        except (FileNotFoundError, DamagedError):  # pruned meanwhile, or no cache's file
            continue
        except OSError as error:
            failures.append(explain(error))
    return failures


def _files_in(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = filter(_is_lasting, folders)
        for name in filter(_is_lasting, names):
            yield os.path.relpath(os.path.join(parent, name), folder)


def _is_lasting(name: str) -> bool:
    """Not a lock, nor one of the names that the compilers write under before renaming."""
    passing = (".lock", ".tmp", ".tmp.o", ".timestamp", files.DRAFT_ENDING)
    return not (
        name in ("lock", "locks") or name.startswith((".", "tmp.")) or name.endswith(passing)
    )


def _is_current(target: str, status: os.stat_result) -> bool:
    try:
        found = os.stat(target)
    except FileNotFoundError:
        return False
    return found.st_size > 0 and int(found.st_mtime) >= int(status.st_mtime)  # Lustre's precision


def _copy(path: str, target: str, status: os.stat_result) -> None:
    data: bytes | None = files.read(path)
    if data and os.path.basename(path).startswith(_GROUP):
        data = _moved_group(data, os.path.dirname(target))
    elif data and path.endswith((".so", ".o")) and not _is_whole_object(data):
        return
    if data and os.stat(path).st_mtime_ns == status.st_mtime_ns:
        files.make_subfolder(os.path.dirname(target))
        files.replace(target, data, durable=False)
        with suppress(OSError):
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _moved_group(data: bytes, folder: str) -> bytes | None:
    try:
        group = json.loads(data)
        paths = group["child_paths"].items()
        moved = {name: os.path.join(folder, os.path.basename(path)) for name, path in paths}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    complete = all(map(os.path.exists, moved.values()))
    return json.dumps(group | {"child_paths": moved}).encode() if complete else None


def _is_whole_object(data: bytes) -> bool:
    """Inductor's compiler writes straight to the final name. The section table comes last."""
    if not data.startswith(b"\x7fELF") or len(data) < 64:
        return any(data[:4]) and not data.startswith(b"\x7fELF")
    start, size, sections = struct.unpack_from("<Q10xHH", data, 0x28)
    return bool(start + size * sections <= len(data))
