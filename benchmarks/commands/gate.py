"""Compare two commits on paired ratios. Fail on a regression, a wrong result or a vanished row."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

from benchmarks import catalogue, cli, environment, runner
from benchmarks.commands import git
from benchmarks.commands.commits import BuildError, declared_rows, installed
from benchmarks.compare import FAILURES, MOST_PASSES, Comparison, compare
from benchmarks.harness import Group, Run
from benchmarks.report import figures
from benchmarks.report.tables import Table, escape
from benchmarks.results import Row, RowKey, UsageError
from benchmarks.targets import Device


def main(arguments: argparse.Namespace) -> int:
    base, head = git.resolve(arguments.base), git.resolve(arguments.head)
    groups, here = catalogue.load_groups(), environment.describe()
    devices = environment.devices(here)
    try:
        with installed(base) as old_python, installed(head) as new_python:
            was = _declared(base, old_python, devices, arguments.full)
            now = _declared(head, new_python, devices, full=True)
            gone = [key for key in catalogue.matching(was, arguments.pattern) if key not in now]
            try:
                keys = catalogue.select(groups, arguments.pattern, devices, arguments.full)
            except UsageError:
                if not gone:
                    raise
                keys = []
            keys = [key for key in keys if key not in gone]
            outcomes = _measure(groups, keys, (old_python, new_python), arguments.full)
    except BuildError as error:
        print(f"gate: error: {error}", file=sys.stderr)
        return 1
    outcomes |= dict.fromkeys(gone, Comparison("VANISHED", reason="the head does not declare it"))
    if all(comparison.outcome == "skipped" for comparison in outcomes.values()):
        reason = next(iter(outcomes.values())).reason
        raise UsageError(f"no selected workload runs at either commit: {reason}")
    hardware = here.facts.get("gpu", here.facts["cpu"])
    print(f"### {base[:8]} against {head[:8]} on {escape(hardware)}\n")
    print(Table.of(_cells(key, comparison) for key, comparison in outcomes.items()).markdown())
    print(f"\n{_conclusion(outcomes)}")
    return int(any(comparison.outcome in FAILURES for comparison in outcomes.values()))


def _declared(commit: str, python: str, devices: Sequence[Device], full: bool) -> list[RowKey]:
    keys = []
    for path, device, run in declared_rows(commit, python):
        if device in devices and (full or run == "default"):
            group, _, workload = path.partition("/")
            keys.append(RowKey(group, workload, cast(Device, device)))
    return keys


def _measure(
    groups: Sequence[Group], keys: Sequence[RowKey], pythons: tuple[str, str], full: bool
) -> dict[RowKey, Comparison]:
    """Take passes over both commits, group by group, until each row is decided."""
    outcomes: dict[RowKey, Comparison] = {}
    rows: dict[tuple[RowKey, str], list[Row]] = defaultdict(list)
    for group in groups:
        undecided = [key for key in keys if key.group == group.name]
        for number in range(1, MOST_PASSES + 1):
            if not undecided:
                break
            print(f"{group.name}, pass {number}: {len(undecided)} undecided", file=sys.stderr)
            # Each side goes first in turn, so that a drift in the machine's speed cancels.
            for python in pythons if number % 2 else reversed(pythons):
                job = runner.Job.of(groups, undecided, Run(full=full, brief=True), python)
                for key, row in runner.measure(job):
                    rows[key, python].append(row)
            for key in undecided:
                outcomes[key] = compare(rows[key, pythons[0]], rows[key, pythons[1]])
            undecided = [key for key in undecided if outcomes[key].outcome == "inconclusive"]
    return outcomes


def _cells(key: RowKey, comparison: Comparison) -> dict[str, str]:
    base, head = (
        "" if value is None else figures.amount(value, comparison.unit)
        for value in (comparison.base, comparison.head)
    )
    return {
        "Workload": str(key),
        "Base": base,
        "Head": head,
        "Paired change": _percent(comparison.change) if comparison.change else "",
        "Likely range": " to ".join(map(_percent, comparison.interval or ())),
        "Verdict": ": ".join(filter(None, [comparison.outcome, comparison.reason])),
    }


def _percent(change: float) -> str:
    return f"{change - 1:+.0%}" if change < 100 else "over 100x"


def _conclusion(outcomes: Mapping[RowKey, Comparison]) -> str:
    found = [comparison.outcome for comparison in outcomes.values()]
    if failures := [outcome for outcome in sorted(FAILURES) if outcome in found]:
        counts = ", ".join(f"{found.count(outcome)} {outcome.lower()}" for outcome in failures)
        return f"**Failed**: {counts}."
    if noisy := found.count("inconclusive"):
        return (
            f"**Inconclusive**: the machine was too noisy to decide {noisy} of {len(found)} rows "
            f"in {MOST_PASSES} passes. Run it again when the machine is idle."
        )
    return "**Passed**: no regression."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="gate", description=__doc__)
    parser.add_argument("base", metavar="BASE", help="the commit to compare against")
    parser.add_argument("head", metavar="HEAD", help="the commit to judge")
    cli.add_selection(parser)
    cli.run(parser, main)
