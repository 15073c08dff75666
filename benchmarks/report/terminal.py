"""Progress and tables in the terminal."""

import time
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table as RichTable
from rich.text import Text

from benchmarks import catalogue
from benchmarks.harness import Group
from benchmarks.report import figures
from benchmarks.report.kinds import SIMULATED
from benchmarks.report.tables import LEGEND, TEXT_COLUMNS, Table, sections
from benchmarks.report.verdicts import speedup
from benchmarks.results import GroupResult, Row, RowKey
from benchmarks.targets import FASTEST

# A log has no width of its own, and its tables should not wrap.
_LOG_WIDTH = 240
_COLUMN_GAP = 2


def with_progress(
    keys: Sequence[RowKey], rows: Iterable[tuple[RowKey, Row]]
) -> Iterator[tuple[RowKey, Row]]:
    """Pass rows on, with a line for each on standard error and, in a terminal, what is running."""
    console = _console(stderr=True)
    columns = (
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Drawing takes a core from the contestants, so it is rare.
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=1,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task(str(keys[0]), total=len(keys))
        previous = time.monotonic()
        for done, (key, row) in enumerate(rows, 1):
            yield key, row  # First, so that a row which has been shown has been saved.
            took, previous = time.monotonic() - previous, time.monotonic()
            console.print(f"[{done}/{len(keys)}] {key}: {_outcome(key, row)} [{took:.0f} s]")
            progress.update(task, completed=done, description=str(keys[min(done, len(keys) - 1)]))


def print_tables(groups: Iterable[GroupResult], every_contestant: bool = False) -> None:
    console = _console()
    outcomes = []
    for section in sections(groups):
        console.print(f"\n{section.title}", style="bold")
        more = section.contestants() if every_contestant else section.configurations()
        for table in (section.summary(), more):
            for piece in table.pieces(console.width, _COLUMN_GAP) if table.rows else ():
                console.print(_drawn(piece), "")
        for mean in section.means:
            console.print(_lit(f"Geometric mean of {mean.goal}: {mean.outcome} ({mean.measured})"))
        for note in section.notes:
            console.print(note, style="dim")
        outcomes += [verdict.met for verdict in section.verdicts if verdict.met is not None]
    console.print(f"\n{LEGEND}", style="dim")
    if outcomes:
        console.print(f"Targets met: {sum(outcomes)} of {len(outcomes)}.")


def print_workloads(groups: Sequence[Group], pattern: str | None) -> None:
    """One ``GROUP/WORKLOAD`` a line, then where and when it runs."""
    every = catalogue.declared(groups, ("cpu", "gpu"), full=True)
    default = set(catalogue.declared(groups, ("cpu", "gpu"), full=False))
    for key in catalogue.matching(every, pattern):
        print(
            f"{key.group}/{key.workload}",
            key.device,
            "default" if key in default else "full",
            sep="\t",
        )


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def _outcome(key: RowKey, row: Row) -> str:
    if row.measurement is None:
        return f"{row.status}: {row.reason}"
    outcome = figures.amount(row.measurement.ours.value, row.measurement.unit)
    if key.group.startswith(SIMULATED):
        return f"{outcome}, on the simulator"
    if ratio := speedup(row.measurement, FASTEST):
        outcome += f", ratio {figures.times(ratio)}"
    return outcome


def _lit(content: str) -> Text:
    text = Text(content)
    text.highlight_regex(r"\bmet\b", "green")
    text.highlight_regex(r"\b(MISSED|wrong|failed|absent)\b", "bold red")
    return text


def _drawn(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in table.columns:
        drawn.add_column(
            Text(name), justify="left" if name in TEXT_COLUMNS else "right", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*map(_lit, row))
    return drawn
