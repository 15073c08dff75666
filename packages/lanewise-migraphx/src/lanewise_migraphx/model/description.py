"""What is known of a model without opening it again."""

import os
from dataclasses import dataclass
from pathlib import Path

from lanewise_migraphx.files import path_of

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    dims: list[int | str | None] | None
    """A size, a name or nothing for each dimension; ``None`` where even the rank is open."""
    rows: int | None
    """The length of the shortest table that this input indexes, if it indexes one."""


@dataclass(frozen=True)
class Model:
    path: Path
    digest: str
    inputs: list[Input]
    operators: list[str]
    precision: str
    """The coarsest arithmetic in the model itself: fp32, fp16, bf16 or int8."""
    outputs: dict[str, list[int | str | None] | None]
    """Each output's dimensions, as an input's."""
    stamps: dict[str, list[int]]
    """The state of the model's file and its external data when they were read."""

    def unchanged(self) -> bool:
        try:
            return all(stamp(path_of(name)) == seen for name, seen in self.stamps.items())
        except OSError:
            return False


def stamp(path: Path) -> list[int]:
    """Unlike the modification time, the change time cannot be put back by ``cp -p`` or rsync."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
