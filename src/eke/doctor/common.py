"""What every check may need."""

from collections.abc import Iterable
from pathlib import Path

from eke.engine import Engine, list_engines, open_engine
from eke.findings import Finding
from eke.hardware import Machine
from eke.progress import Progress

BUILD = "Run eke engine build."


def unchecked(what: str, why: str, advice: str = "") -> Finding:
    """`what` is the id of the finding that the check would have made."""
    return Finding(f"{what}-unchecked", "info", f"Not checked: {why}.", advice)


def present_engine(path: Path | None, machine: Machine, progress: Progress) -> Engine | None:
    """Unlike other commands, doctor installs none."""
    return open_engine(path, machine, progress) if path or list_engines() else None


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    order = ("error", "warning", "info")
    return sorted(findings, key=lambda f: (order.index(f.severity), f.id.endswith("-unchecked")))
