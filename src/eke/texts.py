"""Reads the text files that users write or paste."""

import sys
from pathlib import Path

from eke.errors import BadInput

MAX_BYTES = 4 << 20


def read_text(source: Path | str) -> str:
    """A file, or standard input for `-`, in any usual encoding and with \\n for each line's end."""
    from charset_normalizer import from_bytes

    try:
        with sys.stdin.buffer if str(source) == "-" else Path(source).expanduser().open("rb") as f:
            data = f.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {source} ({error.strerror}). Check the path.") from error
    if len(data) > MAX_BYTES:
        raise BadInput(f"{source} is over {MAX_BYTES >> 20} MiB, the limit. Give a smaller file.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        guess = from_bytes(data, cp_isolation=["utf_16", "utf_32", "cp1252"]).best()
        text = "\0" if guess is None else str(guess)
    if "\0" in text:
        raise BadInput(f"{source} is not text that eke can read. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
