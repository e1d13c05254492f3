"""Reads what llama.cpp, and eke's kernels inside it, print."""

import re
from collections import Counter
from dataclasses import dataclass, field

NO_CAUSE = "it gave no reason"
LOAD_TRIES = 5  # while the log is cut short, as a third of them may be on a busy machine
_PREFIX = re.compile(r"^\d+\.\d\d\.\d{3}\.\d{3} [A-Z] ")
# Most telling first. The dry run of --fit repeats a later error in vaguer words.
_CAUSES = (
    r"GGML_ASSERT|CUDA error|out of memory|bad_alloc|failed to allocate|what\(\):",
    r"^error|error loading model:|error while loading shared|not loaded|failed to initiali[sz]e",
    r"error|failed|couldn't",
)


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    memory_bytes: int
    free_bytes: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Comparison:
    """One call of an op, beside the engine's own nodes."""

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
    compared: tuple["Comparison", ...] = ()  # and how each call of one fared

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
            Comparison(op, kind.lower(), verdict == "agreed", float(error))
            for verdict, op, kind, error in re.findall(
                r"eke-kernels: (agreed|differed) (\w+) (\w+) (\S+)", log
            )
        ),
    )


def time_spent(log: str) -> Counter[tuple[str, str, str]]:
    """Under EKE_PROFILE, nanoseconds by the kind of node, its type, and whose kernel ran."""
    spent = Counter[tuple[str, str, str]]()
    for line in re.findall(r"eke-kernels: spent (.*)", log):
        for node, kind, kernel, time in re.findall(r"(\S+)/(\w+)/(eke|stock)=(\d+)", line):
            spent[node, kind.lower(), kernel] += int(time)
    return spent


def cause(log: str, vague: bool = True) -> str:
    """The line that best explains a death. With `vague`, any that speaks of an error will do."""
    lines = [_PREFIX.sub("", line).strip() for line in log.splitlines() if line.strip()]
    for pattern in _CAUSES if vague else _CAUSES[:1]:
        for line in lines[-200:]:
            if re.search(pattern, line, re.IGNORECASE):
                return line[:240].rstrip(".")
    return NO_CAUSE


def cut_short(log: str) -> bool:
    """Whether a server that gave up loading left before it had said why.

    Some builds exit without waiting for the thread that writes their log.
    """
    last = log.rstrip().rpartition("\n")[2]
    return "exiting due to" not in log and (cause(log) == NO_CAUSE or bool(_PREFIX.match(last)))


def out_of_memory(failure: str) -> bool:
    """By an EngineError's text. The kernel's last resort, SIGKILL, leaves nothing in the log."""
    from eke.engine.diagnosis import scan_text  # which brings numpy

    # These would be too rash for a whole log, but this text is known to be why the engine died.
    loose = r"out ?of ?(device|host)? ?memory|(failed|unable) to allocate|SIGKILL"
    known = any(hit.rule.memory for hit in scan_text(failure).hits)
    return known or bool(re.search(loose, failure, re.IGNORECASE))


def devices(listing: str) -> tuple[Device, ...]:
    """The GPUs in the output of --list-devices, which also has accelerators with no memory."""
    found = re.findall(r"^ +(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)", listing, re.MULTILINE)
    return tuple(
        Device(name, text, int(mib) << 20, int(free) << 20)
        for name, text, mib, free in found
        if int(mib)
    )


def system_info(log: str) -> tuple[int, frozenset[str]] | None:
    """The default thread count and what the build has switched on."""
    match = re.search(r"system_info: n_threads = (\d+)(.*)", log)
    if not match:
        return None
    return int(match[1]), frozenset(re.findall(r"\b([A-Z][A-Z0-9_]*) = 1\b", match[2]))


def all_layers_offloaded(log: str) -> bool:
    """By the last load in the log; --fit makes dry runs before it. Ask only with a GPU present."""
    counts = re.findall(r"offloaded (\d+)/(\d+) layers", log)
    return bool(counts) and counts[-1][0] == counts[-1][1]


def flash_attention_on(log: str) -> bool:
    """What the engine settled on."""
    states = re.findall(r"(?:flash_attn +=|Flash Attention (?:[\w ]+, set to)?) *(\w+)", log)
    known = [state for state in states if state in ("0", "1", "enabled", "disabled")]
    return not known or known[-1] in ("1", "enabled")
