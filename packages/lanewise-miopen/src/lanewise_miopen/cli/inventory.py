"""What is in a store, and which workers are on this node."""

import os
import time
from contextlib import suppress
from typing import TypedDict

from lanewise_miopen.databases.formats import format_of
from lanewise_miopen.disk import locks
from lanewise_miopen.disk.layout import Kind, Store, version_of
from lanewise_miopen.report import DamagedError, explain
from lanewise_miopen.workers import scratch
from lanewise_miopen.workers.worker import Worker

_KIND_NAMES = {
    Kind.FIND: "find",
    Kind.PERF: "perf",
    Kind.PERF_SQLITE: "perf",
    Kind.KERNELS: "kernels",
    Kind.OBJECT: "kernels",
}


class Database(TypedDict):
    name: str
    path: str
    kind: str
    version: str | None
    entries: int | None
    bytes: int | None
    written: str | None
    error: str | None


class WorkerFolder(TypedDict):
    folder: str
    state: str
    store: str | None


def databases(store: Store) -> list[Database]:
    found = []
    for folder in store.folders:
        with locks.store_lock(folder, write=False):
            for name, kind in folder.databases().items():
                database = Database(
                    name=name,
                    path=folder / name,
                    kind=_KIND_NAMES[kind],
                    version=version_of(name),
                    entries=None,
                    bytes=None,
                    written=None,
                    error=None,
                )
                try:
                    status = os.stat(folder / name)
                    database["bytes"] = status.st_size
                    database["written"] = time.strftime("%F %R", time.localtime(status.st_mtime))
                    database["entries"] = format_of(kind).entries(folder, name)
                except (OSError, DamagedError) as error:
                    database["error"] = explain(error)
                found.append(database)
    return found


def workers() -> list[WorkerFolder]:
    found = []
    with suppress(OSError):
        for path in scratch.worker_folders(scratch.private_root([])):
            if (claim := scratch.claim(path)) is not None:
                os.close(claim)
            store = None
            with suppress(OSError, ValueError):
                store = str(Worker.load(path).store)
            state = "running" if claim is None else "unmerged"
            found.append(WorkerFolder(folder=path, state=state, store=store))
    return found
