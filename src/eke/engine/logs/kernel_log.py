"""Reads what eke's kernels print into the engine's log."""

import re
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class OpComparison:
    """Records how one call of an op compared with the engine's own nodes."""

    op: str
    type: str
    agreed: bool
    error: float


@dataclass(frozen=True)
class KernelReport:
    ran: frozenset[tuple[str, ...]]  # (decode, batch or prefill, K type, V type, instruction set)
    declined: tuple[str, ...]
    refused: str | None
    used: frozenset[str] = frozenset()  # features, such as "sinks" or "head-split"
    checked: str | None = None  # under EKE_FA_CHECK, what agreed with stock
    failed: str | None = None  # or the first case that did not
    isa: str | None = None  # once the library has loaded
    ops: frozenset[tuple[str, ...]] = frozenset()  # that ran beside attention: (op, type, manner)
    offered: tuple[str, ...] = ()  # under EKE_COMPARE, the library's ops
    compared: tuple[OpComparison, ...] = ()  # and how each call of one fared

    @property
    def why_idle(self) -> str:
        if self.refused:
            return f"the kernel refuses this engine, since {self.refused}"
        if self.declined:
            return f"the kernel does not handle {' or '.join(self.declined)}"
        return "the engine gave the kernel no work"


def kernel_report(log: str) -> KernelReport:
    def said(verb: str) -> list[str]:
        return re.findall(rf"eke-attention: {verb} ([^\r\n]+)", log)

    return KernelReport(
        ran=frozenset(tuple(path.split()) for path in said("ran")),
        declined=tuple(dict.fromkeys(said("declined"))),
        refused=next(iter(said("refused")), None),
        used=frozenset(said("used")),
        checked=next(iter(said("checked")), None),
        failed=next(iter(said("failed")), None),
        isa=next(iter(said("loaded")), None),
        ops=frozenset(
            (op, kind.lower(), manner)
            for op, kind, manner in re.findall(r"eke-kernels: ran (\w+) (\w+) (\S+)", log)
        ),
        offered=tuple(dict.fromkeys(said("offers"))),
        compared=tuple(
            OpComparison(op, kind.lower(), verdict == "agreed", float(error))
            for verdict, op, kind, error in re.findall(
                r"eke-kernels: (agreed|differed) (\w+) (\w+) (\S+)", log
            )
        ),
    )


def time_spent(log: str) -> Counter[tuple[str, str, str]]:
    """Returns the nanoseconds that EKE_PROFILE logged, by node, type and whose kernel ran."""
    spent = Counter[tuple[str, str, str]]()
    for line in re.findall(r"eke-kernels: spent (.*)", log):
        for node, kind, kernel, time in re.findall(r"(\S+)/(\w+)/(eke|stock)=(\d+)", line):
            spent[node, kind.lower(), kernel] += int(time)
    return spent
