"""Sizes a vision or audio projector (--mmproj)."""

from dataclasses import dataclass
from pathlib import Path

from eke.errors import BadInput
from eke.model import read_model
from eke.plan.memory.compute_buffers import FLOAT

_MOST_PATCHES = 1 << 14  # of an encoder that takes images of any size
_AUDIO_FRAMES = 1500  # in 30 seconds


@dataclass(frozen=True)
class Projector:
    weights: int
    patches: int
    per_patch: int  # floats alive at once
    heads: int

    def compute(self, flash: bool) -> int:
        """Sizes the compute buffer for its largest image."""
        scores = 0 if flash else self.patches * self.heads
        return FLOAT * self.patches * (self.per_patch + scores)


def read_projector(path: Path) -> Projector:
    model = read_model(path)
    if model.architecture != "clip":
        raise BadInput(f"{path} is not a projector. Give the model's mmproj file.")

    def number(key: str) -> int:
        values = (model.metadata.get(f"clip.{kind}.{key}") for kind in ("vision", "audio"))
        return max((v for v in values if isinstance(v, int) and 0 < v < 1 << 24), default=0)

    patches = (number("image_size") // (number("patch_size") or 14)) ** 2 or _AUDIO_FRAMES
    if number("spatial_merge_size"):
        patches = _MOST_PATCHES
    gated = any(".ffn_gate." in tensor.name for tensor in model.tensors)
    per_patch = 3 * number("embedding_length") + (1 + 2 * gated) * number("feed_forward_length")
    heads = number("attention.head_count")
    return Projector(model.weights_bytes, min(patches, _MOST_PATCHES), per_patch, heads)
