"""The figures of the README and of the site's front page, from the reference run."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean

from benchmarks.report import charts, figures, kinds
from benchmarks.report.tables import Section, Table, escape, hardware, sections
from benchmarks.report.verdicts import speedup
from benchmarks.results import Record, Row, UsageError
from benchmarks.storage import merged
from benchmarks.targets import FASTEST, STOCK

START, END = "<!-- headline:start -->", "<!-- headline:end -->"
CHART_START, CHART_END = "<!-- chart:start -->", "<!-- chart:end -->"
CHART = "docs/_static/headline.svg"

_HUGE_PAGES, _COMPILE = "-huge-pages", "torch.compile"
# These packages wrap another program, so most of their rows measure what the wrapping costs.
_WRAPPERS = ("miopen.", "migraphx.", "capture.")


def with_headline(page: str, record: Record, chart_path: str = CHART) -> str:
    """``page`` with whatever stood between each pair of its markers replaced."""
    page = _filled(page, CHART_START, CHART_END, _first_screen(record, chart_path))
    return _filled(page, START, END, _tables(record))


def chart(record: Record) -> str:
    """The picture that belongs at `CHART`."""
    memory = {
        (row.workload.removeprefix("memory-"), row.device): 1 / saving
        for section in _measured(record)
        for row in section.rows
        if row.workload.startswith("memory-") and (saving := speedup(row.measurement, STOCK))
    }
    return charts.picture(
        [
            charts.Step(
                name,
                speedup(row.measurement, STOCK) or 0,
                memory.get((row.workload.removeprefix("step-"), row.device)),
            )
            for name, row in _steps(record)
        ]
    )


def _filled(page: str, start: str, end: str, blocks: Iterable[str]) -> str:
    before, started, rest = page.partition(start)
    _, ended, after = rest.partition(end)
    if not (started and ended):
        raise UsageError(f"README.md needs the lines {start} and {end}, in that order")
    return "\n\n".join([before + start, *blocks, end + after])


def _first_screen(record: Record, chart_path: str) -> Iterator[str]:
    if _steps(record):
        yield f"Whole training steps against plain PyTorch, on **{escape(hardware(record))}**:"
        yield f"![Speed-up and peak memory, as in the tables under What you gain]({chart_path})"


def _tables(record: Record) -> Iterator[str]:
    torch = escape(record.environment.facts.get("torch", "unknown"))
    yield (
        f"Measured on {escape(hardware(record))}, with torch {torch}, at commit "
        f"{record.commit[:8]}. *Stock* is the same work without Lanewise, and above 1x Lanewise "
        "is faster. The two take turns, and a speed-up is the median over the turns, so it can "
        "differ from the ratio of the two times."
    )
    if steps := _steps(record):
        yield Table.of(
            {"Whole training step": name, **_beside_stock(row), "Speed-up": _spread([row], STOCK)}
            for name, row in steps
        ).markdown()
    shown = _measured(record)
    tables = (
        (
            "Peak memory. A loss's is given as a multiple of the size of its logits:",
            (line for section in shown for line in _memory(section)),
        ),
        (
            "Single operators gain more than whole steps do, and **tiny calls can be slower than "
            "stock**. A *peer* is any other way to do the same work, stock included. Each figure "
            "is a geometric mean, with the worst and the best workload:",
            (line for section in shown for line in _operators(section)),
        ),
        (
            "Much of the losses' gain on a CPU comes from huge memory pages, which Lanewise asks "
            "for and stock by default does not. With them turned on for every contestant, the "
            "speed-ups become:",
            _huge_pages(shown),
        ),
    )
    for introduction, lines in tables:
        if (table := Table.of(lines)).rows:
            yield introduction
            yield table.markdown()
    yield " ".join(_closing(record, shown))


def _measured(record: Record) -> list[Section]:
    return [section for section in sections(record.groups) if not kinds.is_simulated(section.group)]


def _steps(record: Record) -> list[tuple[str, Row]]:
    rows = [
        (section.group.name, row)
        for section in _measured(record)
        for row in section.rows
        if kinds.is_step(row) and kinds.is_timed(row) and speedup(row.measurement, STOCK)
    ]
    workloads = [(row.workload, row.device) for _, row in rows]
    has_gpu = any(row.device != "cpu" for _, row in rows)
    return [
        (
            row.workload.removeprefix("step-")
            + (f", {group}" if workloads.count((row.workload, row.device)) > 1 else "")
            + (f" ({row.device.upper()})" if has_gpu else ""),
            row,
        )
        for group, row in rows
    ]


def _beside_stock(row: Row) -> dict[str, str]:
    assert row.measurement
    unit, stock = row.measurement.unit, row.measurement.find(STOCK)
    return {
        "Stock": figures.amount(stock.value, unit) if stock else "not measured",
        "Lanewise": figures.amount(row.measurement.ours.value, unit),
    }


def _memory(section: Section) -> Iterator[dict[str, str]]:
    for row in section.rows:
        if row.measurement and "memory" in section.group.name + row.workload:
            name = row.workload.removeprefix("memory-")
            yield {"Workload": f"{name} ({row.device.upper()})", **_beside_stock(row)}


def _is_wrapping(section: Section, row: Row) -> bool:
    faster = any(target.kind == "faster" for target in row.targets)
    return section.group.name.startswith(_WRAPPERS) and not faster


def _operators(section: Section) -> Iterator[dict[str, str]]:
    """Every timed row is in one line: split as the group's own means are, the tiny calls apart."""
    if section.group.name.endswith(_HUGE_PAGES):
        return
    tags = [mean.tag for mean in section.group.targets if mean.tag]
    parts: dict[str, list[Row]] = {}
    for row in section.rows:
        if kinds.is_timed(row) and not kinds.is_step(row) and not _is_wrapping(section, row):
            tag = next((tag for tag in tags if tag in row.tags), "")
            parts.setdefault("tiny calls" if kinds.is_tiny(row) else tag, []).append(row)
    for part, rows in parts.items():
        yield {
            "Benchmark": ", ".join(filter(None, [section.title, part])),
            "Workloads": str(len(rows)),
            "Over the fastest peer": _spread(rows, FASTEST),
            "Over stock": _spread(rows, STOCK),
        }


