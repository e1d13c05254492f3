"""eke's CPU attention kernel, from Python."""

from eke.attention.arrays import flash_attention
from eke.attention.library import ABSENT, instruction_sets, library_path

__all__ = ["ABSENT", "flash_attention", "instruction_sets", "library_path"]
