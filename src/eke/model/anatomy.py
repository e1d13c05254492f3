"""Describes a model layer by layer, in the sizes that decide how much memory it takes."""

from dataclasses import dataclass

from eke.errors import BadInput
from eke.model.architectures import KNOWN, UNKNOWN, Rules
from eke.model.facts import Model

MAX_LAYERS = 512  # llama.cpp's own limit
MAX_SIZE = 1 << 24  # of any width or count in a header


@dataclass(frozen=True)
class Layer:
    heads: int  # 0 without attention
    kv_heads: int
    key_size: int  # of one head
    value_size: int
    window: int  # 0 for the whole context
    owns_cache: bool  # else it reads an earlier layer's
    state: int  # floats of recurrent state, for one sequence
    mixer: int  # the width of its recurrent part
    feed_forward: int  # the width that one token passes through, over all the experts it uses


@dataclass(frozen=True)
class Anatomy:
    known: bool  # whether eke has the rules of its architecture
    layers: tuple[Layer, ...]
    trunk: int  # layers past this many only predict further tokens (MTP)
    width: int
    vocabulary: int
    experts: int
    experts_used: int
    latent: bool  # MLA: values are read from the key cache
    index_size: int  # of the key that sparse attention caches for each cell
    layer_inputs: int  # the width of per-layer embeddings, over all layers
    flash_attn: bool

    def rewinds(self, swa_full: bool = False) -> bool:
        """Tells whether its KV cache is known to be able to rewind to any token."""
        limited = (layer.state or (layer.window and not swa_full) for layer in self.layers)
        return self.known and not any(limited)


class _Keys:
    """Reads the architecture's keys from the header, and checks that each is in range."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def get(self, key: str) -> object:
        return self.model.metadata.get(f"{self.model.architecture}.{key}")

    def checked(self, key: str, value: object, limit: int = MAX_SIZE) -> int:
        if not isinstance(value, int) or not 0 <= value <= limit:
            raise BadInput(
                f"{self.model.path} has a damaged header ({key} is {ascii(value)[:40]}; "
                f"the limit is 0 to {limit}). Download it again."
            )
        return int(value)

    def number(self, key: str, default: int = 0, layer: int | None = None) -> int:
        """If the key is a per-layer list, this is the entry of `layer`, or else the largest."""
        value = self.get(key)
        if not isinstance(value, tuple):
            return default if value is None else self.checked(key, value)
        if layer is None:
            return max((self.checked(key, entry) for entry in value), default=default)
        return self.checked(key, value[layer]) if layer < len(value) else default


def dissect(model: Model) -> Anatomy:
    keys, rules = _Keys(model), KNOWN.get(model.architecture, UNKNOWN)
    if model.architecture == "clip":
        raise BadInput(f"{model.path} is a projector. Give its model, and this file as --mmproj.")
    count = keys.checked("block_count", keys.get("block_count") or 0, MAX_LAYERS)
    width = keys.number("embedding_length")
    if not count or not width:
        raise BadInput(f"{model.path} states no layers or no width. Give a language model.")
    keys.checked("context_length", keys.get("context_length") or 0, 1 << 32)
    trunk = count - keys.checked("nextn_predict_layers", keys.number("nextn_predict_layers"), count)
    embeddings = (t.shape[-1] for t in model.tensors if t.name == "token_embd.weight" and t.shape)
    tokens = model.metadata.get("tokenizer.ggml.tokens")
    listed = len(tokens) if hasattr(tokens, "__len__") else 0  # type: ignore[arg-type]
    vocabulary = next(embeddings, 0) or listed or keys.number("vocab_size")
    return Anatomy(
        known=rules is not UNKNOWN,
        layers=tuple(_layer(keys, rules, index, trunk) for index in range(count)),
        trunk=trunk,
        width=width,
        vocabulary=keys.checked("the vocabulary's size", vocabulary),
        experts=keys.number("expert_count"),
        experts_used=keys.number("expert_used_count"),
        latent=bool(keys.number("attention.key_length_mla")),
        index_size=keys.number("attention.indexer.key_length"),
        layer_inputs=keys.number("embedding_length_per_layer_input") * count,
        flash_attn=rules.flash_attn,
    )


def _layer(keys: _Keys, rules: Rules, index: int, trunk: int) -> Layer:
    heads = keys.number("attention.head_count", 0, index)
    kv_heads = keys.number("attention.head_count_kv", heads, index)
    dense = keys.number("feed_forward_length", 0, index)
    only_feed_forward = rules.single_blocks and dense and index < trunk
    recurrent = index < trunk and not only_feed_forward and _recurrent(keys, rules, index, kv_heads)
    state, mixer = _state(keys) if recurrent else (0, 0)
    if only_feed_forward or not kv_heads or (recurrent and rules.recurrent != "beside"):
        heads = kv_heads = 0

    window = _window(keys, rules, index, trunk)
    usual = keys.number("embedding_length") // (keys.number("attention.head_count") or 1)
    key, value = (keys.number(f"attention.{part}_length", usual) for part in ("key", "value"))
    if window:
        key = keys.number("attention.key_length_swa", key)
        value = keys.number("attention.value_length_swa", value)
    owners = rules.own_caches or trunk - keys.number("attention.shared_kv_layers")
    owns = bool(kv_heads) and (index < owners or index >= trunk or rules is UNKNOWN)

    if keys.number("expert_count") and index >= keys.number("leading_dense_block_count"):
        each = keys.number("expert_feed_forward_length", dense, index)
        dense = each * keys.number("expert_used_count", 0, index)
    if rules.single_blocks and not only_feed_forward:
        dense = 0
    return Layer(heads, kv_heads, key, value, window, owns, state, mixer, dense)


def _recurrent(keys: _Keys, rules: Rules, index: int, kv_heads: int) -> bool:
    if rules.recurrent == "interval":
        if keys.get("attention.recurrent_layers") is not None:
            return bool(keys.number("attention.recurrent_layers", 0, index))
        return (index + 1) % (keys.number("full_attention_interval") or 4) != 0
    return not kv_heads if rules.recurrent == "headless" else rules.recurrent is not None


def _window(keys: _Keys, rules: Rules, index: int, trunk: int) -> int:
    window = keys.number("attention.sliding_window", rules.window)
    if rules.period is None or not window:
        return 0
    pattern = "attention.sliding_window_pattern"
    if isinstance(keys.get(pattern), tuple):
        return window if keys.number(pattern, 0, index) else 0
    period = keys.number(pattern, rules.period)
    is_global = period and index % period == (0 if rules.global_first else period - 1)
    return 0 if is_global or index >= trunk else window


def _state(keys: _Keys) -> tuple[int, int]:
    """Returns the number of floats in a recurrent layer's state, and its inner width."""
    width, taps = keys.number("embedding_length"), keys.number("ssm.conv_kernel")
    if head := keys.number("wkv.head_size"):  # RWKV
        return width * (keys.number("token_shift_count", 2) + head), 2 * width
    if cached := keys.number("shortconv.l_cache"):  # LFM2
        return width * (cached - 1), width
    if head := keys.number("kda.head_dim"):  # Kimi's delta attention
        inner = head * keys.number("attention.head_count")
        return inner * (3 * ((taps or 4) - 1) + head), 3 * inner
    inner, size = keys.number("ssm.inner_size"), keys.number("ssm.state_size")
    convolved = inner + 2 * keys.number("ssm.group_count") * size
    return max(taps - 1, 0) * convolved + inner * size, convolved
