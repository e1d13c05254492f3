"""Reads how much RAM this process may use, inside a container too."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

# The files of a limit and of its use, and the statistics of what the kernel can reclaim.
_VERSION_2 = ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)")
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)")

_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def ram(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> tuple[int, int]:
    """Returns the total RAM and what is available now, in bytes. Swap is not counted."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for folder in groups(cgroup, membership):
        for limit_file, use_file, reclaimable in (_VERSION_2, _VERSION_1):
            with contextlib.suppress(OSError, ValueError):  # no such file, or the limit "max"
                limit = int((folder / limit_file).read_text())
                total, available = min(total, limit), min(available, limit)
                cached = re.findall(reclaimable, (folder / "memory.stat").read_text(), re.MULTILINE)
                used = int((folder / use_file).read_text()) - sum(map(int, cached))
                available = min(available, max(0, limit - used))
    return total, available


def groups(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> Iterator[Path]:
    """Lists this process's memory cgroups and their ancestors, each of which may set a limit."""
    yield from (cgroup, cgroup / "memory")
    with contextlib.suppress(OSError):
        for kind, path in re.findall(r"^\d+:(memory|):/(.+)", membership.read_text(), re.MULTILINE):
            yield from (cgroup / kind / part for part in (Path(path), *Path(path).parents))
