"""Supplies real text that never repeats itself, from Python's own documentation and library.

Made-up sentences would flatter speculation, and every Python brings these along.
"""

import contextlib
import functools
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from eke.errors import EkeError

_MAX_CHARACTERS = 4 << 20


@functools.cache
def prose() -> tuple[str, ...]:
    """Returns paragraphs of the language reference, without its grammars, tables and examples."""
    with contextlib.suppress(ImportError):
        from pydoc_data.topics import topics

        blocks = (b for name in sorted(topics) for b in topics[name].split("\n\n"))
        plain = (" ".join(b.split()) for b in blocks if b[:1].isalpha() and len(b) > 160)
        return _distinct(plain)
    return code()


@functools.cache
def code() -> tuple[str, ...]:
    """Returns blocks of source, from the standard library or else from eke."""
    return _distinct(_blocks(Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]))


def _blocks(library: Path, package: Path) -> Iterator[str]:
    for path in (*sorted(library.glob("[a-z]*.py")), *sorted(package.rglob("*.py"))):
        with contextlib.suppress(OSError, UnicodeError):
            blocks = re.split(r"\n\s*\n", path.read_text(encoding="ascii"))
            yield from (b for b in blocks if re.match(r" *(def|class|if|for|try)\b", b))


def _distinct(blocks: Iterable[str]) -> tuple[str, ...]:
    """Leaves out a block that begins or ends like an earlier one."""
    kept, ends, size = [], set[str](), 0
    for block in blocks:
        if ends.isdisjoint(its := (block[:60], block[-60:])):
            ends.update(its)
            kept.append(block)
            size += len(block)
            if size > _MAX_CHARACTERS:
                break
    if not kept:
        raise EkeError("This Python has no library to take text from. Give --prompts FILE.")
    return tuple(kept)
