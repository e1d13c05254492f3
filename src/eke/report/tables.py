"""Finds the rows of benchmark output in pasted text: tables, CSV, JSON or JSON lines."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from eke.errors import BadInput

MAX_ROWS = 10_000
# Without a heading, seven numbers are a row of sweep-bench.
_SWEEP_COLUMNS = ("pp", "tg", "n_kv", "t_pp", "speed_pp", "t_tg", "speed_tg")
_HEADINGS = {"s_pp": "speed_pp", "s_tg": "speed_tg", "t/s": "avg_ts"}
_SEPARATORS = ("|", "\t", ";", ",", " ")
_NUMBER = re.compile(r"\d[\d.,'\s]*")


@dataclass(frozen=True)
class TableRow:
    line: int
    table: int  # rows under the same heading share this number
    cells: dict[str, Any]


def rows(text: str, name: str) -> list[TableRow]:
    """Returns the rows of results. Other text, such as logs or prose, is skipped."""
    found = list(islice(_json_rows(text, name) or _table_rows(text, name), MAX_ROWS + 1))
    if len(found) > MAX_ROWS:
        raise BadInput(f"{name} has over {MAX_ROWS:,} rows, the limit. Give fewer.")
    return found


def _is_result(keys: Any) -> bool:
    timed = "avg_ts" in keys and ("test" in keys or "n_gen" in keys)
    return timed or ("n_kv" in keys and ("speed_pp" in keys or "speed_tg" in keys))


def _json_rows(text: str, name: str) -> list[TableRow]:
    """Finds every flat JSON object that has a result's keys, anywhere in the text."""
    found, line, start = [], 1, 0
    for flat in re.finditer(r'\{\s*"[^{}]*\}?', text):
        if not re.search(r'"(avg_ts|n_kv|n_kv_max|build_commit)"', flat[0]):
            continue
        line, start = line + text.count("\n", start, flat.start()), flat.start()
        try:
            cells = json.loads(flat[0])
        except (ValueError, RecursionError) as error:
            message = f"{name}, line {line}, is broken JSON. Paste it again, whole."
            raise BadInput(message) from error
        if _is_result(cells):
            found.append(TableRow(line, 0, cells))
    return found


def _cells(line: str, split: str) -> list[str]:
    if split == "|":
        cells = line.strip().removeprefix("|").removesuffix("|").split("|")
    elif split == " ":  # units and intervals belong to the cell before
        cells = re.sub(r" (s|t/s|95%)(?=\s|$)| to \S+", r"_\1", line).split()
        cells = [re.sub(r"_(s|t/s)$", "", cell) for cell in cells]
    else:
        try:
            cells = next(csv.reader([line], delimiter=split, skipinitialspace=True), [])
        except csv.Error:
            return []
    return [cell.strip().strip("*`") for cell in cells]


def _key(heading: str) -> str:
    word = re.sub(r"[ _]*\(?(?<=[ _(])(s|t/s)\)?$", "", heading.lower().replace("\\", ""))
    return _HEADINGS.get(word := "_".join(word.split()), word)


def _heading(line: str) -> tuple[str, list[str]] | None:
    if not re.search(r"n\\?[_ ]kv|t/s|avg_ts", line, re.IGNORECASE):
        return None
    for split in _SEPARATORS:
        keys = [_key(cell) for cell in _cells(line, split)]
        if _is_result(keys):
            return split, keys
    return None


def _table_rows(text: str, name: str) -> Iterator[TableRow]:
    split, keys, table = "", list[str](), 0
    for number, raw in enumerate(text.splitlines(), 1):
        line = re.sub(r"\x1b\[[\d;]*m", "", raw[:8192]).lstrip("> ")
        if heading := _heading(line) or (None if keys else _sweep_without_heading(line)):
            (split, keys), table = heading, table + 1
        cells = _cells(line, split) if keys else []
        if _is_data(keys, cells, fenced=split == "|" and line.startswith("|")):
            while len(cells) > len(keys) and not cells[-1]:
                cells.pop()
            needed = max(i for i, key in enumerate(keys) if key.startswith(("speed_", "avg_ts")))
            if not needed < len(cells) <= len(keys):
                raise BadInput(
                    f"{name}, line {number}, has {len(cells)} cells under {len(keys)} headings. "
                    "Paste it again, or delete that line."
                )
            yield TableRow(number, table, dict(zip(keys, cells, strict=False)))


def _sweep_without_heading(line: str) -> tuple[str, list[str]] | None:
    for split in _SEPARATORS[:2]:
        cells = _cells(line, split)
        if len(cells) == len(_SWEEP_COLUMNS) and all(map(_NUMBER.fullmatch, cells)):
            return split, list(_SWEEP_COLUMNS)
    return None


def _is_data(keys: list[str], cells: list[str], fenced: bool) -> bool:
    if "n_kv" in keys:
        filled = [cell for cell in cells if cell]
        return len(filled) >= 2 and all(map(_NUMBER.fullmatch, filled[:2]))
    if "test" in keys and any(re.match(r"(pp|tg) ?\d", cell) for cell in cells):
        return fenced or len(cells) > keys.index("test")
    return "n_gen" in keys and len(cells) > len(keys) // 2 and any(map(_NUMBER.fullmatch, cells))
