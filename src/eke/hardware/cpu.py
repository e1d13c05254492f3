"""Reads the CPU's name, its vector instructions and how much of it this process may use."""

import contextlib
import importlib
import math
import platform
import sys
from pathlib import Path

import psutil

# What speeds up llama.cpp: its own name for each, then Linux's and numpy's.
_INSTRUCTIONS = {
    "AVX": ("avx", "AVX"),
    "AVX2": ("avx2", "AVX2"),
    "F16C": ("f16c", "F16C"),
    "FMA": ("fma", "FMA3"),
    "AVX512": ("avx512f", "AVX512F"),
    "NEON": ("asimd", "ASIMD"),
    "DOTPROD": ("asimddp", "ASIMDDP"),
}


def _cpuinfo(*keys: str) -> str | None:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        return next((x.partition(":")[2].strip() for x in lines if x.startswith(keys)), None)
    return None


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def instructions() -> tuple[str, ...]:
    """numpy asks the CPU on every platform, but is slow to import, so Linux is asked first."""
    if flags := _cpuinfo("flags", "Features"):
        return tuple(name for name, (flag, _) in _INSTRUCTIONS.items() if flag in flags.split())
    found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return tuple(name for name, (_, key) in _INSTRUCTIONS.items() if found.get(key))


def usable_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Counts the logical CPUs that affinity and a container's quota allow."""
    count = psutil.cpu_count() or 1
    if sys.platform == "linux" or sys.platform == "win32":
        count = len(psutil.Process().cpu_affinity())
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or the quota "max"
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count
