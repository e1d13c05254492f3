"""Measures the memory and CPU time of a process together with its descendants."""

import contextlib
import time
from dataclasses import dataclass

import psutil

from eke.hardware.gpu import nvidia_free_bytes
from eke.hardware.memory import ram


def process_tree(pid: int) -> list[psutil.Process]:
    """Lists a process and its descendants, or nothing once it has gone."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def resident_bytes(pid: int) -> int | None:
    """Adds up the resident memory of a process tree, mapped files included."""
    with contextlib.suppress(psutil.Error):
        return sum(member.memory_info().rss for member in process_tree(pid)) or None
    return None


def activity(pid: int) -> tuple[float, int]:
    """Returns seconds of CPU time, and bytes moved to and from disks."""
    seconds, moved = 0.0, 0
    for member in process_tree(pid):
        with contextlib.suppress(psutil.Error, OSError, ValueError):
            seconds += sum(member.cpu_times()[:2])
            if hasattr(member, "io_counters"):  # macOS has none
                moved += sum(member.io_counters()[2:4])
    return seconds, moved


@dataclass(frozen=True)
class MemoryReading:
    time: float  # since 1970
    engine_bytes: int  # resident, with the mapped files
    free_bytes: int  # of RAM
    gpu_free_bytes: tuple[int, ...]  # on each NVIDIA card


def read_memory(pid: int) -> MemoryReading | None:
    used = resident_bytes(pid)
    return MemoryReading(time.time(), used, ram()[1], nvidia_free_bytes()) if used else None


class Peak:
    """Tracks peak memory from before a process starts. Backends never shrink, so few looks do."""

    def __init__(self) -> None:
        self._free_before = nvidia_free_bytes()
        self.ram = 0  # resident, with the mapped files
        self.cards = [0] * len(self._free_before)  # in the order of `nvidia_gpus`

    def look(self, pid: int) -> None:
        if now := read_memory(pid):
            readings = zip(self.cards, self._free_before, now.gpu_free_bytes, strict=False)
            self.cards = [max(peak, before - free) for peak, before, free in readings]
            self.ram = max(self.ram, now.engine_bytes)
