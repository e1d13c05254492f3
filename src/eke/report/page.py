"""One run as a self-contained HTML page."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from eke.engine import Command
from eke.files import replacing
from eke.report import charts, summary
from eke.report.readings import readings
from eke.report.sources import curves_of
from eke.store import Run
from eke.store.records import Entry


def write_page(path: Path, run: Run, entries: Sequence[Entry] = ()) -> None:
    """`run` has a result, and `entries` are its trials."""
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.filters["data"] = lambda svg: (
        f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    )
    source = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    page = templates.from_string(source).render(_contents(run, entries))
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")


def _contents(run: Run, entries: Sequence[Entry]) -> dict[str, Any]:
    result, seen = run.result or {}, readings(run, entries)
    command = Command(result["command"], result["env"])
    contents = {
        "run": run,
        "findings": result["findings"],
        "command": command.shell(powershell=run.machine.get("system") == "Windows"),
        "machine": _machine(run),
        "depth_chart": charts.depths(curves_of(run)),
        "state_chart": seen and charts.readings(seen),
        "state": _ranges(seen),
    }
    if run.kind != "tune":
        return contents | {"rows": _sweep_rows(result)}
    rooms = result["best"].get("memory")
    return contents | {
        "result": result,
        "turn": summary.turn(result["workload"]),
        "headline": summary.headline(result),
        "sides": summary.sides(result),
        "ladder": summary.ladder(result),
        "ladder_chart": charts.ladder(result),
        "not_taken": summary.not_taken(result),
        "memory": summary.memory(result["best"]),
        "memory_chart": rooms and charts.memory(rooms),
    }


def _machine(run: Run) -> list[tuple[str, str]]:
    machine = run.machine
    facts = [
        ("CPU", "{cpu}, {cores} cores, {threads} threads".format_map(machine)),
        ("RAM", f"{machine['ram_bytes'] / 2**30:.1f} GiB"),
    ]
    for gpu in machine["gpus"]:
        driver = f", driver {gpu['driver']}" if gpu.get("driver") else ""
        facts.append(("GPU", f"{gpu['name']}, {gpu['memory_bytes'] / 2**30:.1f} GiB{driver}"))
    if devices := run.stamp.get("devices"):
        facts.append(("devices", "; ".join(devices)))
    return [*facts, ("system", machine["system"]), ("engine", run.stamp["engine_path"])]


def _ranges(seen: Sequence[Any]) -> summary.Table:
    rows = [["measured", "lowest", "highest"]]
    for reading in seen:
        values = [value for _, value in reading.values]
        rows.append(
            [
                reading.title,
                *(f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in (min(values), max(values))),
            ]
        )
    return rows


def _sweep_rows(result: summary.Result) -> summary.Table:
    rows = [["depth", "prefill t/s", "95% interval", "decode t/s", "95% interval"]]
    for row in result["rows"]:
        rows.append([str(row["n_kv"])])
        for key in ("speed_pp", "speed_tg"):
            span = row[f"{key}_interval"]
            rows[-1] += [f"{row[key]:.1f}", "{:.1f} to {:.1f}".format(*span) if span else ""]
    return rows
