"""Asks the system's own short programs."""

import contextlib
import subprocess
from collections.abc import Sequence
from pathlib import Path


def output(argv: Sequence[str | Path], seconds: float = 20) -> str:
    """Returns what a program prints, or nothing if it is missing, fails or takes too long."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            argv, capture_output=True, stdin=subprocess.DEVNULL, timeout=seconds, check=True
        )
        return done.stdout.decode(errors="replace")
    return ""


def content(path: Path) -> str:
    """Reads a file in /sys or /proc, or returns nothing if it is missing or private."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
