"""What a log of llama.cpp's or ComfyUI's says went wrong."""

from pathlib import Path

from eke.engine.diagnosis import findings_of, scan_log
from eke.findings import Finding
from eke.logrules import read_rules
from eke.logrules.blocks import read_blocks


def check_log(source: Path | str) -> tuple[list[Finding], int]:
    """Of a file, or of standard input for `-`. It also gives the number of lines."""
    others = read_rules(Path(__file__).with_name("comfyui_rules.toml"))
    found = scan_log(read_blocks(source), others)
    return findings_of(found), found.lines
