"""Reads a Llama or Granite MoE checkpoint from Hugging Face as llama.cpp's keys and tensors."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from eke.model.k_quants import Floats
from eke.model.presets import Shapes

_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}
_GATE_AND_UP = ".block_sparse_moe.input_linear.weight"


class _Stored(NamedTuple):
    offset: int  # in the file
    shape: tuple[int, ...]
    half: int | None = None  # of each expert's rows, where gate and up are stored together


class Checkpoint:
    """A bfloat16 safetensors file and its config.json. Tensors are read one at a time.

    The safetensors package cannot give numpy a bfloat16 tensor without reading the whole file.
    """

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self.architecture: str = config["model_type"]
        self._path, self._config = path, config
        self._head_size: int = config["hidden_size"] // config["num_attention_heads"]
        self._tensors = self._read_table()

    def metadata(self) -> dict[str, Any]:
        config = self._config
        keys = {key: config[source] for key, source in _COUNTS.items()}
        keys["attention.layer_norm_rms_epsilon"] = config["rms_norm_eps"]
        keys["rope.freq_base"] = float(config["rope_theta"])
        keys["rope.dimension_count"] = self._head_size
        if self.architecture == "granitemoe":
            keys["expert_count"] = config["num_local_experts"]
            keys["expert_used_count"] = config["num_experts_per_tok"]
            keys |= {key: float(config[source]) for key, source in _GRANITE_SCALES.items()}
        return keys

    def shapes(self) -> Shapes:
        return {
            name: shape if half is None else (shape[0], shape[1] // 2, shape[2])
            for name, (_, shape, half) in sorted(self._tensors.items())
        }

    def values(self, name: str) -> Floats:
        offset, shape, half = self._tensors[name]
        bits = np.fromfile(self._path, "<u2", math.prod(shape), offset=offset).reshape(shape)
        if half is not None:
            bits = np.split(bits, 2, axis=1)[half]
        if name.endswith((".attn_q.weight", ".attn_k.weight")):
            # The original rotates row i of a head with row i + half; llama.cpp rotates neighbours.
            halves = bits.reshape(-1, 2, self._head_size // 2, shape[1])
            bits = halves.transpose(0, 2, 1, 3).reshape(shape)
        # bfloat16 is the upper half of a float32.
        return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)

    def _read_table(self) -> dict[str, _Stored]:
        with self._path.open("rb") as file:
            table = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        table.pop("__metadata__", None)
        layers = self._config["num_hidden_layers"]
        names = gguf.get_tensor_name_map(_ARCHITECTURES[self.architecture], layers)
        tensors = {}
        for source, entry in table.items():
            stored = _Stored(start + entry["data_offsets"][0], tuple(entry["shape"]))
            if source.endswith(_GATE_AND_UP):
                layer = source.split(".")[2]
                for half, part in enumerate(("gate", "up")):
                    tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = stored._replace(half=half)
            else:
                tensors[str(names.get_name(source, try_suffixes=(".weight",)))] = stored
        return tensors
