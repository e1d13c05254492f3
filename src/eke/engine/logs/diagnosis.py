"""Explains llama.cpp's logs by the rules in rules.toml, for doctor and for crash records."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from eke.engine.logs.server_log import NO_MEMORY
from eke.findings import Finding
from eke.hardware.sizes import MIB, show_size
from eke.logrules import Hit, Rule, Scan, read_rules, scan
from eke.logrules.blocks import cleaned
from eke.logrules.rules import Pattern
from eke.logrules.wording import finding
from eke.settings import DEFAULT_UBATCH

_FACTS = {
    "context": r"n_ctx += (\d{1,9})",
    "ubatch": r"n_ubatch += (\d{1,9})",
    "layers": r"offloaded (\d{1,4})/\d+ layers",
    "experts": r"n_expert += (\d{1,9})",
}
_DEVICE = re.compile(r"allocate (?!output|compute)(\w+) buffer")
_BYTES = re.compile(r"size (\d{1,18})\b(?![.,]\d)|allocate (\d{1,18}) bytes", re.IGNORECASE)
_MEBIBYTES = re.compile(r"(\d{1,9}(?:[.,]\d+)?) Mi?B")


@functools.cache
def rules() -> tuple[Rule, ...]:
    return read_rules(Path(__file__).with_name("rules.toml"))


def scan_log(blocks: Iterable[bytes], first: Sequence[Rule] = ()) -> Scan:
    """`first` are other programs' rules, which take their lines before these do."""
    return scan(blocks, (*first, *rules()), {k: Pattern.of(text) for k, text in _FACTS.items()})


def scan_text(text: str) -> Scan:
    return scan_log([cleaned(text.encode(errors="replace"))])


def lacks_memory(found: Scan) -> bool:
    return any(hit.rule.memory for hit in found.hits)


def out_of_memory(failure: str) -> bool:
    """Judges an EngineError's text. The system's last resort, SIGKILL, leaves nothing in a log."""
    return lacks_memory(scan_text(failure)) or bool(re.search(f"(?i){NO_MEMORY}|SIGKILL", failure))


def findings_of(found: Scan) -> list[Finding]:
    return [finding(hit, _next_steps(hit.facts) | {"buffer": _buffer(hit)}) for hit in found.hits]


def _next_steps(facts: dict[str, int]) -> dict[str, str]:
    """Words the fixes, with figures where the log has stated the settings."""
    context, layers = facts.get("context", 0), facts.get("layers", 0)
    fewer = f"-ngl {layers * 4 // 5}" if layers else "a lower -ngl"
    if facts.get("layers") == 0:  # a card still takes prefill's larger products
        fewer, facts = "--device none", facts | {"experts": 0}
    experts = {None: " (with experts, a higher --n-cpu-moe)", 0: ""}.get(facts.get("experts"))
    return {
        "smaller_context": f"-c {context // 2}" if context > 512 else "a smaller context (-c)",
        "smaller_ubatch": f"-ub {max(16, facts.get('ubatch', DEFAULT_UBATCH) // 2)}",
        "fewer_layers": "a higher --n-cpu-moe" if experts is None else fewer + experts,
    }


def _buffer(hit: Hit) -> str:
    text = "\n".join(line for _, line in hit.lines)
    device, exact, rough = (pattern.search(text) for pattern in (_DEVICE, _BYTES, _MEBIBYTES))
    size = int(exact[1] or exact[2]) if exact else rough and float(rough[1].replace(",", ".")) * MIB
    parts = [show_size(size) if size else "", f"on {device[1]}" if device else ""]
    return f" ({' '.join(filter(None, parts))})" if any(parts) else ""
