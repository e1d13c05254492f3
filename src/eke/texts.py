"""Turns the files that users write, paste or save into text."""

import codecs
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from eke.errors import BadInput

MAX_BYTES = 4 << 20


def read_text(source: Path | str) -> str:
    """Reads a file, or standard input for `-`, in any usual encoding. Each line ends with \\n."""
    from bs4.dammit import UnicodeDammit

    try:
        with sys.stdin.buffer if str(source) == "-" else Path(source).expanduser().open("rb") as f:
            data = f.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {source} ({error.strerror}). Check the path.") from error
    if len(data) > MAX_BYTES:
        raise BadInput(f"{source} is over {MAX_BYTES >> 20} MiB, the limit. Give a smaller file.")
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup
    if text is None or "\0" in text:
        raise BadInput(f"{source} is not text that eke can read. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_stream(first: bytes, rest: Iterator[bytes]) -> Iterator[str]:
    """Decodes a file that is too large to read whole."""
    from bs4.dammit import EncodingDetector

    first, encoding = EncodingDetector.strip_byte_order_mark(first)
    return codecs.iterdecode(itertools.chain([first], rest), encoding or "utf-8", "replace")
