"""The sample model: SmolLM2-135M-Instruct, converted from safetensors to Q8_0."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from filelock import FileLock

from eke.errors import BadInput
from eke.files import data_dir
from eke.model import hub
from eke.model.facts import read_model
from eke.model.vocabulary import SAMPLE_REPO, sample_vocabulary
from eke.model.writer import Blueprint, Floats, write_model
from eke.progress import QUIET, Progress

_CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def sample_model(progress: Progress = QUIET) -> Path:
    """The sample model's path. The first call downloads 270 MB and writes 145 MB."""
    path = data_dir("models") / "SmolLM2-135M-Instruct-Q8_0.gguf"
    with FileLock(path.with_suffix(".lock")):
        try:
            read_model(path)
        except BadInput:
            _convert(path, progress)
    return path


def _convert(path: Path, progress: Progress) -> None:
    def fetch(name: str) -> bytes:
        return hub.download(SAMPLE_REPO, name, progress).read_bytes()

    config = json.loads(fetch("config.json"))
    head_size = config["hidden_size"] // config["num_attention_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors: dict[str, Any] = {
        str(names.get_name(name, try_suffixes=(".weight",))): tensor
        for name, tensor in safetensors.deserialize(fetch("model.safetensors"))
    }

    def values(name: str) -> Floats:
        tensor = tensors[name]
        # bfloat16 is the upper half of a float32.
        bits = np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16
        weights = bits.view(np.float32).reshape(tensor["shape"])
        if name.endswith((".attn_q.weight", ".attn_k.weight")):
            # The original rotates row i of a head with row i + half; llama.cpp rotates neighbours.
            halves = weights.reshape(-1, 2, head_size // 2, weights.shape[1])
            weights = halves.transpose(0, 2, 1, 3).reshape(weights.shape)
        return weights

    blueprint = Blueprint(
        name="SmolLM2 135M Instruct",
        architecture="llama",
        metadata={
            **{key: config[source] for key, source in _CONFIG_KEYS.items()},
            "rope.freq_base": float(config["rope_theta"]),
            "rope.dimension_count": head_size,
        },
        vocabulary=sample_vocabulary(progress),
        chat_template=json.loads(fetch("tokenizer_config.json"))["chat_template"],
        shapes={name: tuple(tensors[name]["shape"]) for name in sorted(tensors)},
    )
    write_model(path, blueprint, values, progress)
