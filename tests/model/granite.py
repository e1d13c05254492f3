"""A trained mixture of experts for tests. It is converted once, and kept with the downloads."""

from pathlib import Path

from eke.model.sample import sample_model
from scripts.native_engine import dev_cache


def granite_path() -> Path:
    """Granite 3.1 1B-A400M in Q4_K_M. If it is missing, this downloads 2.7 GB and takes minutes."""
    dev_cache().mkdir(parents=True, exist_ok=True)
    return sample_model(kind="moe", folder=dev_cache())
