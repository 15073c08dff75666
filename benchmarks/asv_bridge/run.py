"""Measure a job through ``asv run``, following its rows as they are finished."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks import ROOT, tracks
from benchmarks.results import Row, RowKey, UsageError
from benchmarks.runner import Job

_POLL_SECONDS = 0.25
_ASV_SOME_BENCHMARKS_FAILED = 2


def measure(
    job: Job, machine: str, results: Path | None, commit: str | None
) -> Iterator[tuple[RowKey, Row]]:
    """Every row of the job, in order. asv saves its own files in ``results``, if that is given."""
    with tempfile.TemporaryDirectory() as temporary:
        exchange = Path(temporary)
        (exchange / tracks.JOB_FILE).write_bytes(TypeAdapter(Job).dump_json(job))
        rows, log = exchange / tracks.ROWS_FILE, exchange / "asv.log"
        errors = exchange / tracks.ERRORS_FILE
        rows.touch()
        errors.touch()
        request = [machine, str(results or exchange / "results"), commit if results else None]
        with log.open("w") as asv_output:
            asv = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.asv_bridge.run", json.dumps(request)],
                cwd=ROOT,
                env={**os.environ, tracks.EXCHANGE: temporary},
                stdin=subprocess.DEVNULL,
                stdout=asv_output,
                stderr=asv_output,
            )
        try:
            pending = list(job.keys)
            with errors.open(errors="replace") as worker_output:
                for line in _follow(rows, asv):
                    row = TypeAdapter(Row).validate_json(line)
                    if row.status == "failed":
                        print(worker_output.read(), end="", file=sys.stderr)
                    yield pending.pop(0), row
        finally:
            asv.send_signal(signal.SIGINT)
            asv.wait()
        if pending or asv.returncode not in (0, _ASV_SOME_BENCHMARKS_FAILED):
            output = log.read_text(errors="replace") + errors.read_text(errors="replace")
            raise UsageError(f"asv stopped with status {asv.returncode}:\n{output}")


def _follow(path: Path, writer: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """The file's whole lines, until its writer has ended."""
    unfinished = b""
    with path.open("rb") as file:
        while True:
            ended = writer.poll() is not None
            *lines, unfinished = (unfinished + file.read()).split(b"\n")
            yield from lines
            if ended:
                return
            time.sleep(_POLL_SECONDS)


def _run_asv(machine: str, results: str, commit: str | None) -> int:
    """Through asv's Python interface, which alone can leave ~/.asv-machine.json untouched."""
    from asv.commands.run import Run
    from asv.config import Config
    from asv.console import log
    from asv.machine import MachineCollection
    from asv.plugin_manager import plugin_manager

    log.enable()
    config = Config.load()
    config.results_dir = results
    for plugin in config.plugins:
        plugin_manager.import_plugin(plugin)
    machine_file = str(Path(os.environ[tracks.EXCHANGE], "machine.json"))
    MachineCollection.save(machine, {"machine": machine}, _path=machine_file)
    status = Run.run(
        config,
        machine=machine,
        _machine_file=machine_file,
        set_commit_hash=commit,
        record_samples=True,
        show_stderr=True,
        pull=False,
    )
    return int(status or 0)


if __name__ == "__main__":
    sys.exit(_run_asv(*json.loads(sys.argv[1])))
