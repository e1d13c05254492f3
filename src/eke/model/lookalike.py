"""Writes a model with random weights and the same keys, tensors and types as another."""

import re
import struct
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eke.errors import BadInput
from eke.files import check_room, replacing
from eke.model.facts import Model
from eke.model.header import Header, Stream, TensorInfo, read_header
from eke.model.noise import Noise, can_fill
from eke.model.remote import RemoteFile
from eke.model.types import BY_NUMBER
from eke.progress import QUIET, Progress

_TOKENS, _KINDS = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_NORMAL = 1
# Printable ASCII, with the space and newline as SentencePiece and byte-level BPE spell them.
_PLAIN = re.compile("[ -~\n\u2581\u0120\u010a]+")


def write_lookalike(model: Model, path: Path, seed: int = 0, progress: Progress = QUIET) -> None:
    """A split model becomes one file. Memory use does not grow with the model's size."""
    _check(model, path)
    with first_file(model) as source:
        header = read_header(source, whole=(_TOKENS, _KINDS))
        keys = [span(source, *s) for key, s in header.spans.items() if not key.startswith("split.")]
    alignment = header.metadata.get("general.alignment", 32)
    names = {tensor.name for tensor in model.tensors}
    output = "output.weight" if "output.weight" in names else "token_embd.weight"
    noise, plain = Noise(seed), _plain_tokens(header)
    total, done = model.weights_bytes, 0

    with replacing(path) as partial, partial.open("wb") as file:
        check_room(path, total)
        file.write(encode_header(model.tensors, keys, alignment))
        for tensor in model.tensors:
            progress.doing(f"Writing {path.name}", done / total)
            file.writelines(noise.fill(tensor, plain if tensor.name == output else None))
            file.write(bytes(-file.tell() % alignment))
            done += tensor.size or 0


def encode_header(tensors: tuple[TensorInfo, ...], keys: list[bytes], alignment: int) -> bytes:
    """Builds a GGUF header from encoded keys, for tensors that follow it in this order."""
    parts, offset = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys)), *keys], 0
    for tensor in tensors:
        name, axes = tensor.name.encode(), len(tensor.shape)
        layout = f"<Q{len(name)}sI{axes}QIQ"
        parts.append(struct.pack(layout, len(name), name, axes, *tensor.shape, tensor.type, offset))
        offset += -(-(tensor.size or 0) // alignment) * alignment
    header = b"".join(parts)
    return header + bytes(-len(header) % alignment)


def _check(model: Model, path: Path) -> None:
    if not model.weights_bytes:
        raise BadInput(f"{model.path} lists no tensors. Give a file with the whole header.")
    for tensor in model.tensors:
        if not can_fill(tensor.type):
            raise BadInput(
                f"eke cannot write {tensor.name}'s storage type (number {tensor.type}). "
                "Choose another quantisation."
            )
        if tensor.shape and tensor.shape[0] % BY_NUMBER[tensor.type].values:
            raise BadInput(f"{tensor.name} has rows that its type cannot hold. Download it again.")
    if not model.repo and path.exists() and any(map(path.samefile, model.shards)):
        raise BadInput(f"{path} is the model itself. Give another file to write.")


def first_file(model: Model) -> AbstractContextManager[Stream]:
    return RemoteFile(model.repo, model.path.as_posix()) if model.repo else model.path.open("rb")


def span(source: Stream, start: int, end: int) -> bytes:
    source.seek(start)
    return source.read(end - start)


def _plain_tokens(header: Header) -> NDArray[np.bool_]:
    tokens = header.metadata.get(_TOKENS, ())
    kinds = header.metadata.get(_KINDS, [_NORMAL] * len(tokens))
    pairs = zip(tokens, kinds, strict=False)
    return np.array([kind == _NORMAL and bool(_PLAIN.fullmatch(str(t))) for t, kind in pairs], bool)
