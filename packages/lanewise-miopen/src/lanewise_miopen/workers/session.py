"""One run's workers, from recovering earlier runs to merging back.

Trouble with a store or a disk never stops the job: it becomes a line in ``notes``.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from lanewise_miopen.databases.merging import Plan, carry_out
from lanewise_miopen.disk import files, locks, waiting
from lanewise_miopen.disk.layout import CACHE_VARIABLE, DB_VARIABLE, Folder, Kind, Store, StrPath
from lanewise_miopen.report import DamagedError, MergeReport, explain
from lanewise_miopen.workers import scratch, settings, versions
from lanewise_miopen.workers.worker import NewerFormatError, Worker

KEEP_UNMERGED_DAYS = 7


def find_store(folder: StrPath | None = None) -> Store:
    """The store. Inside a worker that is the worker's own store, which will outlive it."""
    store = Store.locate(folder)
    for variable in (DB_VARIABLE, CACHE_VARIABLE) if folder is None else ():
        named = os.environ.get(variable, "")
        parent = os.path.dirname(named)
        with suppress(OSError, ValueError):
            outer = Worker.load(parent) if scratch.is_own_folder(parent) else None
            if outer and outer.own.environment[variable] == named:
                if variable == DB_VARIABLE:
                    store.db = outer.store.db
                else:
                    store.cache, store.versioned = outer.store.cache, outer.store.versioned
    return store


class Session:
    def __init__(self, store: StrPath | None = None) -> None:
        settings.validate()
        self.store = find_store(store)
        self.report = MergeReport()
        self.notes: list[str] = []
        self.workers: list[Worker] = []
        self.recovered = 0
        self._kept = self._prepare_store()
        self._root: str | None = None

    def add_worker(self) -> Worker | None:
        """A seeded folder; or None, and the job must then run as it would have without us."""
        try:
            if self._root is None:
                self._root = scratch.private_root(self.notes)
                self.recovered = len(recover(self._root, self.report, self.notes))
            self.workers.append(Worker.create(self._root, self.store, self._kept, self.notes))
        except OSError as error:
            self.notes.append(f"running without isolation: {explain(error)}")
            return None
        return self.workers[-1]

    def finish(self) -> None:
        workers, self.workers = self.workers, []
        merged = merge_back(workers, self.report, self.notes)
        for worker in workers:
            worker.release()
            with suppress(OSError):
                # A process that the job left running still needs it; a later run merges the rest.
                worker.claim = scratch.claim(worker.path) if merged else None
                if worker.claim is not None:
                    with files.freed_in_background(worker.own.cache):
                        worker.remove()

    def take_messages(self) -> list[str]:
        messages = [*self.notes, *(f"skipped: {line}" for line in self.report.skipped)]
        self.notes.clear()
        self.report.skipped.clear()
        return list(dict.fromkeys(messages))

    def _prepare_store(self) -> frozenset[Kind]:
        """Make the store, and return the kinds of file that will be merged into it."""
        kept: set[Kind] = set()
        lost, reasons = [], []
        for folder, what in zip(
            self.store.folders, ("find and perf records", "kernels"), strict=True
        ):
            try:
                files.require_writable(folder.path)
                locks.require_store_lock_access(folder)
                kept |= folder.kinds
            except OSError as error:
                lost.append(what)
                reasons.append(explain(error))
        if lost:
            self.notes.append(
                f"new {' and '.join(lost)} are not being kept, as the store cannot be written "
                f"({'; '.join(dict.fromkeys(reasons))})"
            )
        if Kind.FIND in kept and (variable := settings.solver_restriction()):
            kept.remove(Kind.FIND)
            self.notes.append(
                f"new find records are not being kept, as {variable} restricts the solvers "
                f"({settings.KEEP_PARTIAL_VARIABLE}=1 keeps them)"
            )
        return frozenset(kept)


def merge_back(
    workers: Sequence[Worker], report: MergeReport, notes: list[str], *, outdated: bool = False
) -> bool:
    """Merge workers of one store, in order. False if their folders are still needed."""
    failures: list[OSError] = []
    for index, store in enumerate(workers[0].store.folders if workers else ()):
        try:
            failures += _merge_folder(workers, index, store, report, outdated)
        except OSError as error:
            failures.append(error)
    for worker in workers:
        with suppress(OSError):
            if worker.version and (ran := worker.version_that_ran()) not in (None, worker.version):
                notes.append(
                    f"MIOpen {ran} ran where {worker.version} was expected, and may have been "
                    f"given its kernels; {versions.VERSION_VARIABLE}={ran} prevents that"
                )
    if failures:
        notes.append(
            f"not merged yet ({explain(failures[0])}); the next run on this node will try again "
            f"from {os.path.dirname(workers[0].path)}"
        )
    return not failures


def recover(root: str, report: MergeReport, notes: list[str]) -> list[str]:
    """Merge what killed workers left, each into its own store. Returns the folders removed."""
    removed = []
    with ExitStack() as stack, suppress(TimeoutError):
        # Ranks that start together wait here, so that all are seeded with what is recovered.
        for _ in waiting.attempts(root):
            if (turn := scratch.claim(root)) is not None:
                stack.callback(os.close, turn)
                break
        for path in scratch.worker_folders(root):
            if (claim := scratch.claim(path)) is None:
                continue
            try:
                if _recover_folder(path, report, notes):
                    removed.append(path)
            except (OSError, NewerFormatError) as error:
                notes.append(explain(error))
            finally:
                os.close(claim)
    return removed


def _merge_folder(
    workers: Sequence[Worker], index: int, store: Folder, report: MergeReport, outdated: bool
) -> list[OSError]:
    plan: Plan = {}
    for worker in workers:
        for name, kind, source in worker.changes(worker.own.folders[index], outdated=outdated):
            plan.setdefault((name, kind), []).append(source)
    if plan:
        files.require_writable(store.path)
    return carry_out(plan, store, report)


def _recover_folder(path: str, report: MergeReport, notes: list[str]) -> bool:
    expired = time.time() - os.path.getmtime(path) > KEEP_UNMERGED_DAYS * 86400
    try:
        worker = Worker.load(path)
    except FileNotFoundError:  # killed while seeding, or while being removed
        files.remove_tree(path)
        return False
    except DamagedError as error:
        notes.append(
            f"{error}; `lanewise-miopen merge {path}/db {path}/cache --into DIR` saves its work"
        )
        if expired:
            files.remove_tree(path)
        return False
    # A store that is gone was deleted, or is not mounted here: it is not ours to bring back.
    present = all(
        os.path.isdir(folder.path) for folder in worker.store.folders if folder.kinds & worker.kept
    )
    if present and merge_back([worker], report, notes, outdated=True):
        worker.remove()
        return True
    if expired:
        notes.append(f"gave up merging {path} into {worker.store} after {KEEP_UNMERGED_DAYS} days")
        worker.remove()
    return False
