"""A GPU runner's job: check the GPU, run every benchmark, and publish the run."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import cli, storage
from benchmarks.results import UsageError
from ci.preflight import MODELS
from ci.results_branch import BranchError, ResultsBranch

# A folder for each job, so that it publishes only what it measured, and jobs can share a clone.
JOBS = Path(".asv/runner")


def run_module(*arguments: str) -> int:
    return subprocess.call([sys.executable, "-m", *arguments])


def fail(reason: str) -> int:
    print(f"runner: error: {reason}", file=sys.stderr)
    return 1


def measured_on_gpu(results: Path) -> bool:
    rows = (row for record in storage.saved(results) for _, row in record.rows())
    return any(row.device == "gpu" and row.status != "skipped" for row in rows)


def job(args: argparse.Namespace) -> int:
    if changes := subprocess.check_output(["git", "status", "--short"], text=True):
        raise UsageError(f"only a commit's results are published, and the tree differs:\n{changes}")
    if run_module("ci.preflight", args.label):
        return 1
    JOBS.mkdir(parents=True, exist_ok=True)
    results = Path(tempfile.mkdtemp(prefix=f"{args.label}-", dir=JOBS))
    machine = args.machine or args.label
    # A wrong or failed row fails the job, but the run is published, so that the site shows it.
    status = run_module(
        "benchmarks.commands.bench",
        "--full",
        "--no-site",
        f"--machine={machine}",
        f"--results={results}",
    )
    if not measured_on_gpu(results):
        return fail("no benchmark ran on the GPU, so nothing is published")

    later = f"Publish it with: ./nox -s results -- publish --results {results}"
    if args.no_publish:
        print(f"The run is saved. {later}")
        return status
    try:
        ResultsBranch(Path.cwd(), args.remote).publish(results)
    except BranchError as error:
        return fail(f"{error}\nThe run is kept. {later}")
    shutil.rmtree(results)
    print(f"Published the run of {machine}")
    return status


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nox -s runner --", description=__doc__)
    parser.add_argument("label", type=str.lower, choices=MODELS)
    parser.add_argument("--machine", metavar="NAME", help="the name on the site (default: label)")
    parser.add_argument("--remote", default="origin")
    parser.add_argument("--no-publish", action="store_true", help="for a node with no network")
    return parser


if __name__ == "__main__":
    cli.run(parser(), job)
