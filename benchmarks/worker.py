"""The process that measures one group: a request on standard input, a line of JSON per row out."""

import faulthandler
import json
import os
import sys
import traceback
from dataclasses import asdict, replace
from importlib import import_module

from benchmarks.catalogue import blank_row, load_groups
from benchmarks.environment import without_paths
from benchmarks.harness import Run, Skip, Workload, WrongResult
from benchmarks.results import Row, Status

_ROW_TIMEOUT_SECONDS = 1800


def measure_row(workload: Workload, run: Run) -> Row:
    """Measure one row. Whatever goes wrong becomes its status."""

    def without_figures(status: Status, reason: str) -> Row:
        row = blank_row(workload, run.device, status)
        return replace(row, reason=without_paths(reason), full=run.full)

    try:
        if run.device == "gpu":
            import_module("lanewise_kernels.trials.replay").leave_the_default_stream()
        measurement = workload.measure(run)
    except Skip as skip:
        return without_figures("skipped", str(skip))
    except WrongResult as wrong:
        return without_figures("wrong", str(wrong))
    except Exception as error:
        status: Status = "absent" if _lacks_feature(error) else "failed"
        if status == "failed":
            traceback.print_exc()
        first_line = str(error).partition("\n")[0]
        return without_figures(status, f"{type(error).__name__}: {first_line}")
    measurement = replace(measurement, note=without_paths(measurement.note))
    return replace(blank_row(workload, run.device, "ok"), measurement=measurement, full=run.full)


def _lacks_feature(error: Exception) -> bool:
    if isinstance(error, ImportError):
        return (error.name or "").startswith("lanewise")
    return isinstance(error, AttributeError) and str(error).startswith("module 'lanewise")


def main() -> None:
    request = json.load(sys.stdin)
    # What workloads print must not mix with the rows.
    with os.fdopen(os.dup(1), "w", buffering=1) as rows:
        os.dup2(2, 1)
        workloads = {
            workload.name: workload
            for group in load_groups(tolerant=True)
            if group.name == request["group"]
            for workload in group.workloads
        }
        for name, device in request["rows"]:
            faulthandler.dump_traceback_later(_ROW_TIMEOUT_SECONDS, exit=True)
            if name in workloads:
                row = measure_row(workloads[name], replace(Run(**request["run"]), device=device))
            else:
                row = Row(name, device, "absent", reason="these packages have no such workload")
            print(json.dumps(asdict(row)), file=rows)


if __name__ == "__main__":
    main()
