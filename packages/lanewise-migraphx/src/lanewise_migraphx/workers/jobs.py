"""Running a task in a new process, with a timeout and an environment of its own."""

import os
import pickle
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lanewise_migraphx import environment
from lanewise_migraphx.providers import libraries
from lanewise_migraphx.records import INTERRUPTIONS, Status
from lanewise_migraphx.workers import tasks

TASK, OUTCOME, LOG = "task.pickle", "outcome.pickle", tasks.LOG
_POLL_SECONDS = 0.25
# `python -P -m MODULE`, which Python 3.10 lacks: the working folder must not shadow a module.
_START = """
import sys
sys.path[:] = filter(None, sys.path)
import runpy
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str | None = None
    value: Any = None


@dataclass(frozen=True)
class Job:
    folder: Path
    """Holds the task. Removing it cancels the job, on whichever machine that runs."""
    timeout: float | None
    directory: Path
    variables: dict[str, str]
    device_id: int | None
    neighbours: int = 1
    """How many jobs share the machine's cores."""


def stage(task: tasks.Task, folder: Path) -> None:
    folder.mkdir()
    with (folder / TASK).open("wb") as file:
        pickle.dump(task, file)


def _environment(job: Job) -> dict[str, str]:
    variables = environment.clean()
    if job.device_id is not None:
        visible = variables.pop("CUDA_VISIBLE_DEVICES", "")
        visible = variables.get("HIP_VISIBLE_DEVICES") or visible
        device = visible.split(",")[job.device_id].strip() if visible else str(job.device_id)
        variables["HIP_VISIBLE_DEVICES"] = device
    threads = max(1, len(os.sched_getaffinity(0)) // job.neighbours)
    limit = (variables | job.variables).get(environment.COMPILE_THREADS, "").strip()
    if limit.isdecimal() and int(limit):
        threads = min(threads, int(limit))
    return variables | {
        # The same modules as here, even where the path was changed at run time.
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "ORT_DISABLE_TELEMETRY": "1",  # its uploads would run beside the timings
        # Either would hand one trial's kernel choices to the next, which then skips its search.
        "MIGRAPHX_PROBLEM_CACHE": str(job.folder / "problem-cache.json"),
        "MIOPEN_USER_DB_PATH": str(job.folder / "miopen"),
        "MIOPEN_CUSTOM_CACHE_DIR": str(job.folder / "miopen"),
        **job.variables,
        environment.COMPILE_THREADS: str(threads),
    }


def _read(path: Path, last: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - last))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return " ".join(re.sub(r"\x1b\[[0-9;]*m", "", text).split())


def _explain(job: Job, what: str) -> str:
    doing = _read(job.folder / tasks.STAGE, 100) or "starting"
    output = _read(job.folder / LOG, 400)
    return f"{what} while {doing}" + (f"; its last output: {output}" if output else "")


def _migraphx_cause(log: Path) -> str:
    """MIGraphX's C interface raises only "Failed to call function", and prints the reason."""
    with suppress(OSError), log.open(errors="replace") as lines:
        found = (re.search(r"(?:migraphx_\w+:|MIGraphX) Error: (.+)", line) for line in lines)
        if causes := [match[1] for match in found if match]:
            return causes[-1][:1000]
    return ""


def _wait(process: "subprocess.Popen[bytes]", alive: int, job: Job) -> bool:
    """Whether the process ended in time. ``alive`` becomes readable as soon as it does."""
    end = time.monotonic() + (job.timeout if job.timeout is not None else float("inf"))
    poller = select.poll()
    poller.register(alive)
    while (left := end - time.monotonic()) > 0 and job.folder.exists():
        if poller.poll(min(left, _POLL_SECONDS) * 1000):
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
        if process.poll() is not None:
            return True
    return False


def run(job: Job) -> Outcome:
    command = [sys.executable, "-c", _START, "lanewise_migraphx.workers.process"]
    alive, held = os.pipe()
    try:
        with (job.folder / LOG).open("wb") as log, os.fdopen(held, "wb"):
            process = subprocess.Popen(
                [*command, str(job.folder), str(os.getpid()), *map(str, libraries.in_use)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Where providers up to 1.22 look for external data.
                cwd=job.directory if any(job.directory.glob("*.data")) else None,
                env=_environment(job),
                pass_fds=[held],
                start_new_session=True,
            )
        try:
            ended = _wait(process, alive, job)
        finally:
            with suppress(ProcessLookupError):  # the whole group: MIGraphX starts compilers
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # one stuck in the GPU driver cannot die
                process.wait(10)
    finally:
        os.close(alive)

    if not ended:
        return Outcome("timeout", _explain(job, f"stopped after {job.timeout or 0:.3g} s"))
    if process.returncode < 0:
        number = -process.returncode
        cause = {item.value: item.name for item in signal.Signals}.get(number, f"signal {number}")
        if cause in INTERRUPTIONS:
            return Outcome("lost", f"it was stopped from outside, by {cause}")
        return Outcome("crashed", _explain(job, f"killed by {cause}"))
    try:
        with (job.folder / OUTCOME).open("rb") as file:
            outcome: Outcome = pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError):
        return Outcome("crashed", _explain(job, f"exited with status {process.returncode}"))
    if outcome.status == "failed" and (cause := _migraphx_cause(job.folder / LOG)):
        return Outcome("failed", f"{outcome.detail}; MIGraphX says: {cause}")
    return outcome
