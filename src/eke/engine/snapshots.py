"""Saves and restores a slot, unchecked. Files that another server may have written go through
`snapshot_store`.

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

import psutil
from filelock import FileLock, Timeout

from eke.engine.server import TIME_LIMIT, Server
from eke.files import data_dir
from eke.settings import MAX_CONTEXT


def orphaned(path: Path) -> bool:
    """Whether its name begins with the id of a process that has gone."""
    owner = path.name.partition("-")[0]
    return owner.isdecimal() and not psutil.pid_exists(int(owner))


@contextlib.contextmanager
def snapshot_folder() -> Iterator[Path]:
    """A private folder for one run. Those of killed runs, gigabytes each, are cleared first."""
    root = data_dir("cache", "snapshots")
    for folder in filter(orphaned, root.iterdir()):
        shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        prefix=f"{os.getpid()}-", dir=root, ignore_cleanup_errors=True
    ) as path:
        yield Path(path)


@contextlib.contextmanager
def lasting_folder(key: str) -> Iterator[Path | None]:
    """A folder that stays if the run is cut short, until one with another key begins.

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
            for partial in folder.glob("*.partial"):
                partial.unlink()
        yield folder
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def save(server: Server, name: str, limit: float = TIME_LIMIT) -> None:
    server.post("/slots/0?action=save", {"filename": name}, limit)


def restore(
    server: Server, name: str, any_token: int, limit: float = TIME_LIMIT, slot: int = 0
) -> None:
    """Raises Refused for a snapshot with other cache types or another layout."""
    # Checkpoints of the previous prompt would survive the restore and corrupt hybrid models.
    server.complete([any_token], 1, limit, cache_prompt=False, id_slot=slot)
    server.post(f"/slots/{slot}?action=restore", {"filename": name}, limit)


def empty(server: Server, slot: int, limit: float = TIME_LIMIT) -> None:
    server.complete([0], 1, limit, cache_prompt=False, id_slot=slot)
    server.post(f"/slots/{slot}?action=erase", {}, limit)


def saved_tokens(state: Path) -> "array[int]":
    """Those at the head of a saved slot. Raises ValueError if there is no such list."""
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
