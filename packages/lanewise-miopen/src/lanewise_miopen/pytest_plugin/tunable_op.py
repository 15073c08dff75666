"""PyTorch's TunableOp results for pinned workers.

TunableOp reads and writes one file, named after the device's number, which is 0 for every pinned
worker. So each gets a file of its own, filled from the user's files and merged back into them.
"""

import csv
import fcntl
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from lanewise_miopen.databases.text_format import as_utf8
from lanewise_miopen.disk import files
from lanewise_miopen.report import DamagedError, explain
from lanewise_miopen.workers import settings

VARIABLE = "PYTORCH_TUNABLEOP_FILENAME"


@dataclass
class Results:
    validators: dict[str, str] = field(default_factory=dict)
    """The software and GPU that the results hold for. TunableOp ignores a file with others."""
    lines: dict[tuple[str, str], str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: str) -> "Results":
        results = cls()
        try:
            text = as_utf8(files.read(path)).decode("utf-8-sig", "surrogateescape")
        except FileNotFoundError:
            return results
        lines = [_fields(path, line) for line in text.splitlines()]
        if not text.endswith(("\n", "\r")) and lines and len(lines[-1]) < 4:  # cut by a kill
            lines.pop()
        if any(lines) and not any(
            len(fields) >= 3 and fields[0] == "Validator" for fields in lines
        ):
            raise DamagedError(f"{path} has no line that begins with 'Validator' and a comma")
        for fields in (fields for fields in lines if len(fields) >= 3):
            if fields[0] == "Validator":
                results.validators[fields[1]] = ",".join(fields[2:])
            else:
                results.lines.setdefault((fields[0], fields[1]), ",".join(fields))
        return results

    def add(self, other: "Results") -> bool:
        """Take the results that are new, if they hold here too. Returns whether any were."""
        if not (self.validators or self.lines):
            self.validators = dict(other.validators)
        before = len(self.lines)
        if other.validators == self.validators:
            self.lines.update({k: line for k, line in other.lines.items() if k not in self.lines})
        return len(self.lines) > before

    def write(self, path: str) -> None:
        lines = [f"Validator,{name},{value}" for name, value in self.validators.items()]
        text = "\n".join([*lines, *self.lines.values(), ""])
        files.replace(path, text.encode(errors="surrogateescape"))


def _fields(path: str, line: str) -> list[str]:
    """A spreadsheet may have quoted them, and padded the line with empty ones."""
    try:
        return next(csv.reader([line.strip().rstrip(",")]), [])
    except csv.Error as error:
        raise DamagedError(f"{path} cannot be read: {error}") from None


class TunableOp:
    def __init__(self, notes: list[str]) -> None:
        name = os.path.abspath(os.environ.get(VARIABLE) or "tunableop_results.csv")
        self._before, self._mark, self._after = name.partition("%d")
        if not self._mark:
            self._before, self._after = os.path.splitext(name)
            self._mark = "" if self._after else "%d"
        self._notes = notes
        self._workers: list[tuple[str, int]] = []

    @classmethod
    def in_use(cls, notes: list[str]) -> "TunableOp | None":
        """A suite may also switch it on from Python, which shows only in the files it leaves."""
        found = cls(notes)
        named = settings.is_on("PYTORCH_TUNABLEOP_ENABLED") or os.environ.get(VARIABLE)
        return found if named or found.existing() else None

    def existing(self, *, unmerged: bool = False) -> list[str]:
        """The user's files, the newest first; with ``unmerged``, those of killed runs too."""
        folder = os.path.dirname(self._before)
        tag = r"(_gw[\w-]+_)?" if unmerged else ""
        pattern = re.compile(rf"{re.escape(self._before)}{tag}\d+{re.escape(self._after)}")
        found = Path(folder).glob("*" + "/*" * self._after.count("/"))
        paths = [str(path) for path in found if pattern.fullmatch(str(path)) and path.is_file()]
        return sorted(paths, key=os.path.getmtime, reverse=True)

    def seed(self, worker: str, gpu: int) -> dict[str, str]:
        """Fill a worker's file, and return the variable that points TunableOp at it."""
        stem = f"{self._before}_{worker}-{os.getpid()}_"
        own = f"{stem}0{self._after}"
        self._workers.append((own, gpu))
        try:
            results = Results()
            for path in (self._file(gpu), *self.existing(unmerged=True)):
                results.add(Results.read(path))
            if results.lines:
                os.makedirs(os.path.dirname(own), exist_ok=True)
                results.write(own)
        except (OSError, DamagedError) as error:
            # Then it reads the file of device 0.
            self._notes.append(f"TunableOp's results were not copied: {explain(error)}")
            self._workers.pop()
            return {}
        return {VARIABLE: f"{stem}{self._mark}{self._after}"}

    def merge_back(self) -> None:
        while self._workers:
            own, gpu = self._workers.pop(0)
            try:
                if os.path.exists(own):
                    self._merge(Results.read(own), gpu)
                    files.remove(own)
            except (OSError, DamagedError) as error:
                self._notes.append(f"TunableOp's results stay in {own}: {explain(error)}")

    def _merge(self, learned: Results, gpu: int) -> None:
        folder = os.open(os.path.dirname(self._before), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            for path in dict.fromkeys((self._file(gpu), self._file(0), *self.existing())):
                results = Results.read(path)
                outdated = results.lines and results.validators != learned.validators
                if path == self._file(gpu) and outdated and learned.lines:
                    os.rename(path, kept := f"{path}.{files.token()}.old")
                    self._notes.append(f"TunableOp's results for other software moved to {kept}")
                    results = Results()
                results = results if results.lines else Results()
                if results.add(learned):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    results.write(path)
        finally:
            os.close(folder)

    def _file(self, gpu: int) -> str:
        return f"{self._before}{gpu}{self._after}"
