"""The processor: its name, its vector instructions and how much of it this process may use."""

import contextlib
import importlib
import math
import platform
import sys
from pathlib import Path

import psutil

# numpy's names for what speeds up llama.cpp, and the usual ones.
_INSTRUCTIONS = {
    "AVX": "AVX",
    "AVX2": "AVX2",
    "F16C": "F16C",
    "FMA3": "FMA",
    "AVX512F": "AVX512",
    "ASIMD": "NEON",
    "ASIMDDP": "DOTPROD",
}


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def instructions() -> tuple[str, ...]:
    """numpy asks the CPU and the operating system on every platform, so this takes its answer."""
    found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return tuple(name for key, name in _INSTRUCTIONS.items() if found.get(key))


def usable_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Logical CPUs, less those that affinity or a container's quota withholds."""
    count = psutil.cpu_count() or 1
    if sys.platform == "linux" or sys.platform == "win32":
        count = len(psutil.Process().cpu_affinity())
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or the quota "max"
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count
