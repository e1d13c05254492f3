"""Snapshots of conversations, found by the tokens that they begin with.

A dense model can go back to any point of a snapshot. A windowed or hybrid one can only go on from
its end, and some builds abort unless there is at least one more token.
"""

import contextlib
import json
import os
import shutil
import threading
import uuid
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eke.engine.client.prompts import common_prefix
from eke.engine.client.server import NO_LIMIT, Refused, Server
from eke.engine.snapshots import slot_files
from eke.engine.snapshots.store import MAX_BYTES, VERSION, SnapshotStore, layout, name_of
from eke.files import data_dir

MAX_SNAPSHOTS = 512  # for one model and layout; their tokens are kept in RAM
_CLEARED = "cleared"


def cache_folder() -> Path:
    return data_dir("cache", "prompts")


def listed(folder: Path | None = None) -> list[dict[str, Any]]:
    """Lists the manifests, each with the time when it was last `used`, the latest first."""
    return sorted(_manifests(folder or cache_folder()), key=lambda found: -found["used"])


def sizes() -> list[int]:
    """Lists the snapshots' sizes, without reading their manifests."""
    found = []
    for state in cache_folder().glob("*.state"):
        with contextlib.suppress(OSError):  # it has just been removed
            found.append(state.stat().st_size)
    return found


def _manifests(folder: Path) -> Iterator[dict[str, Any]]:
    for state in folder.glob("*.state"):
        with contextlib.suppress(OSError):
            found = {
                "key": state.stem,
                "bytes": state.stat().st_size,
                "used": state.stat().st_mtime,
            }
            stated = {}
            with contextlib.suppress(OSError, ValueError, TypeError):
                stated = dict(json.loads(state.with_suffix(".json").read_bytes()))
            yield stated | found


def clear(folder: Path | None = None) -> list[dict[str, Any]]:
    """Removes every snapshot, and returns what they were. Running servers empty their slots."""
    found = listed(folder := folder or cache_folder())
    for path in (*folder.glob("*.state"), *folder.glob("*.json"), *folder.glob("*.partial")):
        path.unlink(missing_ok=True)
    (folder / _CLEARED).write_text(uuid.uuid4().hex)
    return found


@dataclass(frozen=True)
class Snapshot:
    name: str
    tokens: "array[int]"
    size: int  # in bytes
    stable: int  # the tokens before any reply, which a later prompt may spell differently
    shared: bool  # it ends with a system prompt, so that other conversations want it


class PromptCache:
    """Indexes the snapshots that one server can use, in its `snapshots` folder."""

    def __init__(self, server: Server, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self.server, self.store = server, SnapshotStore(folder, max_bytes)
        self._lock = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        """Call it again when the adapters' scales change."""
        scales = [(a["path"], a["scale"]) for a in self.server.get("/lora-adapters", NO_LIMIT)]
        self._layout = name_of(f"{layout(self.server)} {scales}", ())
        self._known: dict[str, Snapshot] = {}
        for found in reversed(listed(self.store.folder)):
            if (found.get("version"), found.get("layout")) == (VERSION, self._layout):
                name = found["key"]
                with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                    tokens = slot_files.saved_tokens(self.store.folder / f"{name}.state")
                    if name == name_of(self._layout, tokens):
                        facts = found["bytes"], int(found["stable"]), bool(found["shared"])
                        self._known[name] = Snapshot(name, tokens, *facts)
                if name not in self._known:
                    self.store.remove(name)

    def clearing(self) -> int:
        """Returns a number that changes whenever the cache is cleared."""
        with contextlib.suppress(OSError):
            return (self.store.folder / _CLEARED).stat().st_mtime_ns
        return 0

    def usable(self, prompt: "array[int]") -> Iterator[tuple[int, Snapshot]]:
        """Yields each usable snapshot with the tokens that it would spare, the most first."""
        with self._lock:
            found = [(common_prefix(s.tokens, prompt), s) for s in self._known.values()]
        if not self.server.rewinds:
            found = [(n, s) for n, s in found if n == len(s.tokens) < len(prompt)]
        for count, snapshot in sorted(found, key=lambda pair: (-pair[0], pair[1].size)):
            if count and (self.store.folder / f"{snapshot.name}.state").exists():
                yield count, snapshot

    def restore(self, snapshot: Snapshot, slot: int) -> bool:
        """Removes a damaged snapshot. One that the engine refuses is kept for its next start."""
        with self._lock:
            self._known.pop(snapshot.name, None)
        with contextlib.suppress(Refused):  # as when other slots fill a unified cache
            if self.store.load(self.server, snapshot.name, snapshot.tokens[0], NO_LIMIT, slot):
                with self._lock:
                    self._known[snapshot.name] = snapshot
                return True
        return False

    def has_room(self, size: float) -> bool:
        with contextlib.suppress(OSError):
            return size <= min(self.store.max_bytes, shutil.disk_usage(self.store.folder).free)
        return False

    def save(self, slot: int, stable: int, shared: bool = False) -> Snapshot | None:
        """Saves a slot under the tokens that the file lists, whatever it was thought to hold."""
        clearing = self.clearing()
        with self.store.written(self.server, slot, NO_LIMIT) as found:
            try:
                if not found or len(tokens := slot_files.saved_tokens(found[0])) != found[1]:
                    return None
                size = found[0].stat().st_size
            except (OSError, ValueError):
                return None
            new = Snapshot(name_of(self._layout, tokens), tokens, size, stable, shared)
            facts = {"layout": self._layout, "tokens": len(tokens), "stable": stable}
            model = os.fsencode(self.server.model.path.name).decode(errors="replace")
            if clearing != self.clearing() or not self.store.keep(
                found[0], new.name, **facts, shared=shared, model=model
            ):
                return None
        with self._lock:
            self._known.pop(new.name, None)
            for old in self._superseded(new):
                self.store.remove(self._known.pop(old.name).name)
            self._known[new.name] = new
        return new

    def _superseded(self, new: Snapshot) -> list[Snapshot]:
        """Lists the snapshots to drop. Without rewinding, the one before is kept for edits."""
        known = list(self._known.values())
        earlier = [s for s in known if common_prefix(s.tokens, new.tokens) >= s.stable]
        if not self.server.rewinds:
            own = (s for s in earlier if not s.shared and len(s.tokens) < len(new.tokens))
            earlier = sorted(own, key=lambda s: len(s.tokens))[:-1]
        return earlier or known[: max(0, len(known) + 1 - MAX_SNAPSHOTS)]
