"""Which of conda-forge's CUDA builds can drive the cards in this machine."""

import mmap
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from eke.hardware import Gpu

Release = tuple[int, int]
_TURING = (7, 5)


def release_of(build: str) -> Release | None:
    """The CUDA release in a build string: (12, 9) for cuda129_heccb243_0."""
    match = re.match(r"cuda(\d\d)(\d)", build)
    return (int(match[1]), int(match[2])) if match else None


def releases_to_try(offered: Iterable[Release], gpus: Sequence[Gpu]) -> list[Release]:
    """Best first. A driver runs later releases of its own major version, though not their PTX."""
    driver = min(gpu.driver_cuda for gpu in gpus)
    # CUDA 13 dropped Maxwell, Pascal and Volta.
    newest = min(driver[0], 12) if min(gpu.compute for gpu in gpus) < _TURING else driver[0]
    possible = {release for release in offered if release[0] <= newest}
    return sorted(possible, key=lambda release: (release <= driver, release), reverse=True)


def oldest_compute(prefix: Path) -> tuple[int, int] | None:
    """The oldest card that an unpacked build has code for, or None if it does not say.

    The CUDA release is not enough: conda-forge's 12.9 builds have nothing below compute 8.0.
    ggml keeps its architectures as a string for system_info, such as "800,860,890".
    """
    for library in prefix.rglob("*ggml-cuda.*"):
        if library.suffix not in (".so", ".dll"):
            continue
        with library.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if match := re.search(rb"(?<=\0)\d{2,3}0(?:,\d{2,3}0)+(?=\0)", data):
                return divmod(min(map(int, match[0].split(b","))) // 10, 10)
    return None
