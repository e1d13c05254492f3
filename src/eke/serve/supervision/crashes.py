"""The record that each crash of the engine leaves."""

import contextlib
import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from eke.engine import Server, server_command
from eke.engine.logs import diagnosis, server_log
from eke.engine.process import exit_codes
from eke.errors import EkeError
from eke.files import data_dir, replacing
from eke.findings import Finding
from eke.hardware.processes import MemoryReading
from eke.hardware.sizes import MIB
from eke.logrules import Scan

VERSION = 1
_LAST_LINES = 60
_NOTHING_LEFT = 200 * MIB


@dataclass(frozen=True, kw_only=True)
class Crash:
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
    memory: Sequence[MemoryReading]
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
    memory: Sequence[MemoryReading],
    system: Sequence[str],
) -> Crash:
    """Of a server that has ended. `hang` is why eke killed it, if it did."""
    code, lines = server.process.exit_code or 0, server.process.log().splitlines()[-_LAST_LINES:]
    # A failed request of long ago leaves an error in the log too.
    cause = server_log.cause("\n".join(lines[-40:]), vague=not loaded)
    found = diagnosis.scan_text("\n".join([*lines[-40:], *system]))
    out_of_memory = not hang and _out_of_memory(code, cause, memory, found)
    if not hang and (out_of_memory or exit_codes.signal_name(code) != "SIGKILL"):
        found = diagnosis.scan_text(
            "\n".join([*lines[-40:], *system, exit_codes.describe_exit(code)])
        )
    parts = [f"llama.cpp {exit_codes.describe_exit(code)}", "" if loaded else " while loading"]
    parts += [f" ({why})" if (why := exit_codes.meaning(code)) else ""]
    parts += [
        f": {cause}" if cause != server_log.NO_CAUSE else "",
        ". It ran out of memory" * out_of_memory,
    ]
    return Crash(
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        summary=f"llama.cpp hung, and eke killed it: {hang}." if hang else "".join(parts) + ".",
        exit_code=code,
        signal=exit_codes.signal_name(code),
        hung=bool(hang),
        loaded=loaded,
        out_of_memory=out_of_memory,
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


def _out_of_memory(code: int, cause: str, memory: Sequence[MemoryReading], found: Scan) -> bool:
    """A kill or a bare abort counts only with evidence, or with the memory nearly gone before."""
    coded = diagnosis.scan_text(exit_codes.describe_exit(code))
    if diagnosis.lacks_memory(found) or diagnosis.lacks_memory(coded):
        return True
    free = [min(r.free_bytes, *r.gpu_free_bytes, _NOTHING_LEFT) for r in memory[-3:]]
    silent = cause == server_log.NO_CAUSE and (
        exit_codes.signal_name(code) == "SIGKILL" or code == 0xC0000409
    )
    return silent and min(free, default=_NOTHING_LEFT) < _NOTHING_LEFT


def keep(crash: Crash) -> Path | None:
    """None if the disk would not take it."""
    name = f"{re.sub('[^0-9T]', '', crash.time)[:18]}-{uuid.uuid4().hex[:6]}.json"
    with contextlib.suppress(OSError, EkeError):
        with replacing(path := data_dir("crashes") / name) as partial:
            partial.chmod(0o600)
            partial.write_text(json.dumps(asdict(crash), indent=1), encoding="utf-8")
        return path
    return None


def recent(model: Path, count: int) -> list[dict[str, Any]]:
    """This model's last records, the oldest first."""
    found: list[dict[str, Any]] = []
    for path in sorted(data_dir("crashes").glob("*.json"))[-10 * count :]:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if (record := json.loads(path.read_bytes()))["model"] == str(model):
                found.append(summary(record, path))
    return found[-count:]


def summary(record: dict[str, Any], path: Path | None) -> dict[str, Any]:
    more = {"record": path and str(path), "findings": record.get("findings", [])}
    kept = ("time", "summary", "requests", "system")
    return {key: record[key] for key in kept} | more
