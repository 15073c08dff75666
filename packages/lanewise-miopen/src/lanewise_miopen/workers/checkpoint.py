"""Merging workers that are still running, as a program: its arguments are their folders.

It is a process of its own because POSIX locks belong to a process. Inside the one that runs MIOpen,
closing a database would drop MIOpen's locks on it, and SQLite would delete a log that is in use.
"""

import fcntl
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from lanewise_miopen.databases.formats import format_of
from lanewise_miopen.databases.merging import Plan, carry_out
from lanewise_miopen.disk.layout import Folder
from lanewise_miopen.report import DamagedError, MergeReport, explain
from lanewise_miopen.workers import scratch
from lanewise_miopen.workers.worker import Worker


def merge_running(worker: Worker, report: MergeReport) -> list[OSError]:
    """Nothing is deleted, since the job may yet be killed."""
    worker.killed = True
    failures = []
    for own, store in zip(worker.own.folders, worker.store.folders, strict=True):
        if own is worker.own.cache and worker.store.versioned and not worker.knows_version():
            continue
        failures += _merge_folder(worker, own, store, report)
    return failures


def _merge_folder(worker: Worker, own: Folder, store: Folder, report: MergeReport) -> list[OSError]:
    plan: Plan = {}
    advances: list[Callable[[], None]] = []
    for name, kind, source in worker.changes(own, outdated=False):
        plan.setdefault((name, kind), []).append(source)
        with suppress(OSError, DamagedError):  # on a full disk, it is merged again next time
            record = worker.seeds / source.name
            os.makedirs(os.path.dirname(record), 0o700, exist_ok=True)
            advances.append(format_of(kind).hold(source, record))
    if not (failures := carry_out(plan, store, report)):
        for advance in advances:
            with suppress(OSError, DamagedError):
                advance()
    return failures


def main() -> None:
    report, failures = MergeReport(), []
    for path in sys.argv[1:]:
        try:
            # The claim lasts until this process ends, even if the job ends first.
            if scratch.claim(path, fcntl.LOCK_SH) is not None:
                failures += merge_running(Worker.load(path), report)
        except (OSError, ValueError) as error:
            failures.append(OSError(explain(error)))
    print(json.dumps({"report": vars(report), "failures": list(map(explain, failures))}))
