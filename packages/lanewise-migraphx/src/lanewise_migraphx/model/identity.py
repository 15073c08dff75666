"""A model's identity, remembered so that a warm start need not read the model."""

import os
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lanewise_migraphx.decoding import decode
from lanewise_migraphx.errors import InputError
from lanewise_migraphx.files import digest, path_of, read_as, write_record
from lanewise_migraphx.model.description import Model, StrPath


def _settled(model: Model, read_at_ns: int) -> bool:
    """Whether a later write must show in the stamps: within one clock tick it would not."""
    changed_ns = max(seen[-1] for seen in model.stamps.values())
    tick_ns = 50_000_000 if changed_ns % 1_000_000_000 else 2_000_000_000
    return read_at_ns - changed_ns > tick_ns


def _recalled(record: dict[str, Any]) -> Model:
    if record["digest"] != digest(record["model"]):
        raise ValueError("damaged")
    return decode(Model, record["model"])


def identify(model: StrPath, notes: Path | None = None) -> Model:
    """Check and hash a model, or recall from the folder ``notes`` having done so."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"the model must be the path of an ONNX file, not {type(model).__name__}")
    path = path_of(os.fspath(model)).expanduser().absolute()
    note = notes and path_of(notes, f"{digest(str(path))}.json")
    known = read_as(note, _recalled) if note else None
    if known and known.path == path and known.unchanged():
        return known

    from lanewise_migraphx.model import graph  # importing onnx takes longer than many a warm start

    read_at_ns = time.time_ns()
    found = graph.examine(path)
    if note and note.parent.is_dir() and _settled(found, read_at_ns):
        with suppress(OSError):  # a read-only store works, at the price of hashing each time
            fields = {**asdict(found), "path": str(path)}
            write_record(note, {"model": fields, "digest": digest(fields)})
    return found
