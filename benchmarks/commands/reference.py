"""Measure this commit as the reference run, and rewrite the README's figures from it.

Run again, it measures only the rows that failed or that the results page would mark.
"""

import argparse
import sys
from dataclasses import replace

from benchmarks import ROOT, card_files, catalogue, cli, environment, storage
from benchmarks.commands import git, recording
from benchmarks.harness import Run
from benchmarks.report import doubts, headline, kinds
from benchmarks.results import BROKEN, Record, Row, RowKey, UsageError

README = ROOT / "README.md"
# What the default run has no time for, and the front page should not be without.
_ALSO = (
    r"^segment\.models/(step|memory)-sage-mean$|^miopen\.library/|^scatter\.scratch/"
    r"|\.compiled/(graph-messages|cross-entropy-gpt2)$|^loss\.unchanged/"
    r"|^loss\.kernels-huge-pages/(nll|cross-entropy|cross-entropy-gpt2)$"
)


def main(arguments: argparse.Namespace) -> int:
    readme, cards = README.read_text(encoding="utf-8"), card_files.committed()
    headline.with_headline(readme, [])  # Missing markers are refused before the measuring.
    if not arguments.redraw:
        record = _measure(arguments)
        if broken := [f"{key}: {row.status}" for key, row in record.rows() if row.status in BROKEN]:
            print("No reference run was made, for lack of:", *broken, sep="\n  ", file=sys.stderr)
            return 1
        storage.write(storage.REFERENCE, record)
    record = storage.read(storage.REFERENCE)
    readme = README.read_text(encoding="utf-8")
    storage.replace_text(README, headline.with_headline(readme, [record, *cards]))
    storage.replace_text(ROOT / headline.CHART, headline.chart([record, *cards]))
    print(f"The reference run is {record.machine} at {record.commit[:8]}.")
    if marked := [str(key) for key, row in record.rows() if _is_marked(key, row)]:
        print("Run this again to repeat the rows that are marked:", *marked, sep="\n  ")
    print(f"Commit {storage.REFERENCE.relative_to(ROOT)}, {README.name} and {headline.CHART}.")
    return 0


def _measure(arguments: argparse.Namespace) -> Record:
    if (commit := git.head()) is None or git.changed_source():
        raise UsageError("a reference run measures a commit: commit packages/ and benchmarks/")
    recorder = recording.Recorder.of(arguments, pattern=None)
    devices = environment.devices(recorder.environment)
    every = catalogue.declared(recorder.groups, devices, full=True)
    wanted = {*recorder.keys, *catalogue.matching(every, _ALSO)}
    if arguments.pattern:
        wanted |= set(catalogue.select(recorder.groups, arguments.pattern, devices, full=True))
    path = storage.path_of(arguments.results, recorder.blank(commit))
    if path.exists():
        rows = storage.read(path).rows()
        wanted -= {key for key, row in rows if row.measurement and not _is_marked(key, row)}
    run = Run(full=arguments.full, published=True)
    # Compiling is slow, so only whole steps race it. A step shares work with its memory's row.
    for of_steps in (True, False):
        prefixes = ("step-", "memory-")
        keys = [k for k in every if k in wanted and k.workload.startswith(prefixes) == of_steps]
        if keys:
            recorder.measure(recorder.blank(commit), keys, replace(run, compiles=of_steps))
    return storage.merged(storage.read(path))


def _is_marked(key: RowKey, row: Row) -> bool:
    return not key.group.startswith(kinds.SIMULATED) and bool(doubts.marks(row))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="reference", description=__doc__)
    recording.add_arguments(parser)
    parser.add_argument(
        "--redraw", action="store_true", help="measure nothing, as after adding a card's file"
    )
    cli.run(parser, main)
