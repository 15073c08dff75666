"""Measure rows, each group in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby

from benchmarks import ROOT
from benchmarks.harness import Group, Run
from benchmarks.results import Row, RowKey


@dataclass(frozen=True)
class Job:
    """Rows to measure with the packages of one interpreter, and what their groups declare."""

    keys: list[RowKey]
    run: Run
    environs: dict[str, dict[str, str]]
    versions: dict[str, int]
    python: str

    @classmethod
    def of(
        cls, groups: Sequence[Group], keys: Sequence[RowKey], run: Run, python: str = sys.executable
    ) -> "Job":
        environs = {group.name: dict(group.environ) for group in groups}
        return cls(list(keys), run, environs, {g.name: g.version for g in groups}, python)


def measure(job: Job) -> Iterator[tuple[RowKey, Row]]:
    """Every row of the job, in order, as it is finished. A crash costs only its own row."""
    from pydantic import TypeAdapter

    row = TypeAdapter(Row)
    return ((key, row.validate_json(line)) for key, line in measure_as_json(job))


def measure_as_json(job: Job) -> Iterator[tuple[RowKey, str]]:
    """The same with the standard library alone, for a machine that has only the frameworks."""
    for group, members in groupby(job.keys, key=lambda key: key.group):
        pending = list(members)
        while pending:
            for row in _run_worker(job, list(pending), job.environs[group]):
                yield pending.pop(0), row


def _run_worker(job: Job, keys: list[RowKey], environ: Mapping[str, str]) -> Iterator[str]:
    request = {
        "group": keys[0].group,
        "rows": [(key.workload, key.device) for key in keys],
        "run": asdict(job.run),
    }
    with tempfile.TemporaryDirectory() as no_profiles:
        variables = {
            **os.environ,
            # The defaults are measured, not a profile that `lanewise-kernels tune` has saved.
            "LANEWISE_PROFILE_DIR": no_profiles,
            # JAX would otherwise take most of a GPU's memory from torch.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            **environ,
        }
        if job.python != sys.executable:
            variables.pop("PYTHONPATH", None)
        with subprocess.Popen(
            [job.python, "-m", "benchmarks.worker"],
            cwd=ROOT,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as worker:
            assert worker.stdin
            assert worker.stdout
            try:
                with worker.stdin:
                    json.dump(request, worker.stdin)
                for key in keys:
                    if not (line := worker.stdout.readline()):
                        reason = f"the measuring process ended with status {worker.wait()}"
                        yield json.dumps(
                            asdict(Row(key.workload, key.device, "failed", reason=reason))
                        )
                        return
                    yield line
            except BaseException:
                worker.terminate()
                raise
