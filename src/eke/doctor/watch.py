"""Watches the cards and the CPU while something else runs."""

import contextlib
import os
import time
from collections.abc import Iterator

from eke.doctor import cards, processor
from eke.doctor.common import gravest_first, unchecked
from eke.findings import Finding
from eke.hardware.sizes import MIB, show_size
from eke.hardware.telemetry import SATURATED, CardState, State, Watch
from eke.progress import QUIET, Progress
from eke.settings import check_range

MAX_SECONDS = 6 * 3600
_FULL = 200 * MIB


def watch(seconds: float, progress: Progress = QUIET) -> tuple[list[Finding], State]:
    """Samples for this many seconds. Ctrl-C ends it early and keeps the readings so far."""
    check_range("--watch", seconds, 1, MAX_SECONDS)
    began = time.monotonic()
    with Watch(os.getpid()) as watching, contextlib.suppress(KeyboardInterrupt):
        while (left := began + seconds - time.monotonic()) > 0:
            progress.doing("Watching", 1 - left / seconds)
            time.sleep(min(left, 0.5))
    state, during = watching.state, f"over {time.monotonic() - began:.0f} s"
    found = list(processor.check_heat(state, during))
    if state.other_load is not None:
        clock = f", at {state.cpu_mhz:,.0f} MHz" if state.cpu_mhz else ""
        evidence = f"The CPU was {state.other_load:.0%} busy {during}{clock}."
        found.append(Finding("cpu-use", "info", evidence, ""))
    for card in state.cards:
        found += [*_card(card), *_link(card), *cards.check_throttling(card)]
    if not state.cards:
        found.append(unchecked("gpu", "GPU, VRAM and PCIe use, since no NVIDIA card answers"))
    return gravest_first(found), state


def _card(card: CardState) -> Iterator[Finding]:
    parts = [
        card.busy is not None and f"{card.busy:.0%} busy on average",
        card.used_bytes is not None and f"up to {show_size(card.used_bytes)} of VRAM in use",
        card.clock_mhz and f"{card.clock_mhz:,.0f} MHz",
        card.celsius and f"up to {card.celsius:.0f} °C",
    ]
    said = ", ".join(part for part in parts if isinstance(part, str)) or "no readings"
    advice = "Busy counts any running kernel, so 100% does not mean that it is well used."
    yield Finding("gpu-use", "info", f"The {card.name}: {said}.", advice)
    if card.free_bytes is not None and card.free_bytes < _FULL:
        evidence = f"The {card.name} was down to {show_size(card.free_bytes)} of free VRAM."
        cost = "Scratch grows with the prompt, so the server may die at depth."
        yield Finding("vram-full", "warning", evidence, "Lower -c; eke plan leaves a margin.", cost)


def _link(card: CardState) -> Iterator[Finding]:
    if card.pcie_share is None or card.pcie_bytes_per_s is None:
        yield unchecked("link-saturated", f"the {card.name} does not report its PCIe traffic")
        return
    evidence = (
        f"The {card.name}'s PCIe traffic was {card.pcie_mean_share or 0:.1%} of its link on "
        f"average, and peaked at {card.pcie_share:.1%} ({card.pcie_bytes_per_s / 1e9:.2f} GB/s)."
    )
    if (card.pcie_mean_share or 0) >= SATURATED / 2 and card.pcie_share >= SATURATED:
        advice = "Unless a model was loading, try a wider slot, a larger -ub, or less in RAM."
        yield Finding("link-saturated", "warning", evidence, advice, "The card waits for its data.")
    else:
        yield Finding("link-has-room", "info", evidence, "A wider slot would change little.")
