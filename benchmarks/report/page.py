"""The generated part of the results page: Markdown headings, and HTML under them."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from benchmarks import tracks
from benchmarks.environment import noise_warning
from benchmarks.report import figures, kinds, markup
from benchmarks.report.charts import chart
from benchmarks.report.latest import Latest, latest
from benchmarks.report.tables import Section, Table, escape, hardware, sections
from benchmarks.report.verdicts import judge_row, speedup, standing
from benchmarks.results import BROKEN, Record, Row, RowKey
from benchmarks.targets import FASTEST, STOCK

_INTENDED_GPUS = ("MI250X", "MI300X", "MI355X")


@dataclass(frozen=True)
class _Links:
    has_asv_site: bool
    graphed: Container[str] | None
    commit_url: str

    def commit(self, record: Record) -> str:
        if not record.commit or record.dirty:
            return "uncommitted"
        return markup.link(record.commit[:8], self.commit_url and self.commit_url + record.commit)

    def graph(self, key: RowKey, row: Row, record: Record) -> str:
        placed = self.has_asv_site and (self.graphed is None or record.commit in self.graphed)
        if not (placed and row.measurement):
            return markup.text(key.workload)
        address = f"asv/index.html#{tracks.name(key, 'value')}?machine={quote(record.series)}"
        return markup.link(key.workload, address)


def render(
    records: Sequence[Record],
    has_asv_site: bool,
    graphed: Container[str] | None = None,
    commit_url: str = "",
) -> str:
    """A summary, then a section for each machine. ``graphed`` has the commits that asv shows."""
    shown, links = latest(records), _Links(has_asv_site, graphed, commit_url)
    names = [found.newest.machine for found in shown]
    titles = [
        found.newest.series if names.count(name) > 1 else name
        for name, found in zip(names, shown, strict=True)
    ]
    blocks = ["## Summary", markup.table(_overview(shown, titles))]
    if has_asv_site:
        blocks.append(
            "<p>A workload's name links to its history on that machine, in "
            '<a href="asv/index.html">the asv site</a>.</p>'
        )
    for title, found in zip(titles, shown, strict=True):
        blocks += _highlights(title, found)
    for title, found in zip(titles, shown, strict=True):
        blocks += _machine(title, found, records, links)
    return "\n\n".join(filter(None, blocks))


def _overview(shown: Sequence[Latest], titles: Sequence[str]) -> Table:
    rows = []
    for title, found in zip(titles, shown, strict=True):
        met = [verdict.met for section in sections(found.groups) for verdict in section.verdicts]
        rows.append(
            {
                "Machine": title,
                "Hardware": hardware(found.newest),
                "Measured": found.newest.measured_at[:10],
                "Targets met": f"{met.count(True)} of {met.count(True) + met.count(False)}",
            }
        )
    measured = " ".join(
        f"{found.newest.machine} {found.newest.environment.facts['gpu']}".upper()
        for found in shown
        if "gpu" in found.newest.environment.facts
    )
    rows += [
        {"Machine": gpu.lower(), "Hardware": f"AMD Instinct {gpu}", "Measured": "not yet measured"}
        for gpu in _INTENDED_GPUS
        if gpu not in measured
    ]
    return Table.of(rows)


def _highlights(title: str, found: Latest) -> Iterator[str]:
    """The whole steps, and everything that went badly."""
    steps, behind, missed, broken = [], [], [], []
    for section in sections(found.groups):
        missed += [
            f"the mean of {section.title}, {mean.goal}: {mean.measured}"
            for mean in section.means
            if mean.met is False
        ]
        for row in section.rows:
            key = RowKey(section.group.name, row.workload, row.device)
            name = f"{key}{', noisy' if row.noisy else ''}"
            if row.status in BROKEN:
                broken.append(f"{name}: {row.status}")
            if any(verdict.met is False for verdict in judge_row(row)):
                missed.append(name)
            if kinds.is_simulated(section.group):
                continue
            if kinds.is_step(row) and (gain := speedup(row.measurement, STOCK)):
                steps.append(f"{name}: {figures.times(gain)}")
            if standing(gain := speedup(row.measurement, FASTEST)) == "loss":
                behind.append(f"{name}: {figures.times(gain)}")
    lists = (
        ("Whole training steps, over stock", steps, " open"),
        ("Missed targets", missed, " open"),
        ("Rows with no result", broken, " open"),
        ("Rows where Lanewise is behind, overheads included", behind, ""),
    )
    if steps or missed or broken or behind:
        yield f"<p>On <strong>{markup.text(title)}</strong>:</p>"
    for heading, items, state in lists:
        if items:
            body = "".join(f"<li>{markup.text(item)}</li>" for item in items)
            yield f"<details{state}><summary>{heading} ({len(items)})</summary><ul>{body}</ul>"
            yield "</details>"


def _machine(title: str, found: Latest, records: Sequence[Record], links: _Links) -> Iterator[str]:
    newest, environment = found.newest, found.newest.environment
    yield f"## {escape(title)}"
    yield markup.paragraph(f"{hardware(newest)}. The asv site calls it `{newest.series}`.")
    yield markup.paragraph(noise_warning(environment), "noisy")
    facts = environment.facts | environment.details
    yield markup.folded("Environment", Table(["Fact", "Value"], [[*f] for f in facts.items()]))
    if unlike := [r for r in records if r.machine == newest.machine and r.series != newest.series]:
        other = max(unlike, key=lambda record: record.measured_at)
        differences = "; ".join(environment.differences(other.environment))
        yield markup.paragraph(
            f"The runs of `{other.series}` are not compared with these. Going from there to "
            f"here, {differences}."
        )
    for section in sections(found.groups):
        yield f"### {escape(section.title)}"
        yield markup.paragraph(section.group.description)
        yield from _section(section, found, links)


def _section(section: Section, found: Latest, links: _Links) -> Iterator[str]:
    if section.means:
        yield markup.grid(
            ["Geometric mean", "Result", "Verdict"],
            (
                [markup.text(m.goal), markup.text(m.measured), markup.span(m.outcome, _lit(m.met))]
                for m in section.means
            ),
        )
    yield chart(section) or ""
    yield markup.paragraph(section.legend, "legend")
    summary = section.summary()
    yield markup.grid(
        [*summary.columns, "Commit"],
        (
            _cells(section, row, dict(zip(summary.columns, plain, strict=True)), found, links)
            for row, plain in zip(section.rows, summary.rows, strict=True)
        ),
    )
    if (configurations := section.configurations()).rows:
        yield markup.table(configurations)
    yield from (markup.paragraph(note, "legend") for note in section.notes)
    if len((contestants := section.contestants(errors=True)).columns) > 2:
        yield markup.folded("Every contestant, with its error", contestants)
    if sizes := [[row.workload, row.detail] for row in section.rows if row.detail]:
        yield markup.folded("Sizes", Table(["Workload", "Size"], sizes))


def _cells(
    section: Section, row: Row, plain: dict[str, str], found: Latest, links: _Links
) -> list[str]:
    key = RowKey(section.group.name, row.workload, row.device)
    origin = found.origins[key]
    cells = {name: markup.text(cell) for name, cell in plain.items()}
    cells["Workload"] = links.graph(key, row, origin)
    if row.noisy and row.measurement:
        cells["Workload"] += f" {markup.span('noisy', 'noisy')}"
    if row.status in BROKEN:
        cells["Lanewise" if "Lanewise" in cells else "Count"] = markup.span(row.status, "miss")
    if plain.get("Ratio"):
        style = standing(speedup(row.measurement, FASTEST))
        if style == "win" and kinds.is_overhead(row):
            style = "level"
        cells["Ratio"] = markup.span(plain["Ratio"], style)
    if plain.get("Target"):
        met = all(verdict.met is not False for verdict in judge_row(row))
        cells["Target"] = markup.span(plain["Target"], _lit(met))
    return [*cells.values(), links.commit(origin)]


def _lit(met: bool | None) -> str:
    return "miss" if met is False else "level"
