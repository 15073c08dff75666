"""A search's progress on stderr: a line for each event, and a live bar on a terminal."""

import time

from lanewise_migraphx.errors import printable


class Progress:
    def __init__(self, visible: bool) -> None:
        from rich import progress
        from rich.console import Console

        self._console = Console(stderr=True, quiet=not visible, markup=False, highlight=False)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing takes time from the trials on the CPU
            disable=not (visible and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=None)
        self._running: dict[str, float] = {}
        self._done = self._total = 0
        self._last_note = ""

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def expect(self, steps: int) -> None:
        self._total += steps

    def note(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            self._console.print(printable(text), soft_wrap=True, emoji=False)

    def started(self, label: str) -> None:
        self._running[label] = time.monotonic()
        if self._bar.disable:
            self.note(f"[{self._done}/{self._total}] {label}: started")
        self._draw()

    def finished(self, label: str, result: str, *, done: bool = True) -> None:
        start = self._running.pop(label, None)
        took = f" ({time.monotonic() - start:.1f} s)" if start else ""
        self._done += done
        self.note(f"[{self._done}/{self._total}] {label}: {result}{took}")
        self._draw()

    def _draw(self) -> None:
        description = printable(", ".join(self._running))
        self._bar.update(
            self._task, description=description, completed=self._done, total=self._total
        )
