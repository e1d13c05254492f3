"""Lists the tensors in a safetensors or GGUF file of any kind of model, from its header."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from eke.errors import first_line
from eke.model.facts import checked_length, explained
from eke.model.header import HeaderError, not_gguf, read_header
from eke.model.types import BY_NUMBER

_PICKLED = (".ckpt", ".pt", ".pth", ".bin")


@dataclass(frozen=True)
class Weight:
    name: str
    kind: str  # fp32, fp16, bf16, fp8, int8 and so on, or one of GGUF's types
    size: int


def read_weights(path: Path) -> list[Weight]:
    with explained(path):
        if path.exists() and not path.is_file():
            raise HeaderError("is not a regular file. Give a safetensors or GGUF file.")
        with path.open("rb") as file:
            start = file.read(256)
            if start.startswith(b"GGUF"):
                file.seek(0)
                header = checked_length(read_header(file), path.stat().st_size)
                kinds = {n: re.sub(r"^f(\d+).*", r"fp\1", t.name) for n, t in BY_NUMBER.items()}
                return [Weight(t.name, kinds.get(t.type, "?"), t.size or 0) for t in header.tensors]
        if start[8:9] == b"{":
            return _safetensors(path)
        if path.suffix.lower() in _PICKLED:
            raise HeaderError("is a pickle, which has no header to read. Give its safetensors.")
        raise not_gguf(start, "is neither safetensors nor GGUF. Give a file of weights.")


def _safetensors(path: Path) -> list[Weight]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            slices = [(name, file.get_slice(name)) for name in file.keys()]  # noqa: SIM118
            return [_weight(name, part.get_dtype(), part.get_shape()) for name, part in slices]
    except SafetensorError as error:
        why = first_line(error)
        raise HeaderError(f"is truncated or damaged ({why}). Download it again.") from error


def _weight(name: str, dtype: str, shape: list[int]) -> Weight:
    match = re.match(r"([A-Z]+)(\d+)", dtype)
    letters, bits = (match[1], int(match[2])) if match else ("I", 8)  # BOOL
    kind = {"F": "fp", "BF": "bf"}.get(letters, "int")
    return Weight(name, f"{kind}{bits}", math.prod(shape) * bits // 8)
