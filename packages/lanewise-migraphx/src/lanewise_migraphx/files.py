"""Digests, atomic writes and locks."""

import fcntl
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

DIGEST_LENGTH = 32
_BLOCK_BYTES = 120_000  # stays in the cache, and below the size that malloc maps afresh
T = TypeVar("T")
_ENCODER = json.JSONEncoder(sort_keys=True)


def digest(value: object) -> str:
    """A name for anything that JSON can hold."""
    return hashlib.sha256(_ENCODER.encode(value).encode()).hexdigest()[:DIGEST_LENGTH]


def file_digest(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def _blocks(path: Path) -> Iterator[bytes]:
    """Half the system calls of a file object, which shows in a small model's warm start."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        while block := os.read(descriptor, _BLOCK_BYTES):
            yield block
    finally:
        os.close(descriptor)


def checksum(path: Path) -> int | None:
    """A CRC-32, which finds damage several times faster than a digest. None if unreadable."""
    value = 0
    try:
        for block in _blocks(path):
            value = zlib.crc32(block, value)
    except OSError:
        return None
    return value


def first_damaged(folder: Path, checksums: Mapping[str, int | None]) -> Path | None:
    paths = ((path_of(folder, name), value) for name, value in checksums.items())
    return next((path for path, value in paths if checksum(path) != value), None)


@lru_cache(1024)
def path_of(*parts: Path | str) -> Path:
    """``Path(*parts)``. Building paths afresh would be a third of a small model's warm start."""
    return Path(*parts)


@lru_cache(256)
def _decoded(content: bytes, parse: Callable[[dict[str, Any]], Any]) -> Any:
    try:
        record = json.loads(content)
        return parse(record) if isinstance(record, dict) else None
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        return None


def read_as(path: Path, parse: Callable[[dict[str, Any]], T]) -> T | None:
    """What ``parse`` makes of a JSON file. A missing or damaged one counts as never written."""
    try:
        parsed: T | None = _decoded(b"".join(_blocks(path)), parse)
    except OSError:
        return None
    return parsed


def read_record(path: Path) -> dict[str, Any] | None:
    return read_as(path, dict)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of ``path`` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_record(path: Path, record: object) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(record, indent=1) + "\n")


def folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a search may be at work in it
                total += Path(parent, name).lstat().st_size
    return total


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock alone. Without ``wait``, a taken lock raises ``BlockingIOError``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough once the process has forked


@contextmanager
def shared(path: Path) -> Iterator[None]:
    """Hold a lock beside other readers. A read-only store that lacks the file needs none."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    except OSError:
        descriptor = None
    if descriptor is None:
        yield
        return
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def contents(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and time of each file in a program's folder."""
    try:
        return {f.name: (f.stat().st_size, f.stat().st_mtime_ns) for f in os.scandir(folder)}
    except OSError:
        return {}
