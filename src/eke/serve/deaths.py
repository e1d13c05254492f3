"""The record that each death of the engine leaves."""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from eke.engine import Server, diagnosis, exits, logs, server_command
from eke.errors import EkeError
from eke.files import data_dir, replacing
from eke.findings import Finding
from eke.hardware.gpu import nvidia_free_bytes
from eke.hardware.memory import ram
from eke.hardware.peak import resident_bytes
from eke.hardware.sizes import MIB
from eke.logrules import Scan

VERSION = 1
_LAST_LINES = 60
_NOTHING_LEFT = 200 * MIB


@dataclass(frozen=True)
class Reading:
    time: float  # since 1970
    engine_bytes: int  # resident, with the mapped files
    free_bytes: int  # of RAM
    gpu_free_bytes: tuple[int, ...]  # on each NVIDIA card


def read_memory(pid: int) -> Reading | None:
    with contextlib.suppress(psutil.Error):
        if used := resident_bytes(pid):
            return Reading(time.time(), used, ram()[1], nvidia_free_bytes())
    return None


@dataclass(frozen=True, kw_only=True)
class Death:
    version: int = VERSION
    time: str
    summary: str
    exit_code: int
    signal: str | None
    hung: bool
    loaded: bool
    out_of_memory: bool
    seconds_alive: float
    model: str
    command: Sequence[str]
    requests: Sequence[dict[str, Any]]  # those under way, by size
    memory: Sequence[Reading]
    system: Sequence[str]
    log: str
    last_lines: Sequence[str]
    findings: Sequence[Finding] = ()  # as eke doctor --log would give them


def examine(
    server: Server,
    *,
    loaded: bool,
    hang: str | None,
    seconds_alive: float,
    requests: Sequence[dict[str, Any]],
    memory: Sequence[Reading],
    system: Sequence[str],
) -> Death:
    """Of a server that has ended. `hang` is why eke killed it, if it did."""
    code, lines = server.process.exit_code or 0, server.process.log().splitlines()[-_LAST_LINES:]
    # A failed request of long ago leaves an error in the log too.
    cause = logs.cause("\n".join(lines[-40:]), vague=not loaded)
    found = diagnosis.scan_text("\n".join([*lines[-40:], *system]))
    starved = not hang and _starved(code, cause, memory, found)
    if not hang and (starved or exits.signal_name(code) != "SIGKILL"):
        found = diagnosis.scan_text("\n".join([*lines[-40:], *system, exits.describe_exit(code)]))
    parts = [f"llama.cpp {exits.describe_exit(code)}", "" if loaded else " while loading"]
    parts += [f" ({why})" if (why := exits.meaning(code)) else ""]
    parts += [f": {cause}" if cause != logs.NO_CAUSE else "", ". It ran out of memory" * starved]
    return Death(
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        summary=f"llama.cpp hung, and eke killed it: {hang}." if hang else "".join(parts) + ".",
        exit_code=code,
        signal=exits.signal_name(code),
        hung=bool(hang),
        loaded=loaded,
        out_of_memory=starved,
        seconds_alive=round(seconds_alive, 1),
        model=str(server.model.path),
        command=server_command(server.engine, server.model, server.settings).argv,
        requests=requests,
        memory=memory,
        system=system,
        log=str(server.process.log_path),
        last_lines=lines,
        findings=[f for f in diagnosis.findings_of(found) if f.severity == "error"],
    )


def _starved(code: int, cause: str, memory: Sequence[Reading], found: Scan) -> bool:
    """A kill or a bare abort counts only with evidence, or with the memory nearly gone before."""
    coded = diagnosis.scan_text(exits.describe_exit(code))
    if any(hit.rule.memory for hit in (*found.hits, *coded.hits)):
        return True
    free = [min(r.free_bytes, *r.gpu_free_bytes, _NOTHING_LEFT) for r in memory[-3:]]
    silent = cause == logs.NO_CAUSE and (exits.signal_name(code) == "SIGKILL" or code == 0xC0000409)
    return silent and min(free, default=_NOTHING_LEFT) < _NOTHING_LEFT


def keep(death: Death) -> Path | None:
    """None if the disk would not take it."""
    name = f"{re.sub('[^0-9T]', '', death.time)[:18]}-{uuid.uuid4().hex[:6]}.json"
    with contextlib.suppress(OSError, EkeError):
        with replacing(path := data_dir("crashes") / name) as partial:
            partial.chmod(0o600)
            partial.write_text(json.dumps(asdict(death), indent=1), encoding="utf-8")
        return path
    return None


def recent(model: Path, count: int) -> list[dict[str, Any]]:
    """This model's last records, the oldest first."""
    found: list[dict[str, Any]] = []
    for path in sorted(data_dir("crashes").glob("*.json"))[-10 * count :]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if (record := json.loads(path.read_bytes()))["model"] == str(model):
                found.append(brief(record, path))
    return found[-count:]


def brief(record: dict[str, Any], path: Path | None) -> dict[str, Any]:
    more = {"record": path and str(path), "findings": record.get("findings", [])}
    kept = ("time", "summary", "requests", "system")
    return {key: record[key] for key in kept} | more
