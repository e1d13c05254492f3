"""Turns the files that users write, paste or save into text."""

import codecs
import itertools
import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO

from eke.errors import BadInput

MAX_BYTES = 4 << 20
_ANY_BYTES = "latin-1"  # every byte is valid in it, so the library never has to guess


def decode(data: bytes) -> tuple[str, str | None]:
    """Returns the text and its encoding. A byte order mark comes before the encodings listed."""
    from bs4.dammit import UnicodeDammit

    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it takes empty text for a failure
    found = UnicodeDammit(data, user_encodings=["utf-8", "cp1252", _ANY_BYTES])
    return found.unicode_markup or "", found.original_encoding


def open_input(source: Path | str) -> AbstractContextManager[IO[bytes]]:
    if str(source) == "-":
        return nullcontext(sys.stdin.buffer)
    return Path(source).expanduser().open("rb")


def read_text(source: Path | str) -> str:
    """Reads a file, or standard input for `-`, in any usual encoding. Each line ends with \\n."""
    try:
        with open_input(source) as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {source} ({error.strerror}). Check the path.") from error
    if len(data) > MAX_BYTES:
        raise BadInput(f"{source} is over {MAX_BYTES >> 20} MiB, the limit. Give a smaller file.")
    text, encoding = decode(data)
    if encoding == _ANY_BYTES or "\0" in text:
        raise BadInput(f"{source} is not text that eke can read. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def as_utf8(first: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    """Converts a stream of UTF-16 or UTF-32 to UTF-8, so that it can be searched as bytes.

    Any other stream is left as it is, since a log may mix encodings by line.
    """
    from bs4.dammit import EncodingDetector

    first, encoding = EncodingDetector.strip_byte_order_mark(first)
    pieces = itertools.chain([first], rest)
    if encoding is None or encoding == "utf-8":
        return pieces
    return map(str.encode, codecs.iterdecode(pieces, encoding, "replace"))


def printable(text: str) -> str:
    """Replaces control characters, which could garble a terminal or a chart."""
    return "".join(char if char.isprintable() else "?" for char in text)
