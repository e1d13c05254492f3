"""Progress on stderr, and results on stdout."""

import json
import sys
from collections.abc import Sequence
from typing import Self

from rich import progress as bars
from rich.console import Console

from eke.progress import Progress


class LiveProgress(Progress):
    """A bar on a terminal; elsewhere, a line for each new activity."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # the engine under test needs the cores
            redirect_stdout=False,
        )
        self._task: bars.TaskID | None = None
        self._text = ""

    def doing(self, text: str, fraction: float | None = None) -> None:
        changed, self._text = text != self._text, text
        if not self._console.is_terminal:
            if changed:
                self.note(f"{text}...")
            return
        if changed and self._task is not None:
            self._bar.remove_task(self._task)
        if changed or self._task is None:
            self._task = self._bar.add_task(text, total=None)
        if fraction is not None:
            self._bar.update(self._task, completed=min(fraction, 1), total=1)

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()


def print_json(document: object) -> None:
    json.dump(document, sys.stdout, indent=2)
    print()


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = ()) -> str:
    """Columns of text, flush right except those in `left`. It never wraps or cuts a figure."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i in left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def span(interval: tuple[float, float] | None, digits: int = 2) -> str:
    return f"{interval[0]:.{digits}f} to {interval[1]:.{digits}f}" if interval else ""
