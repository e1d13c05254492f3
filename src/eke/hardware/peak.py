"""The most memory that a process has been seen to hold."""

import contextlib

import psutil

from eke.hardware.gpu import nvidia_free_bytes


def family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def resident_bytes(pid: int) -> int:
    """Of it and its descendants, with their mapped files."""
    return sum(member.memory_info().rss for member in family(pid))


class Peak:
    """Make it before the process starts. Backends keep what they take, so few looks are enough."""

    def __init__(self) -> None:
        self._free_before = nvidia_free_bytes()
        self.ram = 0  # resident, with the mapped files
        self.cards = [0] * len(self._free_before)  # in the order of `nvidia_gpus`

    def look(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self.ram = max(self.ram, resident_bytes(pid))
        if self.cards:
            readings = zip(self.cards, self._free_before, nvidia_free_bytes(), strict=False)
            self.cards = [max(peak, before - now) for peak, before, now in readings]
