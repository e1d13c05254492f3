"""Checks the RAM's channels and speed, and whether the machine is swapping."""

from collections.abc import Iterator, Sequence

from eke.doctor.common import unchecked
from eke.findings import Finding
from eke.hardware.modules import Module, channels
from eke.hardware.sizes import GIB, MIB, show_size

_LOW = 0.45  # of two channels' peak; healthy desktops read 60 to 90%
_CORES = 4  # fewer cores cannot saturate two channels
_BUSY = 0.25  # above this load from other programs, a low bandwidth proves nothing
_DECODE = "Decode of whatever lies in RAM"


def check_bandwidth(
    measured: float | None, modules: Sequence[Module], cores: int, other_load: float | None
) -> Iterator[Finding]:
    is_ddr = bool(modules) and all(module.kind.startswith("DDR") for module in modules)
    used, peak = channels(modules) if is_ddr else None, 0.0
    if is_ddr:
        speed, first = min(module.speed for module in modules), modules[0]
        peak = (used or 2) * speed * 8e6
        described = f"{len(modules)} × {show_size(first.size)} of {first.kind}-{speed}"
        if used == 1:
            where, fix = "All share one channel", "Move one: see the board's manual."
            if len(modules) == 1:
                where, fix = "There is one memory module", "Add a matching module."
            cost = f"{_DECODE} runs at about half speed; one owner went from 3.9 to 7.2 t/s."
            yield Finding("single-channel", "warning", f"{where}: {described}.", fix, cost)
        if speed < 0.9 * (rated := min(module.rated for module in modules)):
            evidence = f"The modules are rated for {rated} MT/s, and run at {speed}."
            advice = "Turn on XMP or EXPO in the firmware, if the CPU allows that speed."
            cost = f"{_DECODE} is up to {1 - speed / rated:.0%} slower."
            yield Finding("memory-underclocked", "info", evidence, advice, cost)
    else:
        why = "the firmware lists no modules whose channels eke can count"
        yield unchecked("single-channel", why, "In a virtual machine, check the host.")
    if measured is None:
        yield unchecked("memory-bandwidth", "too little RAM is free to measure its bandwidth")
        return
    evidence = (
        f"RAM reads at {measured / 1e9:.1f} GB/s, measured on {cores} core{'s' * (cores > 1)}"
    )
    evidence += f"; {described} could give {peak / 1e9:.0f} at most." if is_ddr else "."
    busy = (other_load or 0) > _BUSY
    evidence += " Other programs were busy, so it may be more." * busy
    if is_ddr and cores >= _CORES and not busy and measured < _LOW * peak * min(1, 2 / (used or 2)):
        advice = "Check that the modules sit in different channels, and the firmware's speed."
        yield Finding("low-memory-bandwidth", "warning", evidence, advice, f"{_DECODE} follows it.")
    else:
        bound = f"4 GB of weights in RAM decode at about {measured / 4e9:.1f} t/s at most."
        advice = f"eke plan --ram-bandwidth {measured / 1e9:.0f} uses this figure."
        yield Finding("memory-bandwidth", "info", f"{evidence} So {bound}", advice)


def check_swap(used: int, ram: tuple[int, int], traffic: float, engines: int) -> Iterator[Finding]:
    """`ram` is the total and what is available. `traffic` is in bytes a second, and `engines` is
    how much of running engines lies in swap. Idle pages in swap cost nothing."""
    signs = [
        traffic > 4 * MIB and f"{show_size(traffic)} a second are passing through swap",
        engines > 256 * MIB and f"{show_size(engines)} of a running engine lie in swap",
        used > GIB and ram[1] < ram[0] / 10 and f"only {show_size(ram[1])} of RAM is available",
    ]
    if seen := [sign for sign in signs if sign]:
        evidence = f"{show_size(used)} of swap is in use, and {', and '.join(seen)}."
        advice = (
            "Close other programs, or use a smaller model or context; eke plan shows what fits."
        )
        cost = "What is read from a disk for each token is many times slower."
        yield Finding("swapping", "warning", evidence, advice, cost)
