"""Reads a log of any size as blocks of whole lines, without colours or carriage returns."""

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

from eke.errors import BadInput, first_line
from eke.texts import as_utf8, open_input

BLOCK = 1 << 20
_COLOURS = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_SPELLED_ESCAPES = (b"\\u001b[", b"#033[", b"\\x1b[", b"^[[")  # by Docker, rsyslog and others
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NO_LOGS = {b"GGUF": "a model; give it with --model", b"PK\3\4": "a zip archive; unpack it"}
_NO_LOGS |= {b"ElfFile": "an event log; save it as text", b"LPKSHHRH": "a journal; use journalctl"}


def read_blocks(source: Path | str) -> Iterator[bytes]:
    """Reads a file, or standard input for `-`. It may be compressed with gzip."""
    try:
        with open_input(source) as raw:
            zipped = isinstance(raw, io.BufferedReader) and raw.peek(2).startswith(b"\x1f\x8b")
            read = gzip.open(raw).read if zipped else raw.read  # noqa: SIM115
            first = read(max(map(len, _NO_LOGS)))
            for start, what in _NO_LOGS.items():
                if first.startswith(start):
                    raise BadInput(f"{source} is not a log. It is {what}.")
            yield from _whole_lines(as_utf8(first, iter(lambda: read(BLOCK), b"")))
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise BadInput(f"Cannot read {source} ({why}). Check the path and the file.") from error


def arrives(within: float) -> bool:
    """Tells whether standard input has bytes within this many seconds, without consuming any."""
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
        file, ready = sys.stdin.buffer, select.select([sys.stdin], [], [], within)[0]
        return bool(ready and isinstance(file, io.BufferedReader) and file.peek(1))


def _whole_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Moves each cut between pieces to the end of a line, unless the line is longer than one."""
    data = b""
    for piece in pieces:
        if data:
            end = data.rfind(b"\n") + 1 or max(0, len(data) - 1024)
            yield cleaned(data[:end])
            data = data[end:]
        data += piece
    yield cleaned(data)


def cleaned(block: bytes) -> bytes:
    """Removes what terminals and editors add. NULs come from PowerShell appending UTF-16."""
    block = block.translate(None, b"\0")
    for mark in _BYTE_ORDER_MARKS:
        block = block.replace(mark, b"")
    block = block.replace(b"\xc2\xa0", b" ").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    for spelled in _SPELLED_ESCAPES:
        block = block.replace(spelled, b"\x1b[")
    return _COLOURS.sub(b"", block) if b"\x1b" in block else block
