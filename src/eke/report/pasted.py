"""Parses the output of llama-sweep-bench, llama-bench and eke itself into curves."""

import contextlib
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from eke.errors import BadInput
from eke.report.curves import PHASES, Curve, Point, of_tuning
from eke.report.tables import TableRow, rows

# These columns of llama-bench say nothing about the configuration.
_FIGURES = re.compile(r"test|test_time|n_prompt|n_gen|n_depth|(avg|stddev|samples)_[nt]s|")
_TEST = re.compile(r"(pp|tg) ?(\d{1,9})(?: *@ *(?:d|pp)(\d{1,9}))?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")


def parse(text: str, name: str) -> list[Curve]:
    """Returns one curve for each configuration in the text."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return of_tuning(json.loads(text), name)
    found = rows(text, name)
    parser, groups = _RowParser(name, found), defaultdict[Any, list[Point]](list)
    varying = _varying_columns(found)
    restarts, last = 0, -1
    for row in found:
        points = list(parser.points(row))
        if "n_kv" in row.cells and points:  # a sweep that starts over is another sweep
            restarts, last = restarts + (points[0].depth <= last), points[0].depth
        label = ", ".join(f"{key} {row.cells[key]}" for key in varying if key in row.cells)
        if points:
            groups[restarts, 0 if "n_kv" in row.cells else row.table, label] += points
    if not groups:
        raise BadInput(
            f"{name} holds no results that eke knows. Give the output of eke sweep, "
            "llama-sweep-bench or llama-bench, with its headings."
        )
    if len(groups) == 1:
        return [Curve(name, _merged(*groups.values()))]
    return [
        Curve(f"{name}:{number}" + (f" ({key[-1]})" if key[-1] else ""), _merged(points))
        for number, (key, points) in enumerate(groups.items(), 1)
    ]


def _varying_columns(found: Sequence[TableRow]) -> list[str]:
    values = defaultdict[str, set[str]](set)
    for row in (row for row in found if "n_kv" not in row.cells):
        for key, value in row.cells.items():
            values[key].add(str(value))
    return [key for key, seen in values.items() if len(seen) > 1 and not _FIGURES.fullmatch(key)]


def _merged(points: list[Point]) -> tuple[Point, ...]:
    """A test that was run twice counts once, at its mean."""
    speeds = defaultdict[Any, list[float]](list)
    for point in points:
        speeds[point.phase, point.depth, point.tokens].append(point.speed)
    return tuple(
        Point(phase, depth, tokens, statistics.geometric_mean(seen) if seen[1:] else seen[0])
        for (phase, depth, tokens), seen in speeds.items()
    )


class _RowParser:
    def __init__(self, name: str, found: Sequence[TableRow]) -> None:
        self.name = name
        # A figure such as 12,5 or 0.122 shows which mark is the decimal one.
        texts = (
            _figure(value)
            for row in found
            for key, value in row.cells.items()
            if key.startswith(("speed_", "t_", "avg_ts")) and isinstance(value, str)
        )
        plain = (text for text in texts if not _GROUPED.fullmatch(text))
        self.marks = {marks[-1] for text in plain if (marks := re.findall("[.,]", text))}

    def points(self, row: TableRow) -> Iterator[Point]:
        cells = row.cells
        if "n_kv" in cells:
            for phase, size in zip(PHASES, ("pp", "tg"), strict=True):
                tokens = self._count(row, size) if size in cells else None
                if f"speed_{size}" in cells and tokens != 0:
                    depth = self._count(row, "n_kv")
                    yield Point(phase, depth, tokens, self._speed(row, f"speed_{size}"))
        elif "test" in cells:
            # A test of both phases together, as in pp512+tg128, has a speed for neither.
            if test := _TEST.fullmatch(str(cells["test"])):
                phase, depth = PHASES[test[1] == "tg"], int(test[3] or 0)
                yield Point(phase, depth, int(test[2]), self._speed(row, "avg_ts"))
        else:
            prompt, generate = self._count(row, "n_prompt"), self._count(row, "n_gen")
            phase, depth = PHASES[not prompt], self._count(row, "n_depth")
            if bool(prompt) != bool(generate):
                yield Point(phase, depth, prompt or generate, self._speed(row, "avg_ts"))

    def _count(self, row: TableRow, key: str) -> int:
        text = _figure(row.cells.get(key, 0))
        text = re.sub("[.,]" if _GROUPED.fullmatch(text) else r"[.,]0+$", "", text)
        if not re.fullmatch(r"[0-9]{1,9}", text):
            raise self._bad(row, key, "is not a count of tokens")
        return int(text)

    def _speed(self, row: TableRow, key: str) -> float:
        value = row.cells[key]
        text = _figure(value)
        if isinstance(value, str) and _GROUPED.fullmatch(text):
            if len(self.marks) != 1 and "," in text:
                raise self._bad(row, key, "may have a decimal comma or a thousands' one")
            decimal = min(self.marks) if len(self.marks) == 1 else "."
        else:
            decimal = "".join(re.findall("[.,]", text)[-1:]) or "."
        with contextlib.suppress(ValueError):
            speed = float(text.replace("." if decimal == "," else ",", "").replace(",", "."))
            if math.isfinite(speed) and 1e-6 <= speed <= 1e9:
                return speed
        raise self._bad(row, key, "is not a speed")

    def _bad(self, row: TableRow, key: str, problem: str) -> BadInput:
        value = repr(row.cells.get(key))[:40]
        return BadInput(
            f"{self.name}, line {row.line}: {value} under {key} {problem}. Correct or delete it."
        )


def _figure(value: object) -> str:
    """Removes a figure's spread, as in 12.3 ± 0.4, and any spaces between its thousands."""
    return re.sub(r"[\s'\u2019]", "", re.split(r"\s*(?:Â?±|\+/?-|┬|\ufffd)", str(value))[0])
