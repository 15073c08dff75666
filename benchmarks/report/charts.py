"""Speed-ups as bars. The page's are HTML, so that their text keeps its size on a phone."""

import math
from collections.abc import Sequence

from benchmarks.report import figures, kinds
from benchmarks.report.markup import text
from benchmarks.report.tables import Section
from benchmarks.report.verdicts import speedup, standing
from benchmarks.targets import FASTEST

_WIDTH, _MARGIN, _LONGEST_BAR, _ROW_HEIGHT = 360, 12, 280, 44


def chart(section: Section) -> str | None:
    """Bars that start at 1x, on a logarithmic scale: gains go right and losses go left."""
    gains = {
        row.workload: gain
        for row in section.rows
        if kinds.is_timed(row) and not kinds.is_overhead(row)
        if (gain := speedup(row.measurement, FASTEST))
    }
    if not gains or kinds.is_simulated(section.group):
        return None
    low, high = math.log(min(1, *gains.values())), math.log(max(2, *gains.values()))
    origin = 100 * -low / (high - low)
    lines = []
    for name, gain in gains.items():
        end = 100 * (math.log(gain) - low) / (high - low)
        place = f"margin-left:{min(origin, end):.1f}%;width:{abs(end - origin):.1f}%"
        bar = f'<span class="bar {standing(gain)}" style="{place}"></span>'
        lines.append(
            f"<span>{text(name)}</span><span>{bar}</span><span>{figures.times(gain)}</span>"
        )
    caption = "<figcaption>Speed-up over the fastest peer, from 1x, on a log scale</figcaption>"
    return f'<figure class="chart">{caption}<div>{"".join(lines)}</div></figure>'


def picture(title: str, gains: Sequence[tuple[str, float]]) -> str:
    """An SVG file for the README, narrow enough for a phone. A tick on each bar marks 1x."""
    scale = _LONGEST_BAR / max([1, *(gain for _, gain in gains)])
    height = 36 + _ROW_HEIGHT * len(gains)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<text x="{_MARGIN}" y="22" font-weight="bold">{text(title)}</text>',
    ]
    for place, (name, gain) in enumerate(gains):
        top, length = 50 + _ROW_HEIGHT * place, gain * scale
        colour = "#c2410c" if standing(gain) == "loss" else "#1f9e89"
        label = _MARGIN + max(length, scale) + 6
        parts += [
            f'<text x="{_MARGIN}" y="{top - 4}">{text(name)}</text>',
            f'<rect x="{_MARGIN}" y="{top + 2}" width="{length:.0f}" height="16" fill="{colour}"/>',
            f'<rect x="{_MARGIN + scale:.0f}" y="{top}" width="1.5" height="20"/>',
            f'<text x="{label:.0f}" y="{top + 15}">{figures.times(gain)}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
