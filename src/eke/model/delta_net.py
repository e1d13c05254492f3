"""The keys and tensors of qwen35 and qwen35moe, the architectures of Qwen3.5 and Qwen3.6."""

from dataclasses import dataclass
from typing import Any

from eke.model.presets import Preset, Shapes

_CONVOLUTION_TAPS = 4
_ATTENTION_INTERVAL = 4


@dataclass(frozen=True)
class DeltaNetPreset(Preset):
    """Every fourth layer has attention, and the others have a gated delta net.

    A model with experts also has a shared expert of the same size.
    """

    state_size: int = 128
    key_heads: int = 16  # of the delta net
    value_heads: int = 32

    def metadata(self) -> dict[str, Any]:
        pairs = self.head_size // 8  # RoPE turns a quarter of each head, in three sections
        keys = super().metadata() | {
            "ssm.conv_kernel": _CONVOLUTION_TAPS,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.state_size,
            "full_attention_interval": _ATTENTION_INTERVAL,
            "rope.dimension_count": 2 * pairs,
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        }
        if self.experts:
            keys["expert_shared_feed_forward_length"] = keys.pop("feed_forward_length")
        return keys

    def _norms(self) -> list[str]:
        return ["attn_norm", "post_attention_norm"]

    def _mixer(self, index: int) -> Shapes:
        if (index + 1) % _ATTENTION_INTERVAL == 0:
            # The query matrix also gives the gate of the attention's output.
            return super()._mixer(index) | {"attn_q": (2 * self.heads * self.head_size, self.width)}
        values = self.value_heads * self.state_size
        channels = values + 2 * self.key_heads * self.state_size
        return {
            "attn_qkv": (channels, self.width),
            "attn_gate": (values, self.width),
            "ssm_conv1d": (channels, _CONVOLUTION_TAPS),
            **dict.fromkeys(("ssm_dt.bias", "ssm_a"), (self.value_heads,)),
            **dict.fromkeys(("ssm_beta", "ssm_alpha"), (self.value_heads, self.width)),
            "ssm_norm": (self.state_size,),
            "ssm_out": (self.width, values),
        }

    def _feed_forward(self) -> Shapes:
        if not self.experts:
            return super()._feed_forward()
        shared_gate: Shapes = {"ffn_gate_inp_shexp": (self.width,)}
        return super()._feed_forward() | shared_gate | self._gate_up_down("_shexp")
