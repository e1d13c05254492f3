"""Reads a log as blocks of whole lines in UTF-8, however it was saved."""

import codecs
import contextlib
import gzip
import io
import re
import select
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from eke.errors import BadInput, first_line
from eke.texts import decode_stream

BLOCK = 1 << 20
_COLOURS = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_SPELLED_ESCAPES = (b"\\u001b[", b"#033[", b"\\x1b[", b"^[[")  # by Docker, rsyslog and others
_NO_LOGS = {b"GGUF": "a model; give it with --model", b"PK\3\4": "a zip archive; unpack it"}
_NO_LOGS |= {b"ElfFile": "an event log; save it as text", b"LPKSHHRH": "a journal; use journalctl"}


def read_blocks(source: Path | str) -> Iterator[bytes]:
    """A file, or standard input for `-`. It may be compressed with gzip."""
    try:
        with contextlib.ExitStack() as stack:
            stdin = str(source) == "-"
            file = (
                sys.stdin.buffer
                if stdin
                else stack.enter_context(Path(source).expanduser().open("rb"))
            )
            if isinstance(file, io.BufferedReader) and file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            yield from _whole_lines(_utf8(file, str(source)))
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise BadInput(f"Cannot read {source} ({why}). Check the path and the file.") from error


def arrives(within: float) -> bool:
    """Whether standard input has bytes by then. It takes none."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        deadline, handle = time.monotonic() + within, msvcrt.get_osfhandle(sys.stdin.fileno())
        with contextlib.suppress(OSError):  # the pipe was closed, and is empty
            while not (waiting := _winapi.PeekNamedPipe(handle)[0]) and time.monotonic() < deadline:
                time.sleep(0.05)
            return bool(waiting)
        return False
    else:
        ready = select.select([sys.stdin], [], [], within)[0]
        return bool(
            ready and isinstance(file := sys.stdin.buffer, io.BufferedReader) and file.peek(1)
        )


def _utf8(file: IO[bytes], name: str) -> Iterator[bytes]:
    data = file.read(BLOCK)
    for start, what in _NO_LOGS.items():
        if data.startswith(start):
            raise BadInput(f"{name} is not a log. It is {what}.")
    return map(str.encode, decode_stream(data, iter(lambda: file.read(BLOCK), b"")))


def _whole_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """A line that is longer than a block is cut."""
    data = b""
    for piece in pieces:
        if data:
            end = data.rfind(b"\n") + 1 or max(0, len(data) - 1024)
            yield cleaned(data[:end])
            data = data[end:]
        data += piece
    yield cleaned(data)


def cleaned(block: bytes) -> bytes:
    """NULs come from PowerShell appending UTF-16 to a file that began otherwise."""
    block = block.translate(None, b"\0").replace(codecs.BOM_UTF8, b"").replace(b"\xc2\xa0", b" ")
    block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    for spelled in _SPELLED_ESCAPES:
        block = block.replace(spelled, b"\x1b[")
    return _COLOURS.sub(b"", block) if b"\x1b" in block else block
