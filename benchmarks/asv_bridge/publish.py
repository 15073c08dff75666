"""Turn saved records into asv's own files, and those into the asv site."""

import contextlib
import io
import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.commands.publish import Publish
from asv.config import Config
from asv.machine import Machine
from asv.results import Results
from asv.runner import BenchmarkResult
from asv_tachyon.cli import main as tachyon

from benchmarks import ROOT, tracks
from benchmarks.results import Record


def series_name(record: Record) -> str:
    """What asv takes for the machine, so that unlike environments never share a series.

    As a key of its own, the environment would need matching to its machine by hand in the site.
    """
    return f"{record.machine}.{record.environment.digest}"


def write_index(records: Sequence[Record], folder: Path) -> dict[str, dict[str, Any]]:
    """Write benchmarks.json. A row's unit is known only once it has been measured."""
    index = {}
    for record in sorted(records, key=lambda record: record.measured_at):
        versions = {group.name: group.version for group in record.groups}
        for key, row in record.rows():
            for metric in tracks.METRICS:
                if row.measurement is None or not tracks.samples(row, metric):
                    continue
                index[tracks.name(key, metric)] = {
                    "name": tracks.name(key, metric),
                    "code": row.detail,
                    "type": "track",
                    "unit": row.measurement.unit if metric == "value" else "x",
                    "less_is_better": True,
                    "params": [],
                    "param_names": [],
                    "version": str(versions[key.group]),
                }
    util.write_json(str(folder / "benchmarks.json"), dict(index), Benchmarks.api_version)
    return index


def publish(records: Sequence[Record], html: Path) -> None:
    """Build the asv site, with a front end that needs nothing from the internet."""
    config = Config.load(str(ROOT / "asv.conf.json"))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        index = write_index(records, Path(folder))
        for record in records:
            _write_results(record, index, folder)
        config.repo, config.results_dir, config.html_dir = str(ROOT), folder, str(html)
        Publish.run(config, pull=False)
        tachyon(["install", str(html), "--no-backup"])


def _write_results(record: Record, index: dict[str, dict[str, Any]], folder: str) -> None:
    name = series_name(record)
    machine = {**record.environment.facts, "machine": name}
    util.write_json(str(Path(folder, name, "machine.json")), machine, Machine.api_version)
    date = util.datetime_to_js_timestamp(datetime.fromisoformat(record.committed_at))
    python = record.environment.facts["python"]
    results = Results({"machine": name}, {}, record.commit, date, python, "host", {})
    versions = {group.name: str(group.version) for group in record.groups}
    for key, row in record.rows():
        for metric in tracks.METRICS:
            if samples := tracks.samples(row, metric):
                benchmark = index[tracks.name(key, metric)] | {"version": versions[key.group]}
                results.add_result(benchmark, BenchmarkResult([True], [samples], [1], 0, "", None))
    results.save(folder)