def _huge_pages(shown: Sequence[Section]) -> Iterator[dict[str, str]]:
    rows = {
        (section.group.name, row.workload): row
        for section in shown
        for row in section.rows
        if section.device == "cpu" and kinds.is_timed(row)
    }
    for (group, workload), huge in rows.items():
        default = rows.get((group.removesuffix(_HUGE_PAGES), workload))
        if default and group.endswith(_HUGE_PAGES):
            yield {
                "Workload": workload,
                "Over stock": _spread([default], STOCK),
                "Over stock, huge pages": _spread([huge], STOCK),
                f"Over {_COMPILE}": _spread([default], _COMPILE),
                f"Over {_COMPILE}, huge pages": _spread([huge], _COMPILE),
            }


def _closing(record: Record, shown: Sequence[Section]) -> Iterator[str]:
    costs = [
        (gain, f"{section.group.name}/{row.workload}")
        for section in shown
        for row in section.rows
        if _is_wrapping(section, row) and kinds.is_overhead(row)
        if (gain := speedup(row.measurement, STOCK))
    ]
    if costs:
        gain, name = min(costs)
        yield (
            f"Another {len(costs)} rows measure the overheads of the MIOpen and MIGraphX packages. "
            f"The lowest is {escape(name)}, at {figures.times(gain)}."
        )
    met = [verdict.met for section in sections(record.groups) for verdict in section.verdicts]
    yield f"The run met {met.count(True)} of its {met.count(True) + met.count(False)} targets."
    if noisy := sum(bool(row.noisy) for _, row in merged(record).rows()):
        yield f"Other work was running when {noisy} rows were measured, so those are noisy."


def _spread(rows: Sequence[Row], rival: str) -> str:
    gains = [gain for row in rows if (gain := speedup(row.measurement, rival))]
    if len(gains) < 2:
        return "".join(map(figures.times, gains))
    worst, best = figures.number(min(gains)), figures.number(max(gains))
    return f"{figures.times(geometric_mean(gains))} ({worst} to {best})"
