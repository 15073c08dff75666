"""One run's workers, from recovering earlier runs to merging back.

Trouble with a store or a disk never stops the job: it becomes a line in ``notes``.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from lanewise_miopen.disk import files, locks
from lanewise_miopen.disk.layout import CACHE_VARIABLE, DB_VARIABLE, Kind, Store, StrPath
from lanewise_miopen.report import MergeReport, explain
from lanewise_miopen.workers import background, pitfalls, scratch, settings
from lanewise_miopen.workers.recovery import merge_back, recover
from lanewise_miopen.workers.worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from lanewise_miopen.workers.compilers import LocalCache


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
    def __init__(
        self,
        store: StrPath | None = None,
        *,
        merge_every: float | str | None = None,
        also: str | Iterable[str] | None = None,
    ) -> None:
        settings.validate()
        self._interval, self._also = settings.interval(merge_every), settings.compilers(also)
        self.store = find_store(store)
        self._named = None if store is None else self.store.db.path
        self.report = MergeReport()
        self.notes = list(pitfalls.node_local(self.store, named=store is not None))
        if self._named and not os.path.lexists(self._named):
            self.notes.append(
                f"the store {self._named} does not exist yet, so this run starts cold"
            )
        self.workers: list[Worker] = []
        self.caches: dict[str, LocalCache] = {}
        """The compilers' caches on this node, by the variable that names each."""
        self.recovered = 0
        self._kept = self._prepare_store()
        self._root: str | None = None
        self._tickers: list[background.Ticker] = []
        self._merged: dict[str, object] = {}
        self._told: set[str] = set()

    def add_worker(self) -> Worker | None:
        """A seeded folder; or None, and the job must then run as it would have without us."""
        try:
            if self._root is None:
                self._root = scratch.private_root(self.notes)
                self.recovered = len(recover(self._root, self.report, self.notes))
                self._open_caches(self._root)
            worker = Worker.create(self._root, self.store, self._kept, self.notes)
        except Exception as error:
            self.notes.append(f"running without isolation: {explain(error)}")
            return None
        self._merged[worker.path] = worker.state()
        self.workers.append(worker)
        return worker

    def environment(self, worker: Worker) -> dict[str, str]:
        return worker.own.environment | {name: c.folder for name, c in self.caches.items()}

    def start(self, say: Callable[[str], None], look: Callable[[], None] | None = None) -> None:
        """Until ``finish``, merge at every interval, and call ``look`` now and then."""

        def merge() -> None:
            for failure in self.checkpoint()[:1]:
                self.say_once(say, f"not merged while running ({failure}); trying again later")

        with suppress(RuntimeError):  # no thread can be had, so the last merge must do
            if self._interval:
                self._tickers.append(background.Ticker(merge, lambda: self._interval))
            if look:
                self._tickers.append(background.Ticker(look, background.ever_longer()))

    def say_once(self, say: Callable[[str], None], message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            say(message)

    def checkpoint(self) -> list[str]:
        """Merge what running workers have learned since the last call. Returns the failures."""
        try:
            states = {w.path: w.state() for w in list(self.workers) if not w.killed}
        except OSError as error:
            return [explain(error)]
        changed = [path for path, state in states.items() if state != self._merged[path]]
        failures = background.checkpoint(changed, self.report) if changed else []
        if not failures:
            self._merged.update(states)
        return failures + [why for cache in list(self.caches.values()) for why in cache.save()]

    def finish(self) -> None:
        while self._tickers:
            self._tickers.pop().stop()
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
        while self.caches:
            self.caches.popitem()[1].close(self.notes)

    def take_messages(self) -> list[str]:
        messages = [*self.notes, *(f"skipped: {line}" for line in self.report.skipped)]
        self.notes.clear()
        self.report.skipped.clear()
        return list(dict.fromkeys(messages))

    def _open_caches(self, root: str) -> None:
        for name in self._also:
            from lanewise_miopen.workers import compilers

            try:
                home = compilers.home_of(name, self._named)
                cache = compilers.LocalCache.open(root, name, home, self.notes)
                self.caches[compilers.VARIABLES[name]] = cache
            except OSError as error:
                self.notes.append(f"the {name} cache stays where it is: {explain(error)}")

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
