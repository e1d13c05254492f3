"""Collects what the operating system has recorded about a crash, where that may be read."""

import contextlib
import platform
import re
import time
from collections.abc import Iterable
from pathlib import Path

from eke.hardware.commands import output
from eke.hardware.memory import groups

_GPU_FAULTS = r"NVRM: Xid|amdgpu.*(timeout|fault|reset)|GPU HANG"
_MOST_LINES = 20


def _output(argv: list[str]) -> str:
    return output(argv, seconds=3)


class SystemLog:
    """Collects what the system logs about a crash. Create it when the process starts."""

    def __init__(self, program: str, folders: Iterable[Path] | None = None) -> None:
        self.program, self._since = program, time.monotonic()
        self._folders = list(groups() if folders is None else folders)
        self._kills = self._oom_kills()

    def evidence(self, pid: int) -> list[str]:
        """Returns the relevant lines, each after the name of its source."""
        system = platform.system()
        if system == "Windows":
            return self._event_log()
        return (
            self._crash_reports() if system == "Darwin" else self._cgroup() + self._kernel_log(pid)
        )

    def _oom_kills(self) -> dict[Path, int]:
        counts = {}
        for path in (f / n for f in self._folders for n in ("memory.events", "memory.oom_control")):
            with contextlib.suppress(OSError):
                if found := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
                    counts[path] = int(found[1])
        return counts

    def _cgroup(self) -> list[str]:
        return [
            f"cgroup: {count - self._kills.get(path, 0)} killed, out of memory, in {path.parent}"
            for path, count in self._oom_kills().items()
            if count > self._kills.get(path, 0)
        ]

    def _kernel_log(self, pid: int) -> list[str]:
        journal = ["journalctl", "-kq", "-n", "2000", "-o", "short-monotonic", "--no-pager"]
        about_it = rf"(process |pid=|\[){pid}\b|{_GPU_FAULTS}"
        lines = re.findall(r"^\[ *(\d+)\.\d+\] (.*)", _output(["dmesg"]) or _output(journal), re.M)
        recent = (text for seconds, text in lines if int(seconds) >= self._since - 2)
        return [f"kernel: {text}" for text in recent if re.search(about_it, text)][-_MOST_LINES:]

    def _event_log(self) -> list[str]:
        """Reads the crash, the display driver's faults, and Windows' warning of low memory."""
        time.sleep(1)  # Windows writes them a moment after the death
        recent, lines = "TimeCreated[timediff(@SystemTime) <= 30000]", []
        for channel, providers in (
            ("Application", ["Application Error"]),
            ("System", ["nvlddmkm", "Display", "Microsoft-Windows-Resource-Exhaustion-Detector"]),
        ):
            named = " or ".join(f"@Name='{name}'" for name in providers)
            query = f"/q:*[System[Provider[{named}] and {recent}]]"
            text = _output(["wevtutil", "qe", channel, query, "/f:text", "/rd:true", "/c:3"])
            events = (" ".join(event.split()) for event in re.split(r"Event\[\d+\]:?", text))
            lines += [e for e in events if e and (channel == "System" or self.program in e)]
        return [f"event log: {line[:1500]}" for line in lines]

    def _crash_reports(self) -> list[str]:
        started = time.time() - (time.monotonic() - self._since)
        with contextlib.suppress(OSError):
            reports = (Path.home() / "Library/Logs/DiagnosticReports").glob(f"{self.program}*")
            return [f"crash report: {path}" for path in reports if path.stat().st_mtime >= started]
        return []
