"""Explains the failures in a log of llama.cpp or ComfyUI."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path

from eke.engine.logs.diagnosis import findings_of, scan_log
from eke.findings import Finding
from eke.logrules import read_rules
from eke.logrules.blocks import read_blocks

_COMFYUI = Path(__file__).with_name("comfyui_rules.toml")
_PYTHON = re.compile(r"\b(torch\.\w+|Runtime|OS)Error: ")


def check_log(source: Path | str) -> tuple[list[Finding], int]:
    """Reads a file, or standard input for `-`. Returns the findings and the number of lines."""
    found = scan_log(read_blocks(source), read_rules(_COMFYUI))
    findings = findings_of(found)
    if any(f.id == "comfyui" or _PYTHON.search(f.evidence) for f in findings):
        own = tomllib.loads(_COMFYUI.read_text(encoding="utf-8"))["advice"]
        findings = [replace(f, advice=own.get(f.id, f.advice)) for f in findings]
    return [finding for finding in findings if finding.id != "comfyui"], found.lines
