"""Saves and restores slot 0 within one run: the way back for models that cannot roll back.

Follow a restore only with a prompt that is longer than the restored tokens. The very same tokens
abort some builds on hybrid models, and the reuse shows only in that next reply's counts.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from eke.engine.server import TIME_LIMIT, Server
from eke.files import data_dir


@contextlib.contextmanager
def snapshot_folder() -> Iterator[Path]:
    """A private folder for one run. Those of killed runs, gigabytes each, are cleared first."""
    root = data_dir("cache", "snapshots")
    for folder in root.iterdir():
        owner = folder.name.partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        prefix=f"{os.getpid()}-", dir=root, ignore_cleanup_errors=True
    ) as path:
        yield Path(path)


def save(server: Server, name: str, limit: float = TIME_LIMIT) -> None:
    server.post("/slots/0?action=save", {"filename": name}, limit)


def restore(server: Server, name: str, any_token: int, limit: float = TIME_LIMIT) -> None:
    """Raises Refused for a snapshot with other cache types or another layout."""
    # Checkpoints of the previous prompt would survive the restore and corrupt hybrid models.
    server.complete([any_token], 1, limit, cache_prompt=False)
    server.post("/slots/0?action=restore", {"filename": name}, limit)
