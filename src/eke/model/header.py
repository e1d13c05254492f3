"""Parses one GGUF header. The gguf reader takes seconds on a vocabulary and trusts every count."""

import math
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

MAX_HEADER_BYTES = 256 << 20
MAX_KEYS = MAX_TENSORS = 1 << 16
MAX_ARRAY_ITEMS = 1 << 22
MAX_KEPT_ITEMS = 4096

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class HeaderError(ValueError):
    """Completes the sentence "<file> ...", and ends with the fix."""


@dataclass(frozen=True)
class LongArray:
    """Stands for an array too long to keep, such as a vocabulary."""

    count: int

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # fastest axis first, as stored
    type: int
    offset: int  # from the start of its file's data
    size: int | None  # in bytes; None for a type newer than the gguf package


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]
    data_start: int

    @property
    def file_bytes(self) -> int:
        """How long the file must be to hold its tensors."""
        return max((self.data_start + t.offset + (t.size or 1) for t in self.tensors), default=0)


def _damaged(what: str) -> HeaderError:
    return HeaderError(f"has a damaged header ({what}). Download it again.")


class _Reader:
    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.buffer = b""
        self.at = 0  # in the buffer
        self.dropped = 0  # bytes before the buffer

    def need(self, count: int) -> None:
        missing = self.at + count - len(self.buffer)
        if missing <= 0:
            return
        if self.dropped + self.at + count > MAX_HEADER_BYTES:
            raise _damaged(f"it claims more than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        self.buffer = self.buffer[self.at :] + self.stream.read(max(missing, 1 << 20))
        self.dropped += self.at
        self.at = 0
        if len(self.buffer) < count:
            raise HeaderError("is truncated: it ends inside its header. Download it again.")

    def take(self, count: int) -> bytes:
        self.need(count)
        self.at += count
        return self.buffer[self.at - count : self.at]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def integer(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count = self.integer(code)
        if count > limit:
            raise _damaged(f"{count} {what}; the limit is {limit}")
        return count

    def string(self) -> str:
        return self.take(self.integer("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self.array(self.integer("I"), self.count("items in an array", MAX_ARRAY_ITEMS))
        if kind not in _NUMBERS:
            raise _damaged(f"unknown value type {kind}")
        return self.numbers(_NUMBERS[kind], 1)[0]

    def array(self, kind: int, count: int) -> tuple[Any, ...] | LongArray:
        if kind != _STRING and kind not in _NUMBERS:
            raise _damaged(f"an array of type {kind}")
        if count <= MAX_KEPT_ITEMS:
            if kind == _STRING:
                return tuple(self.string() for _ in range(count))
            return self.numbers(_NUMBERS[kind], count)
        if kind == _STRING:
            for _ in range(count):
                self.need(8)
                length = 8 + _LENGTH.unpack_from(self.buffer, self.at)[0]
                self.need(length)
                self.at += length
        else:
            self.take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return LongArray(count)

    def tensor(self, type_sizes: dict[int, tuple[int, int]]) -> Tensor:
        name = self.string()
        shape = self.numbers("Q", self.count("axes in a tensor", 4, "I"))
        kind, offset = self.integer("I"), self.integer("Q")
        size = None
        if kind in type_sizes:
            values, block_bytes = type_sizes[kind]
            size = math.prod(shape) // values * block_bytes
        return Tensor(name, shape, kind, offset, size)


def _not_gguf(start: bytes) -> HeaderError:
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    if not start:
        return HeaderError("is empty. Download it again.")
    if text.startswith(b"<"):
        return HeaderError("is a web page, not a model. Download the file that the page links to.")
    if text.startswith(b"version ") and b"git-lfs" in text:
        return HeaderError("is a Git LFS pointer, not the model. Run `git lfs pull`.")
    return HeaderError("is not a GGUF file. Give a model in llama.cpp's format.")


def read_header(stream: BinaryIO) -> Header:
    """Reads from the start of `stream`, and at most 1 MiB past the header's end."""
    reader = _Reader(stream)
    reader.buffer = stream.read(256)
    if not reader.buffer.startswith(b"GGUF"):
        raise _not_gguf(reader.buffer)
    reader.take(4)
    version = reader.integer("I")
    if version not in (2, 3):
        what = "is big-endian" if version in (2 << 24, 3 << 24) else f"is GGUF version {version}"
        raise HeaderError(f"{what}. Use a little-endian file of version 2 or 3.")
    tensor_count, key_count = reader.count("tensors", MAX_TENSORS), reader.count("keys", MAX_KEYS)
    metadata = {reader.string(): reader.value(reader.integer("I")) for _ in range(key_count)}

    from gguf import GGML_QUANT_SIZES

    type_sizes = {int(kind): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
    tensors = tuple(reader.tensor(type_sizes) for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise _damaged("a bad alignment")
    end = reader.dropped + reader.at
    return Header(metadata, tensors, end + -end % alignment)
