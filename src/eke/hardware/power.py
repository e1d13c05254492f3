"""Settings that hold the CPU below its speed."""

import platform
import re
from pathlib import Path

from eke.hardware.commands import content, output

_SAVERS = ("a1841308-3541-4fab-bc81-f71556f20b4a", "961cc777-2547-4f9d-8174-7d86181b8a7a")
_SCALING = ("intel_pstate", "amd-pstate-epp", "amd_pstate_epp")  # whose "powersave" still speeds up
_CAPPED = 0.8


def power_limits(root: Path = Path("/")) -> list[tuple[str, str]] | None:
    """Lists each limit with how to lift it, or returns None if the system does not show them."""
    system = platform.system()
    if system == "Windows":
        scheme = output(["powercfg", "/getactivescheme"]).lower()
        found = [("the power plan is Power saver", "powercfg /setactive SCHEME_BALANCED")]
        return found * any(saver in scheme for saver in _SAVERS) if scheme else None
    if system == "Darwin":
        settings = output(["pmset", "-g"])
        found = [("Low Power Mode is on", "sudo pmset -a lowpowermode 0")]
        return found * bool(re.search(r"powermode +1", settings)) if settings else None
    return _linux(root)


def _linux(root: Path) -> list[tuple[str, str]] | None:
    cpus = root / "sys/devices/system/cpu"

    def read(name: str) -> str:
        return content(cpus / "cpu0/cpufreq" / name)

    if not (governor := read("scaling_governor")):
        return None
    allowed, able = (int(read(f"{name}_max_freq") or 0) for name in ("scaling", "cpuinfo"))
    profile = content(root / "sys/firmware/acpi/platform_profile")
    lift = "powerprofilesctl set performance"
    checks = [
        (
            governor == "powersave" and read("scaling_driver") not in _SCALING,
            "the powersave governor keeps the lowest clock",
            "sudo cpupower frequency-set -g performance",
        ),
        (read("energy_performance_preference") == "power", "it is told to save energy", lift),
        (profile in ("low-power", "quiet", "cool"), f"the platform's profile is {profile}", lift),
        (
            content(cpus / "intel_pstate/no_turbo") == "1"
            or content(cpus / "cpufreq/boost") == "0",
            "turbo is off",
            "turning it on in the firmware or the power tool",
        ),
        (
            0 < allowed < _CAPPED * able,
            f"its clock is capped at {allowed // 1000} of {able // 1000} MHz",
            f"sudo cpupower frequency-set -u {able // 1000}MHz",
        ),
    ]
    return [(what, fix) for applies, what, fix in checks if applies]
