"""Writes a GGUF file atomically, holding at most one tensor in memory at a time."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, quants

from eke.files import check_room, replacing
from eke.model.k_quants import Floats, quantise
from eke.model.mixes import Q8_0, Mix
from eke.model.presets import Shapes
from eke.model.vocabulary import Vocabulary
from eke.progress import Progress


@dataclass(frozen=True)
class Blueprint:
    name: str
    architecture: str
    metadata: Mapping[str, Any]  # keys without the architecture in front
    vocabulary: Vocabulary
    chat_template: str
    shapes: Shapes
    quantised: bool = True  # with the mix, else all F32
    mix: Mix = Q8_0

    def stored_type(self, name: str) -> GGMLQuantizationType:
        """Matrices get the mix's type. llama.cpp wants norms, routers and convolutions in F32."""
        shape = self.shapes[name]
        exact = not self.quantised or len(shape) == 1 or shape[-1] % 32 or "ffn_gate_inp" in name
        return GGMLQuantizationType["F32" if exact else self.mix.matrix_type(name).upper()]


def write_model(
    path: Path, blueprint: Blueprint, values: Callable[[str], Floats], progress: Progress
) -> None:
    """`values(name)` gives each tensor of the blueprint, in order."""

    def encoded(name: str) -> list[bytes]:
        return [quantise(values(name), blueprint.stored_type(name)).tobytes()]

    write_encoded(path, blueprint, encoded, progress)


def write_encoded(
    path: Path, blueprint: Blueprint, encoded: Callable[[str], Iterable[bytes]], progress: Progress
) -> None:
    """`encoded(name)` gives each tensor in its stored type, in as many pieces as it likes."""
    writer = _with_keys(blueprint)
    sizes = {}
    for name, shape in blueprint.shapes.items():
        kind = blueprint.stored_type(name)
        sizes[name] = math.prod(quants.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name], raw_dtype=kind)
    total, done = sum(sizes.values()), 0

    with replacing(path) as partial:
        check_room(path, total)
        with contextlib.closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        with partial.open("ab") as file:
            file.write(bytes(-file.tell() % writer.data_alignment))
            for name, size in sizes.items():
                progress.doing(f"Writing {path.name}", done / total)
                if (written := sum(map(file.write, encoded(name)))) != size:
                    raise ValueError(f"{name} has {written} bytes, but its shape needs {size}.")
                file.write(bytes(-size % writer.data_alignment))
                done += size


def _with_keys(blueprint: Blueprint) -> GGUFWriter:
    writer = GGUFWriter(None, blueprint.architecture)
    writer.add_name(blueprint.name)
    writer.add_file_type(
        LlamaFileType[f"MOSTLY_{blueprint.mix.name}" if blueprint.quantised else "ALL_F32"]
    )
    writer.add_quantization_version(2)
    adders: dict[type, Callable[[str, Any], None]] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        list: writer.add_array,
    }
    for key, value in blueprint.metadata.items():
        adders[type(value)](f"{blueprint.architecture}.{key}", value)
    blueprint.vocabulary.write(writer)
    writer.add_chat_template(blueprint.chat_template)
    return writer
