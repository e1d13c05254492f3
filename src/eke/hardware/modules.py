"""Reads the firmware's list of memory modules. Virtual machines and Macs have no useful one."""

import contextlib
import json
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from eke.hardware.commands import content, output

_KINDS = {24: "DDR3", 26: "DDR4", 34: "DDR5", 29: "LPDDR3", 30: "LPDDR4", 35: "LPDDR5"}  # SMBIOS's
_WINDOWS = (
    "ConvertTo-Json @(Get-CimInstance Win32_PhysicalMemory | Select-Object Capacity, Speed, "
    "ConfiguredClockSpeed, SMBIOSMemoryType, DeviceLocator, BankLabel)"
)


@dataclass(frozen=True)
class Module:
    size: int
    kind: str
    speed: int  # as it runs, in MT/s
    rated: int
    place: str

    @property
    def channel(self) -> str | None:
        """Reads the channel's name. Boards write it in many ways, and some not at all."""
        named = re.findall(
            r"(?:controller|channel|node|cpu|\bp)[ _-]?(\d+|[a-l]\b)", self.place.lower()
        )
        lettered = re.search(r"dimm[ _-]?([a-l])\d|_([a-l])\d\b", self.place.lower())
        if "channel" in self.place.lower():
            return " ".join(named)
        return " ".join([*named, lettered[1] or lettered[2]]) if lettered else None


def channels(modules: Sequence[Module]) -> int | None:
    """Counts the channels in use, or returns None if the modules' names do not say."""
    names = {module.channel for module in modules}
    return 1 if len(modules) == 1 else None if None in names else len(names)


def memory_modules(root: Path = Path("/")) -> list[Module]:
    if platform.system() == "Windows":
        found = _from_windows(output(["powershell", "-NoProfile", "-Command", _WINDOWS]))
    else:  # udev's copy is readable by all, and dmidecode needs root
        found = _from_udev(content(root / "run/udev/data/+dmi:id"))
        found = found or _from_dmidecode(output(["dmidecode", "--type", "17"]))
    return [module for module in found if module.size and module.speed]


def _module(size: int, facts: Mapping[str, object], *keys: str) -> Module:
    kind, running, rated, *places = (str(facts.get(key) or "") for key in keys)
    speeds = [int(found[0]) if (found := re.match(r"\d+", s)) else 0 for s in (running, rated)]
    return Module(size, kind, speeds[0] or speeds[1], speeds[1], " ".join(places).strip())


def _from_udev(text: str) -> list[Module]:
    devices: dict[str, dict[str, str]] = {}
    for number, key, value in re.findall(r"^E: ?MEMORY_DEVICE_(\d+)_(\w+)=(.*)", text, re.M):
        devices.setdefault(number, {})[key] = value
    keys = "TYPE", "CONFIGURED_SPEED_MTS", "SPEED_MTS", "BANK_LOCATOR", "LOCATOR"
    return [
        _module(int(d["SIZE"]), d, *keys) for d in devices.values() if d.get("SIZE", "").isdigit()
    ]


def _from_dmidecode(text: str) -> list[Module]:
    found, keys = [], ("Type", "Configured Memory Speed", "Speed", "Bank Locator", "Locator")
    for block in text.split("Memory Device\n")[1:]:
        facts = dict(re.findall(r"^\t([\w ]+): (.*)", block, re.M))
        if size := re.match(r"(\d+) ([MG])", facts.get("Size", "")):
            found.append(_module(int(size[1]) << (20 if size[2] == "M" else 30), facts, *keys))
    return found


def _from_windows(text: str) -> list[Module]:
    keys = "kind", "ConfiguredClockSpeed", "Speed", "BankLabel", "DeviceLocator"
    with contextlib.suppress(ValueError, TypeError, LookupError):
        return [
            _module(
                int(row["Capacity"]), row | {"kind": _KINDS.get(row["SMBIOSMemoryType"])}, *keys
            )
            for row in json.loads(text)
        ]
    return []
