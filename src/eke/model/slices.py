"""Slices: twins of a few layers of a large model, with its true widths and storage types."""

from dataclasses import dataclass, replace

from eke.model.delta_net import DeltaNetPreset
from eke.model.presets import Preset


@dataclass(frozen=True)
class Slice:
    preset: Preset
    quantisation: str  # as llama-quantize names it

    def matrix_type(self, tensor: str) -> str:
        """The output is Q6_K. In Q4_K_M, so are attn_v and ffn_down in every other layer."""
        if tensor == "output.weight":
            return "q6_k"
        if self.quantisation == "Q4_K_M" and ("attn_v" in tensor or "ffn_down" in tensor):
            return "q6_k" if int(tensor.split(".")[1]) % 2 else "q4_k"
        return self.quantisation.removesuffix("_M").removesuffix("_S").lower()


_DENSE = DeltaNetPreset(
    "qwen35",
    layers=8,
    width=2560,
    feed_forward=9216,
    heads=16,
    kv_heads=4,
    head_size=256,
    context=262144,
)
# Qwen3.6-35B-A3B, which has 40 layers.
_MOE = replace(
    _DENSE,
    architecture="qwen35moe",
    width=2048,
    feed_forward=512,
    kv_heads=2,
    experts=256,
    experts_used=8,
)

SLICES = {
    "moe-q4km": Slice(_MOE, "Q4_K_M"),
    "moe-iq4xs": Slice(_MOE, "IQ4_XS"),
    "moe-q3k": Slice(_MOE, "Q3_K_S"),
    "moe-full": Slice(replace(_MOE, layers=40), "Q4_K_M"),
    "dense-q4km": Slice(_DENSE, "Q4_K_M"),
    "dense-q40": Slice(_DENSE, "Q4_0"),
}
