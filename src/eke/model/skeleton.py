"""Writes a model with another model's vocabulary and chat template, and almost no weights.

The engine renders and counts prompts on it just as on the original, but starts at once and needs no
memory to speak of, so it can run beside the server that it is asked about.
"""

import math
import struct
from pathlib import Path

from eke.errors import BadInput
from eke.files import replacing
from eke.model.facts import Model, read_model
from eke.model.header import TensorInfo, read_header
from eke.model.lookalike import encode_header, first_file, span
from eke.model.presets import Preset

_SHAPE = Preset("qwen3", 1, width=32, feed_forward=32, heads=1, kv_heads=1, head_size=32, tied=True)
_F32, _ALIGNMENT = 0, 32


def write_skeleton(model: Model, path: Path) -> Model:
    if not (tokens := len(model.metadata.get("tokenizer.ggml.tokens", ()))):
        raise BadInput(f"{model.path} has no vocabulary. Give a language model.")
    with first_file(model) as source:
        spans = read_header(source).spans.items()
        keys = [span(source, *s) for k, s in spans if k.startswith(("tokenizer.", "general.name"))]
    keys.append(_text("general.architecture") + struct.pack("<I", 8) + _text(_SHAPE.architecture))
    for key, value in _SHAPE.metadata().items():
        typed = struct.pack("<II", 4, value) if type(value) is int else struct.pack("<If", 6, value)
        keys.append(_text(f"{_SHAPE.architecture}.{key}") + typed)
    tensors = tuple(
        TensorInfo(name, shape[::-1], _F32, 0, 4 * math.prod(shape))
        for name, shape in _SHAPE.shapes(tokens).items()
    )
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(encode_header(tensors, keys, _ALIGNMENT))
        file.truncate(file.tell() + sum(tensor.size or 0 for tensor in tensors))
    return read_model(path)


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()
