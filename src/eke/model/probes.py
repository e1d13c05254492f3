"""Tiny hybrid models with experts in many storage types, on which to compare CPU kernels."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import quants

from eke.errors import BadInput
from eke.model.delta_net import DeltaNetPreset
from eke.model.mixes import Mix
from eke.model.noise import Noise
from eke.model.presets import Preset
from eke.model.twin import noise_for, twin_blueprint
from eke.model.types import KERNEL_TYPES
from eke.model.vocabulary import byte_vocabulary
from eke.model.writer import Blueprint, write_encoded
from eke.progress import QUIET

# A layer's experts have two types, so nine layers have room for all of them. The embeddings are
# tied because build 7880 refuses an lfm2moe that has an output matrix.
_SIZES: dict[str, Any] = {"layers": 9, "width": 256, "experts": 4, "tied": True}
_PROBES = {
    "qwen35moe": DeltaNetPreset("qwen35moe", **_SIZES, state_size=64, key_heads=2, value_heads=4),
    "lfm2moe": Preset("lfm2moe", **_SIZES, convolution_layers=(0, 1, 2, 4, 5, 6, 8)),
}
_EMBEDDINGS = "token_embd.weight"
_POOL_VALUES = 1 << 16


def write_probe(path: Path, architecture: str) -> None:
    """Writes a qwen35moe or lfm2moe model of a few megabytes, the same every time.

    Its experts use every one of KERNEL_TYPES, and so do its dense matrices.
    """
    if architecture not in _PROBES:
        raise BadInput(f"There is no {architecture!r} probe. Choose from: {', '.join(_PROBES)}.")
    blueprint = twin_blueprint(f"{architecture} probe", _PROBES[architecture], byte_vocabulary())
    types = _assign_types(blueprint)
    # No file type describes such a mix, and llama.cpp only prints it.
    blueprint = replace(blueprint, mix=Mix("Q8_0", types.__getitem__))
    # Equal scales, or a twin's constant vectors, would hide a kernel that reads the wrong one.
    matrix = noise_for(blueprint, Noise(0, _POOL_VALUES, varied_scales=True))
    random = np.random.default_rng(0)

    def encoded(name: str) -> Iterable[bytes]:
        shape = blueprint.shapes[name]
        if name == _EMBEDDINGS:
            # Small rows keep a token out of the replies. Zeros would also blank its activations.
            spread = np.where(blueprint.vocabulary.plain_text(), 0.2, 0.01)[:, None]
            values = (spread * random.standard_normal(shape)).astype(np.float32)
            return [quants.quantize(values, blueprint.stored_type(name)).tobytes()]
        if len(shape) > 1:
            return matrix(name)
        return [random.uniform(*_vector_range(name), shape).astype("<f4").tobytes()]

    write_encoded(path, blueprint, encoded, QUIET)


def _assign_types(blueprint: Blueprint) -> dict[str, str]:
    """The layers' experts take the types in turn, and so do their dense matrices."""
    experts, dense = itertools.cycle(KERNEL_TYPES), itertools.cycle(KERNEL_TYPES)
    types: dict[str, str] = {}
    for name in blueprint.shapes:
        if blueprint.stored_type(name).name == "F32":
            continue
        if name == _EMBEDDINGS:
            types[name] = "q8_0"
        elif "ffn_up" in name:
            types[name] = types[name.replace("ffn_up", "ffn_gate")]
        else:
            types[name] = next(experts if "_exps" in name else dense)
    return types


def _vector_range(name: str) -> tuple[float, float]:
    if "norm" in name:
        return 0.5, 1.5
    if name.endswith(".ssm_a"):  # some heads forget in a few tokens, and others take dozens
        return -0.5, -0.01
    return -0.1, 0.1  # biases, and the shared expert's gate, which must not saturate
