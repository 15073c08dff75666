"""Save and load records: one JSON file for each machine, commit and environment."""

import json
import os
import re
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from benchmarks import ROOT
from benchmarks.results import MACHINE_NAME, GroupResult, Record, UsageError

FORMAT = 1
REFERENCE = ROOT / "benchmarks" / "reference.json"
UNCOMMITTED = "uncommitted.json"

_RECORD = TypeAdapter(Record)
_LARGEST_FILE = 64 << 20


def path_of(results: Path, record: Record) -> Path:
    """Where a record belongs. A dirty tree has one scratch file, apart from the saved runs."""
    if record.dirty:
        return results / UNCOMMITTED
    name = f"{record.commit[:12]}-{record.environment.digest}.json"
    return results / "runs" / record.machine / name


def read(path: Path) -> Record:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise UsageError(
                f"{path} has format {content['format']} and this checkout reads up to {FORMAT}: "
                "update the checkout"
            )
        return parse(content)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (KeyError, TypeError):
        cause = "it has no format number"
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error)
    raise UsageError(f"{path} is not a readable benchmark record ({cause}): restore or remove it")


def parse(content: object) -> Record:
    """Raises ``ValueError`` for anything that is not a record."""
    return _checked(_RECORD.validate_python(content))


def write(path: Path, record: Record) -> None:
    content = json.loads(
        json.dumps({"format": FORMAT, **asdict(record)}),
        parse_float=lambda digits: float(f"{float(digits):.5g}"),
    )
    replace_text(path, json.dumps(content, separators=(",", ":")) + "\n")


def replace_text(path: Path, text: str) -> None:
    """Atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def saved(results: Path, machine: str = "*") -> list[Record]:
    """The saved records, oldest commit first."""
    records = [read(path) for path in sorted(results.glob(f"runs/{machine}/*.json"))]
    return sorted(records, key=lambda record: (record.committed_at, record.measured_at))


def save(results: Path, record: Record) -> Path:
    """Add a run's rows to those already saved for its machine, commit and environment."""
    path = path_of(results, record)
    if path.exists() and not record.dirty:
        groups = {group.name: group for group in read(path).groups}
        for group in record.groups:
            groups[group.name] = _merged(groups.get(group.name), group)
        record = replace(record, groups=list(groups.values()))
    write(path, record)
    return path


def _checked(record: Record) -> Record:
    """What the types do not say. The machine and the commit go into file names."""
    if not (MACHINE_NAME.fullmatch(record.machine) and re.fullmatch("[0-9a-f]*", record.commit)):
        raise ValueError("its machine or commit is malformed")
    datetime.fromisoformat(record.committed_at)
    if missing := {"cpu", "cores", "python"} - record.environment.facts.keys():
        raise ValueError(f"its environment lacks {min(missing)}")
    for key, row in record.rows():
        if row.measurement and not min((len(s.samples) for s in row.measurement.series), default=0):
            raise ValueError(f"{key} has no samples")
    return record


def _merged(old: GroupResult | None, new: GroupResult) -> GroupResult:
    if old is None or old.version != new.version:
        return new
    rows = {(row.workload, row.device): row for row in old.rows}
    for row in new.rows:
        if row.status != "unselected" or (row.workload, row.device) not in rows:
            rows[row.workload, row.device] = row
    return replace(new, rows=list(rows.values()))
