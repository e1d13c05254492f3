"""Finds NCCL, NVIDIA's library for sharing a tensor's work among cards on Linux."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from eke.engine.binary.probe import Engine, engine_files
from eke.engine.binary.strings import search
from eke.hardware.commands import output


@dataclass(frozen=True)
class Nccl:
    library: Path
    version: str | None
    cuda: int | None  # the major release that it was built for

    def __str__(self) -> str:
        return f"NCCL {self.version} for CUDA {self.cuda}" if self.cuda else "NCCL"

    @property
    def headers(self) -> Path | None:
        places = (parent / "include" for parent in self.library.parents[1:3])
        return next((place for place in places if (place / "nccl.h").exists()), None)


def installed(prefixes: Iterable[Path] = ()) -> Iterator[Nccl]:
    """Yields the libraries under `prefixes`, and then those that the loader would find."""
    roots = [*prefixes, *(Path(root) for root in [os.environ.get("NCCL_ROOT")] if root)]
    folders = [root / name for root in roots for name in ("lib", "lib64")]
    folders += map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    known = re.findall(r"=> (/.*libnccl\.so\.2)$", output(["/sbin/ldconfig", "-p"]), re.MULTILINE)
    for path in dict.fromkeys(
        [*(folder / "libnccl.so.2" for folder in folders), *map(Path, known)]
    ):
        if os.path.isfile(path):  # noqa: PTH113
            yield _read(path)


def loaded_by(engine: Engine) -> Nccl | None:
    """Asks the loader which library it takes, since a build may name folders of its own."""
    users = [path for path in engine_files(engine.path) if "ggml-cuda" in path.name]
    variables = (f"{name}={value}" for name, value in engine.env.items())
    listing = output(["env", *variables, "ldd", *(users or [engine.server])])
    named = re.search(r"libnccl\.so\.2 => (/.*) \(0x", listing)
    return _read(Path(named[1])) if named else next(installed([engine.path.parent]), None)


def _read(path: Path) -> Nccl:
    said = search(path, rb"NCCL version (\d[\d.]*)\+cuda(\d+)")
    return Nccl(path, said[0], int(said[1])) if said else Nccl(path, None, None)
