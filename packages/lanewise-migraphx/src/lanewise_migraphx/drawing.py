"""Tables and lines for a terminal, in which a model's names stay plain text."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from lanewise_migraphx.errors import printable

_WIDTH_OFF_A_TERMINAL = 132


def plain(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def grid(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = [Column(name, overflow="fold") for name in left]
    columns += [Column(name, justify="right", overflow="fold") for name in right]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return table


def show(parts: Iterable[RenderableType], file: io.StringIO | None = None) -> None:
    console = Console(file=file, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_OFF_A_TERMINAL
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


def as_text(parts: Iterable[RenderableType]) -> str:
    show(parts, text := io.StringIO())
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
