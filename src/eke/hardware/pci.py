"""Lists the graphics cards that Linux sees on the bus, with or without a driver."""

from pathlib import Path

from eke.hardware.commands import content

_MAKERS = {"0x10de": "nvidia", "0x1002": "amd"}
_ARC = ("0x56", "0xe2")  # Intel's other devices are too slow to be worth a build


def card_makers(root: Path = Path("/")) -> set[str]:
    found = set()
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, kind, number = (content(device / name) for name in ("vendor", "class", "device"))
        arc = vendor == "0x8086" and number.startswith(_ARC)
        if kind.startswith("0x03") and (arc or vendor in _MAKERS):
            found.add(_MAKERS.get(vendor, "intel"))
    return found
