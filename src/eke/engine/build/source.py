"""Gets llama.cpp's source from its repository, a folder or an archive."""

import contextlib
import hashlib
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Self

from eke.errors import BadInput, first_line
from eke.hardware.commands import output

REPOSITORY = "https://github.com/ggml-org/llama.cpp"
MAX_BYTES, MAX_FILES = 4 << 30, 200_000  # of an unpacked archive
_MARK = "ggml/CMakeLists.txt"
_UNREADABLE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, NotImplementedError)

Member = tuple[str, int, int, Callable[[], IO[bytes] | None]]  # name, size, mode, opener
Step = Callable[[Sequence[str], str], None]  # runs a command, for a purpose


@dataclass(frozen=True)
class Source:
    path: Path | None = None  # None is llama.cpp's own repository
    ref: str | None = None

    @classmethod
    def of(cls, path: Path | str | None = None, ref: str | None = None) -> Self:
        """Checks what can be checked at once, and changes nothing."""
        if ref is not None and not re.fullmatch(r"\w[\w./+-]{0,199}", ref, re.ASCII):
            raise BadInput(f"{ref!r} is no tag, branch or commit. Write it like --ref b9222.")
        if path is None:
            return cls(None, ref)
        # llama.cpp's CMake files go wrong when the source is reached through a symbolic link.
        if not (found := Path(path).expanduser().resolve()).exists():
            raise BadInput(f"There is no {found}. Give llama.cpp's folder, or an archive of it.")
        if ref and not (found / ".git").exists():
            raise BadInput(f"{found} is no git clone, so it has no {ref}. Drop --ref.")
        if (
            ref
            and shutil.which("git")
            and not output(["git", "-C", found, "rev-parse", "--verify", ref])
        ):
            raise BadInput(f"{found} has no {ref}. Fetch it there, or choose another --ref.")
        if found.is_file():
            with _members(found) as members:
                _root(found, members)
        elif not ref and not _is_llama(found):
            raise BadInput(f"{found} is not llama.cpp's source. Give the folder that holds ggml/.")
        return cls(found, ref)

    def __str__(self) -> str:
        return f"{self.path or REPOSITORY}" + f" at {self.ref}" * bool(self.ref)

    @property
    def needs_git(self) -> bool:
        return self.path is None or self.ref is not None

    @property
    def in_place(self) -> bool:
        """A folder is built where it is, and nothing is written into it."""
        return not self.needs_git and self.path is not None and self.path.is_dir()

    def folder(self, work: Path) -> Path:
        return self.path if self.in_place and self.path else work / "source"

    def fetching(self, work: Path) -> list[list[str]]:
        git, origin = ["git", "-C", str(self.folder(work))], str(self.path or REPOSITORY)
        return [
            ["git", "init", "--quiet", str(self.folder(work))],
            [*git, "fetch", "--depth", "1", origin, self.ref or "HEAD"],
            [*git, "-c", "core.longpaths=true", "checkout", "--quiet", "--force", "FETCH_HEAD"],
        ] * self.needs_git

    def obtain(self, work: Path, step: Step) -> str:
        """Fills `folder(work)`, and returns a short name for what it holds."""
        folder = self.folder(work)
        for argv in self.fetching(work):
            step(argv, f"Fetching {self}")
        if self.needs_git:
            if not _is_llama(folder):
                raise BadInput(f"{self} is not llama.cpp, or too old. Choose another --ref.")
            commit = output(["git", "-C", folder, "rev-parse", "--short=8", "HEAD"]).strip()
            return self.ref if self.ref and re.fullmatch(r"b\d+", self.ref) else commit
        assert self.path
        if self.in_place:
            return "local"
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
        if not (stamp := work / f"unpacked-{digest}").exists():  # else a build resumes
            for old in work.glob("unpacked-*"):
                old.unlink()
            unpack(self.path, folder)
            stamp.touch()
        return digest


def unpack(archive: Path, folder: Path) -> None:
    """Unpacks the plain files of the llama.cpp inside the archive, wherever that lies."""
    shutil.rmtree(folder, ignore_errors=True)
    with _members(archive) as members:
        root = _root(archive, members)
        for name, _, mode, opened in members:
            parts = PurePosixPath(name.removeprefix(root)).parts
            safe = parts and not any(
                part in ("..", "/") or set(part) & set(":\\") for part in parts
            )
            if safe and name.startswith(root) and (data := opened()):
                (target := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                with data, target.open("wb") as file:
                    shutil.copyfileobj(data, file)
                target.chmod(0o755 if mode & 0o100 else 0o644)


def _is_llama(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in ("CMakeLists.txt", _MARK))  # noqa: PTH113


def _root(archive: Path, members: list[Member]) -> str:
    names = {name for name, *_ in members}
    roots = [name.removesuffix(_MARK) for name in names if f"/{name}".endswith(f"/{_MARK}")]
    if not (whole := [root for root in roots if f"{root}CMakeLists.txt" in names]):
        raise BadInput(f"{archive} does not hold llama.cpp's source. Give a source archive.")
    return min(whole, key=len)


@contextlib.contextmanager
def _members(archive: Path) -> Iterator[list[Member]]:
    def listed(members: Iterator[Member]) -> list[Member]:
        found, size = list[Member](), 0
        for member in members:
            found.append(member)
            if (size := size + member[1]) > MAX_BYTES or len(found) > MAX_FILES:
                limits = f"{MAX_BYTES >> 30} GiB or {MAX_FILES:,} files"
                raise BadInput(f"{archive} unpacks to over {limits}. Give the source alone.")
        return found

    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as z:
                files = (i for i in z.infolist() if not i.is_dir())
                yield listed(
                    (i.filename, i.file_size, i.external_attr >> 16, partial(z.open, i))
                    for i in files
                )
        else:
            with tarfile.open(archive) as t:
                yield listed(
                    (i.name, i.size, i.mode, partial(t.extractfile, i)) for i in t if i.isfile()
                )
    except _UNREADABLE as error:
        why = first_line(error).rstrip(":")
        raise BadInput(f"{archive} is no whole zip or tar ({why}). Download it again.") from error
