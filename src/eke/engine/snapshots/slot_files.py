"""Saves and restores a slot, unchecked. Files that another server may have written go through
`store`.

Follow a restore only with a prompt that is longer than the restored tokens. The very same tokens
abort some builds on hybrid models, and the reuse shows only in that next reply's counts.
"""

import contextlib
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from eke.engine.client.server import TIME_LIMIT, Server
from eke.files import data_dir
from eke.settings import MAX_CONTEXT


def remove_orphans(folder: Path) -> None:
    """Removes what killed processes left there. Such a name begins with its owner's id."""
    for path in folder.glob("[0-9]*-*"):
        owner = path.name.partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            with contextlib.suppress(OSError):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


@contextlib.contextmanager
def snapshot_folder() -> Iterator[Path]:
    """Yields a private folder for one run, after removing those that killed runs left."""
    remove_orphans(root := data_dir("cache", "snapshots"))
    with tempfile.TemporaryDirectory(
        prefix=f"{os.getpid()}-", dir=root, ignore_cleanup_errors=True
    ) as path:
        yield Path(path)


@contextlib.contextmanager
def lasting_folder(key: str) -> Iterator[Path | None]:
    """Yields a folder that stays if the run is cut short, until a run with another key begins.

    It is None while another run holds that key.
    """
    root = data_dir("cache", "resume")
    for other in root.iterdir():
        if other.is_dir() and other.name != key:
            with contextlib.suppress(Timeout), FileLock(root / f"{other.name}.lock", timeout=0):
                shutil.rmtree(other, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        folder: Path | None = root / key
        try:
            stack.enter_context(FileLock(root / f"{key}.lock", timeout=0))
        except Timeout:
            folder = None
        if folder:
            folder.mkdir(exist_ok=True)
        yield folder
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def save(server: Server, name: str, limit: float = TIME_LIMIT, slot: int = 0) -> Any:
    return server.post(f"/slots/{slot}?action=save", {"filename": name}, limit)


def restore(
    server: Server, name: str, any_token: int, limit: float = TIME_LIMIT, slot: int = 0
) -> None:
    """Raises Refused for a snapshot with other cache types or another layout."""
    _overwrite(server, slot, "restore", {"filename": name}, any_token, limit)


def empty(server: Server, slot: int, limit: float = TIME_LIMIT) -> None:
    _overwrite(server, slot, "erase", {}, 0, limit)


def _overwrite(server: Server, slot: int, action: str, body: Any, token: int, limit: float) -> None:
    # Checkpoints of the previous prompt would survive the action and corrupt hybrid models.
    server.complete([token], 1, limit, cache_prompt=False, id_slot=slot)
    server.post(f"/slots/{slot}?action={action}", body, limit)


def saved_tokens(state: Path) -> "array[int]":
    """Reads the tokens at the head of a saved slot, or raises ValueError if it has none."""
    words = array("i")
    with state.open("rb") as file, contextlib.suppress(EOFError):
        words.fromfile(file, 3)  # the magic number, the version and a count
        words.fromfile(file, max(0, min(words[2], MAX_CONTEXT)))
        tokens = words[3:]
        if tokens[:2].tolist() == [-1, 1] and len(tokens) > 2:  # newer builds add a header
            tokens = tokens[3 : 3 + tokens[2]]
        if tokens and min(tokens) >= 0:
            return tokens
    raise ValueError("not a saved slot of text")
