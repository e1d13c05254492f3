"""Lists the programs of llama.cpp that are running now, whoever started them."""

import contextlib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from eke.hardware.commands import content
from eke.settings import ENGINE_FLAGS

PROGRAM = re.compile(r"llama-(server|cli|completion|bench)(\.exe)?")


@dataclass(frozen=True)
class Running:
    pid: int
    name: str
    threads: int | None  # if its command line says
    swapped_bytes: int  # 0 where the system does not say


def running_engines() -> list[Running]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if PROGRAM.fullmatch(name := process.name()):
                words = process.cmdline()
                pairs = itertools.pairwise(words)
                counts = [
                    int(n) for flag, n in pairs if flag in ENGINE_FLAGS["threads"] and n.isdecimal()
                ]
                swap = re.search(r"VmSwap:\s+(\d+)", content(Path(f"/proc/{process.pid}/status")))
                threads = counts[-1] if counts else None
                found.append(Running(process.pid, name, threads, int(swap[1]) << 10 if swap else 0))
    return found
