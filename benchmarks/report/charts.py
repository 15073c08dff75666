"""Speed-ups as bars. The page's are HTML, so that their text keeps its size on a phone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.report import figures, kinds
from benchmarks.report.markup import text
from benchmarks.report.tables import Section
from benchmarks.report.verdicts import speedup, standing
from benchmarks.targets import FASTEST

# In pixels. _LETTER is a generous width for one, and _FIGURES holds what follows the longest bar.
_MARGIN, _LETTER, _LONGEST_BAR, _FIGURES, _ROW_HEIGHT = 10, 8, 100, 110, 22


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


class Step(NamedTuple):
    name: str
    speedup: float
    memory: float | None  # Peak memory, as a share of stock's.


def picture(steps: Sequence[Step]) -> str:
    """An SVG file for the README, narrow enough for a phone. A tick on each bar marks 1x."""
    start = _MARGIN + _LETTER * max((len(step.name) for step in steps), default=0) + 8
    width = start + _LONGEST_BAR + _FIGURES
    scale = _LONGEST_BAR / max([1, *(step.speedup for step in steps)])
    height = 36 + _ROW_HEIGHT * len(steps)
    right = f'x="{width - _MARGIN}" text-anchor="end"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        f'<g font-weight="bold"><text x="{_MARGIN}" y="20">Training step</text>',
        f'<text x="{start}" y="20">Speed-up</text><text {right} y="20">Peak memory</text></g>',
    ]
    for place, (name, gain, memory) in enumerate(steps):
        top, length = 30 + _ROW_HEIGHT * place, gain * scale
        colour = "#c2410c" if standing(gain) == "loss" else "#1f9e89"
        label, line = start + max(length, scale) + 6, f'y="{top + 13}"'
        parts += [
            f'<text x="{_MARGIN}" {line}>{text(name)}</text>',
            f'<rect x="{start}" y="{top + 2}" width="{length:.0f}" height="13" fill="{colour}"/>',
            f'<rect x="{start + scale:.0f}" y="{top}" width="1.5" height="17"/>',
            f'<text x="{label:.0f}" {line}>{figures.times(gain)}</text>',
        ]
        if memory is not None:
            parts.append(f"<text {right} {line}>{memory - 1:+.0%}</text>")
    return "\n".join([*parts, "</svg>\n"])
