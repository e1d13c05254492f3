"""A slice has a few layers of a large model's true widths and types, with random weights."""

from dataclasses import dataclass, replace

from eke.model.delta_net import DeltaNetPreset
from eke.model.mixes import Mix, plain_mix, q4_k_m
from eke.model.presets import Preset


@dataclass(frozen=True)
class Slice:
    preset: Preset
    mix: Mix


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
# A whole Q4_K_M model has finer types in half of its layers.
_Q4_K_M = q4_k_m(finer_layers=range(1, 40, 2))

SLICES = {
    "moe-q4km": Slice(_MOE, _Q4_K_M),
    "moe-iq4xs": Slice(_MOE, plain_mix("IQ4_XS", "iq4_xs")),
    "moe-q3k": Slice(_MOE, plain_mix("Q3_K_S", "q3_k")),
    "moe-full": Slice(replace(_MOE, layers=40), _Q4_K_M),
    "dense-q4km": Slice(_DENSE, _Q4_K_M),
    "dense-q40": Slice(_DENSE, plain_mix("Q4_0", "q4_0")),
}
