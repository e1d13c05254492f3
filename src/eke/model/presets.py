"""Lists the keys and tensors that llama.cpp expects of each preset of `eke twin`."""

from dataclasses import dataclass
from typing import Any

_CONVOLUTION_TAPS = 3
_SIGMOID = 2  # among llama.cpp's gating functions
Shapes = dict[str, tuple[int, ...]]  # tensor name to shape, slowest axis first


@dataclass(frozen=True)
class Preset:
    architecture: str
    layers: int
    width: int = 128
    feed_forward: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    context: int = 32768
    vocabulary: int = 0  # pads the tokenizer's own up to this size
    tied: bool = False  # the embeddings are also the output matrix
    quantised: bool = True  # to Q8_0, else F32
    window: int = 0
    experts: int = 0
    convolution_layers: tuple[int, ...] = ()  # recurrent, in place of attention
    experts_used: int = 2

    def metadata(self) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 1e6,
        }
        if self.window:
            keys["attention.sliding_window"] = self.window
        if self.experts:
            keys["expert_count"] = self.experts
            keys["expert_used_count"] = self.experts_used
            keys["expert_feed_forward_length"] = self.feed_forward
        if self.architecture == "lfm2moe":
            keys["leading_dense_block_count"] = 0
            keys["expert_gating_func"] = _SIGMOID
        if self.convolution_layers:
            keys["shortconv.l_cache"] = _CONVOLUTION_TAPS
            keys["attention.head_count_kv"] = [
                0 if i in self.convolution_layers else self.kv_heads for i in range(self.layers)
            ]
        return keys

    def shapes(self, vocabulary: int) -> Shapes:
        final_norm = "token_embd_norm" if self.architecture.startswith("lfm2") else "output_norm"
        shapes: Shapes = {"token_embd": (vocabulary, self.width), final_norm: (self.width,)}
        if not self.tied:
            shapes["output"] = (vocabulary, self.width)
        norms: Shapes = dict.fromkeys(self._norms(), (self.width,))
        for i in range(self.layers):
            layer = norms | self._mixer(i) | self._feed_forward()
            shapes |= {f"blk.{i}.{name}": shape for name, shape in layer.items()}
        return {
            name if name.endswith((".bias", ".ssm_a")) else f"{name}.weight": shape
            for name, shape in shapes.items()
        }

    def _norms(self) -> list[str]:
        extra = ["post_attention_norm", "post_ffw_norm"] if self.architecture == "gemma3" else []
        return ["attn_norm", "ffn_norm", *extra]

    def _mixer(self, index: int) -> Shapes:
        """Returns the tensors of a layer's attention, or of the convolution that replaces it."""
        width = self.width
        if index in self.convolution_layers:
            return {
                "shortconv.conv": (width, _CONVOLUTION_TAPS),
                "shortconv.in_proj": (3 * width, width),
                "shortconv.out_proj": (width, width),
            }
        return {
            "attn_q": (self.heads * self.head_size, width),
            **dict.fromkeys(("attn_k", "attn_v"), (self.kv_heads * self.head_size, width)),
            "attn_output": (width, self.heads * self.head_size),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_size,)),
        }

    def _feed_forward(self) -> Shapes:
        if not self.experts:
            return self._gate_up_down()
        router: Shapes = {"ffn_gate_inp": (self.experts, self.width)}
        if self.architecture == "lfm2moe":
            router["exp_probs_b.bias"] = (self.experts,)
        return router | self._gate_up_down("_exps", self.experts)

    def _gate_up_down(self, suffix: str = "", *experts: int) -> Shapes:
        up = (*experts, self.feed_forward, self.width)
        down = (*experts, self.width, self.feed_forward)
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


PRESETS = {
    "tiny-dense": Preset("qwen3", layers=4),
    # Gemma 3 makes every sixth layer global.
    "tiny-swa": Preset("gemma3", layers=6, window=128),
    "tiny-hybrid": Preset("lfm2", layers=4, heads=2, kv_heads=1, convolution_layers=(0, 2)),
    "tiny-moe": Preset("qwen3moe", layers=4, experts=8),
    "qwen3-0.6b": Preset(
        "qwen3",
        layers=28,
        width=1024,
        feed_forward=3072,
        heads=16,
        kv_heads=8,
        head_size=128,
        context=40960,
        vocabulary=151936,
        tied=True,
    ),
}
