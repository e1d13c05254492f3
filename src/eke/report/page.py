"""Writes one run as a self-contained HTML page. page.html.jinja lays it out."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from eke.engine import Command
from eke.files import replacing
from eke.report import charts, summary
from eke.report.readings import Reading, readings
from eke.report.sources import curves_of
from eke.store import Run
from eke.store.records import Entry


def write_page(path: Path, run: Run, entries: Sequence[Entry] = ()) -> None:
    """`run` has a result, and `entries` are its trials."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("eke.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    result, seen = run.result or {}, readings(run, entries)
    command = Command(result["command"], result["env"])
    page = templates.get_template("page.html.jinja").render(
        summary=summary,
        charts=charts,
        run=run,
        result=result,
        command=command.shell(powershell=run.machine.get("system") == "Windows"),
        curves=curves_of(run),
        readings=seen,
        ranges=_ranges(seen),
        sweep_rows=_sweep_rows,
    )
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")


def _ranges(seen: Sequence[Reading]) -> summary.Table:
    rows = [["measured", "lowest", "highest"]]
    for reading in seen:
        values = [value for _, value in reading.values]
        ends = (f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in (min(values), max(values)))
        rows.append([reading.title, *ends])
    return rows


def _sweep_rows(result: summary.Result) -> summary.Table:
    rows = [["depth", "prefill t/s", "95% interval", "decode t/s", "95% interval"]]
    for row in result["rows"]:
        rows.append([str(row["n_kv"])])
        for key in ("speed_pp", "speed_tg"):
            span = row[f"{key}_interval"]
            rows[-1] += [f"{row[key]:.1f}", "{:.1f} to {:.1f}".format(*span) if span else ""]
    return rows
