"""Where programs and verdicts are kept. The manual describes the layout."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_dir

from lanewise_migraphx import files
from lanewise_migraphx.environment import COMPILE_THREADS
from lanewise_migraphx.errors import Error, InputError, StoreError
from lanewise_migraphx.files import contents, path_of
from lanewise_migraphx.model import feeds
from lanewise_migraphx.model.description import Model, StrPath
from lanewise_migraphx.model.shapes import Shapes
from lanewise_migraphx.providers.base import Recipe
from lanewise_migraphx.records import (
    DEFAULT,
    EXHAUSTIVE,
    INTERRUPTIONS,
    Candidate,
    Identity,
    Program,
    Stack,
    Trial,
    Verdict,
)

FORMAT = 1
VARIABLE = "LANEWISE_MIGRAPHX_STORE"


def _verdict_in(record: dict[str, Any]) -> Verdict:
    return Verdict.from_dict(record["verdict"])


def read_verdict(entry: Path) -> Verdict | None:
    return files.read_as(path_of(entry, "verdict.json"), _verdict_in)


def read_identity(entry: Path) -> Identity | None:
    return files.read_as(path_of(entry, "entry.json"), Identity.from_dict)


def losers(entry: Path) -> list[Path]:
    """The programs of a judged search that no ``session()`` can ask for."""
    verdict = read_verdict(entry)
    if verdict is None:
        return []
    wanted = {DEFAULT.name, EXHAUSTIVE.name, verdict.winner}
    keys = [trial.candidate.key for trial in verdict.trials if trial.candidate.name not in wanted]
    return [folder for folder in entry.glob("programs/*") if folder.name in keys]


class Store:
    def __init__(self, root: StrPath | None) -> None:
        root = root or os.environ.get(VARIABLE) or user_cache_dir("lanewise") + "/migraphx"
        self.root = path_of(os.fspath(root)).expanduser().absolute()
        self.notes = path_of(self.root, "seen")
        self._marker = path_of(self.root, "lanewise-migraphx.json")
        found = (files.read_record(self._marker) or {}).get("format")
        self.exists = found is not None or os.path.lexists(self._marker)
        if self.exists and found is None:  # another process may have just created it
            found = (files.read_record(self._marker) or {}).get("format")
        if self.exists:
            if isinstance(found, int) and found > FORMAT:
                raise StoreError(
                    f"the store {self.root} has format {found}, and this release reads format "
                    f"{FORMAT}: upgrade lanewise-migraphx, or choose another store"
                )
            if found != FORMAT:
                raise StoreError(f"{self._marker} is damaged or unreadable; choose another store")

    @contextmanager
    def failures(self, action: str = "write to") -> Iterator[None]:
        """Name the store in any error that the file system raises."""
        try:
            yield
        except Error:
            raise
        except OSError as error:
            raise StoreError(
                f"cannot {action} the store {self.root}: {error.strerror or error}. "
                f"Choose another with --store, store= or {VARIABLE}"
            ) from error

    def create(self) -> None:
        if not self.exists:
            files.write_record(self._marker, {"format": FORMAT})
            self.exists = True
        for folder in (self.notes, self.root / "locks"):
            folder.mkdir(exist_ok=True)

    def lock_path(self, *names: str) -> Path:
        """Locks live apart from what they guard, so that removing that does not break them."""
        return path_of(self.root, "locks", ".".join((*names, "lock")))

    def using(self, model: Model) -> AbstractContextManager[None]:
        """Keep ``prune`` away from a model."""
        return files.shared(self.lock_path(model.digest))

    def folder(self, model: Model) -> Path:
        return path_of(self.root, "models", model.digest)

    @contextmanager
    def scratch(self, model: Model) -> Iterator[Path]:
        """A folder for work in progress, on the file system that it will be published to."""
        folder = self.folder(model) / "scratch" / uuid.uuid4().hex
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class Entry:
    """All that is kept for one model, set of shapes, precision, switches, software and device."""

    def __init__(
        self,
        store: Store,
        model: Model,
        shapes: Shapes,
        precision: str,
        stack: Stack,
        switches: Mapping[str, str],
    ) -> None:
        self.store, self.model, self.shapes = store, model, shapes
        self.precision, self.stack = precision, stack
        self.variables = dict(switches)
        """For every compile. The limit on its threads changes no program, so it is no switch."""
        self.switches = {name: v for name, v in switches.items() if name != COMPILE_THREADS}
        home = store.folder(model)
        self.folder = path_of(home, files.digest(self._identity(stack)))
        if stack.provider == "migraphx" and not self.folder.exists():
            # Release 0.1 knew fewer libraries. Its entry is for the first software that uses it.
            earlier = path_of(home, files.digest(self._identity(linked := stack.as_linked())))
            found = read_identity(earlier)
            if earlier.exists() and (
                not found or found.software in (linked.software, stack.software)
            ):
                self.folder = earlier
        # The provider names its files after the model's, so this name must never vary.
        name = files.digest(shapes)
        self.graph = path_of(home, "graphs", f"{name}.onnx")
        self._warm_up = path_of(home, "graphs", f"{name}.npz")

    def _identity(self, stack: Stack) -> dict[str, Any]:
        identity = {"shapes": self.shapes, "precision": self.precision, **vars(stack)}
        return identity | {"switches": self.switches} if self.switches else identity

    def _describe(self) -> None:
        record = self._identity(self.stack) | {"model": str(self.model.path)}
        files.write_record(self.folder / "entry.json", record)

    def prepare(self) -> None:
        """Write what a compile needs."""
        self._describe()
        self.mend_graph()

    def mend_graph(self) -> None:
        """Verify the pinned graph, and write it from the user's model if it is not right."""
        record = self.graph.with_suffix(".json")
        known = files.read_record(record) or {}
        if self.graph.name in known and not files.first_damaged(self.graph.parent, known):
            return
        from lanewise_migraphx.model import graph

        with self.store.failures(f"write {self.graph.name}, which is missing or damaged, to"):
            checksums = graph.write_pinned(self.model, self.shapes, self.graph)
        with suppress(OSError):  # a read-only store is compared with the model each time
            files.write_record(record, checksums)

    def touch(self) -> None:
        with suppress(OSError):
            found = read_identity(self.folder)
            if not found or found.software != self.stack.software:
                self._describe()
            os.utime(path_of(self.folder, "entry.json"))

    def tuned_elsewhere(self) -> bool:
        """Whether these shapes have a verdict under other switches, software or devices."""
        others = filter(read_verdict, self.folder.parent.glob("*"))
        found = [read_identity(folder) for folder in others if folder != self.folder]
        return any(
            one and (one.shapes, one.precision) == (self.shapes, self.precision) for one in found
        )

    def lock_path(self, name: str) -> Path:
        return self.store.lock_path(self.model.digest, self.folder.name, name)

    def warm_up_feeds(self) -> feeds.Feeds:
        return self.kept_feeds() or feeds.constant(self.model.inputs, self.shapes)

    def kept_feeds(self) -> feeds.Feeds | None:
        if os.access(self._warm_up, os.F_OK):
            with suppress(InputError):
                arrays = feeds.read_npz(self._warm_up).values()
                return feeds.load(dict(zip(self.shapes, arrays, strict=False)), self.model.inputs)
        return None

    def keep_warm_up_feeds(self, values: feeds.Feeds) -> None:
        arrays = [a.astype(str) if a.dtype == object else a for a in values.values()]
        with files.replacing(self._warm_up) as draft, draft.open("wb") as file:
            np.savez(file, *arrays)

    def program_folder(self, candidate: Candidate) -> Path:
        return path_of(self.folder, "programs", candidate.key)

    def program(self, candidate: Candidate) -> Program | None:
        """The candidate's program, if it is all there. ``damage`` reads it."""
        folder = self.program_folder(candidate)
        program = files.read_as(path_of(folder, "program.json"), Program.from_dict)
        sizes = {name: size for name, (size, _) in contents(path_of(folder, "files")).items()}
        return (
            program
            if program and (program.candidate, program.files) == (candidate, sizes)
            else None
        )

    def damage(self, program: Program) -> Path | None:
        """A file of the program that is not as it was written."""
        folder = path_of(self.program_folder(program.candidate), "files")
        checksums = program.checksums
        if checksums is not None and checksums.keys() != program.files.keys():
            return folder.with_name("program.json")
        return files.first_damaged(folder, checksums or {})

    def sound_program(self, candidate: Candidate) -> Program | None:
        program = self.program(candidate)
        return program if program and not self.damage(program) else None

    def adopt(self, program: Program) -> Program:
        """Give checksums to a program of release 0.1 that has been found to be sound."""
        folder = self.program_folder(program.candidate)
        checksums = {name: files.checksum(folder / "files" / name) for name in program.files}
        program = replace(program, checksums=checksums)
        with suppress(OSError):
            files.write_record(folder / "program.json", asdict(program))
        return program

    def recipe(self, program: Program, device_id: int = 0) -> Recipe:
        saved = path_of(self.program_folder(program.candidate), "files")
        folder = None if program.not_kept else saved
        return Recipe(self.graph, program.candidate, self.precision, folder, device_id)

    def publish(self, program: Program, draft: Path) -> None:
        """Move a finished compile into place. The caller holds the candidate's lock."""
        for name in program.files:
            files.flush(draft / "files" / name)
        files.write_record(draft / "program.json", asdict(program))
        folder = self.program_folder(program.candidate)
        folder.parent.mkdir(exist_ok=True)
        self.discard(folder)
        draft.rename(folder)

    def discard(self, folder: Path) -> None:
        if folder.exists():
            with self.store.scratch(self.model) as scratch:
                folder.rename(scratch / "discarded")

    def verdict(self) -> Verdict | None:
        return read_verdict(self.folder)

    def verdict_under(self, conditions: str) -> Verdict | None:
        record = files.read_record(self.folder / "verdict.json") or {}
        return read_verdict(self.folder) if record.get("conditions") == conditions else None

    def record_verdict(self, verdict: Verdict, conditions: str) -> None:
        record = {"conditions": conditions, "verdict": asdict(verdict)}
        files.write_record(self.folder / "verdict.json", record)

    def _trial_path(self, candidate: Candidate) -> Path:
        return self.folder / "trials" / f"{candidate.key}.json"

    def trial(self, candidate: Candidate, conditions: str, timeout: float) -> Trial | None:
        """An earlier trial that running again would only repeat."""

        def parse(record: dict[str, Any]) -> Trial | None:
            trial = Trial.from_dict(record["trial"])
            more_time = trial.status == "timeout" and timeout > record["timeout"]
            # Release 0.1 took these for crashes.
            stopped = (trial.detail or "").startswith(
                tuple(f"killed by {s}" for s in INTERRUPTIONS)
            )
            stands = (trial.candidate, record["conditions"]) == (candidate, conditions)
            return trial if stands and not (more_time or stopped) else None

        return files.read_as(self._trial_path(candidate), parse)

    def record_trial(self, trial: Trial, conditions: str, timeout: float) -> None:
        record = {"conditions": conditions, "timeout": timeout, "trial": asdict(trial)}
        files.write_record(self._trial_path(trial.candidate), record)

    def keep_log(self, candidate: Candidate, log: Path) -> Path:
        kept = self._trial_path(candidate).with_suffix(".log")
        kept.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            log.replace(kept)
        return kept
