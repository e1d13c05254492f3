"""Installs conda-forge's llama.cpp, without conda."""

import contextlib
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from eke.engine.binary import cuda
from eke.errors import BadInput, EkeError, first_line
from eke.files import data_dir, replacing
from eke.findings import Finding
from eke.hardware import Gpu, Machine
from eke.progress import QUIET, Progress

if TYPE_CHECKING:
    from rattler import RepoDataRecord

_CHANNELS = ["conda-forge"]
RECEIPT = "eke-engine.json"  # written last, so a prefix without one is unfinished


def installed_engines() -> list[Path]:
    """Lists the finished prefixes, the last installed first. Variants come after all others."""
    receipts = data_dir("engines").glob(f"*/{RECEIPT}")
    ordered = sorted(receipts, key=lambda r: (bool(_variant_of(r)), -r.stat().st_mtime_ns))
    return [receipt.parent for receipt in ordered]


def variants_of(folder: Path) -> list[Path]:
    """Returns the prefixes that were built to be compared with the engine in this folder."""
    return [p for p in installed_engines() if _variant_of(p / RECEIPT) == folder.parent.name]


def _variant_of(receipt: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads(receipt.read_bytes())["variant_of"])
    return None


def install_engine(
    machine: Machine, progress: Progress = QUIET, *, version: str | None = None, cpu: bool = False
) -> Path:
    """Installs the newest build that suits the machine, or that `version`; returns its prefix."""
    import asyncio

    from filelock import FileLock

    if version is not None and not re.fullmatch(r"b?\d[\d.]*", version):
        raise BadInput(f"{version!r} is not a llama.cpp version. Give a number, such as 7880.")
    spec = f"llama.cpp =={version.removeprefix('b')}" if version else "llama.cpp *"
    progress.doing("Looking for llama.cpp on conda-forge")
    with FileLock(data_dir("engines") / "install.lock"):
        try:
            return asyncio.run(_Installer(spec, () if cpu else machine.gpus, progress).run())
        except EkeError:
            raise
        except Exception as error:  # rattler's errors share no base class
            raise EkeError(
                f"Cannot install llama.cpp from conda-forge ({first_line(error)}). "
                "Check the network, or give a build with --engine."
            ) from error


class _Installer:
    def __init__(self, spec: str, gpus: tuple[Gpu, ...], progress: Progress) -> None:
        import rattler

        self.spec, self.gpus, self.progress = spec, gpus, progress
        self.gateway = rattler.Gateway(cache_dir=data_dir("cache", "conda", "index"))

    async def run(self) -> Path:
        records = await self.cuda_build() if self.gpus else None
        if self.gpus and not records:
            cards = " and ".join(gpu.name for gpu in self.gpus)
            evidence = f"No CUDA build on conda-forge runs on {cards} with this driver."
            advice = "eke installs the CPU build; eke engine build makes one for the card."
            self.progress.found(Finding("no-cuda-build", "warning", evidence, advice))
        records = records or await self.solve(f"{self.spec} cpu*")
        if not records:
            raise BadInput(
                f"conda-forge has no {self.spec.removesuffix(' *')} for this system. "
                "Choose another version, or give a build with --engine."
            )
        engine = next(record for record in records if record.name.normalized == "llama.cpp")
        prefix = data_dir("engines") / f"llama.cpp-{engine.version}-{engine.build}"
        if not (prefix / RECEIPT).exists():
            shutil.rmtree(prefix, ignore_errors=True)
        await self.unpack(records, prefix, f"Installing {prefix.name}")
        with replacing(prefix / RECEIPT) as partial:
            partial.write_text(json.dumps({"version": 1, "package": engine.file_name}))
        return prefix

    async def cuda_build(self) -> "list[RepoDataRecord] | None":
        """Looks inside the newest build of each CUDA release until one has code for every card."""
        import rattler

        groups = await self.gateway.query(
            _CHANNELS, [rattler.Subdir.current()], [f"{self.spec} cuda*"], recursive=False
        )
        offered = {cuda.release_of(str(record.build)) for group in groups for record in group}
        for major, minor in cuda.releases_to_try(filter(None, offered), self.gpus):
            records = await self.solve(f"{self.spec} cuda{major}{minor}*")
            if not records:
                continue
            package = [record for record in records if record.name.normalized == "llama.cpp"]
            with tempfile.TemporaryDirectory(dir=data_dir("cache")) as scratch:
                await self.unpack(package, Path(scratch), f"Checking {package[0].file_name}")
                oldest = cuda.oldest_compute(Path(scratch))
            if oldest is None or all(gpu.compute >= oldest for gpu in self.gpus):
                return records
        return None

    async def solve(self, spec: str) -> "list[RepoDataRecord] | None":
        import rattler
        from rattler.exceptions import SolverError

        overrides = rattler.VirtualPackageOverrides.from_env()
        if self.gpus:
            major, minor = min(gpu.driver_cuda for gpu in self.gpus)
            overrides.cuda = rattler.Override.string(f"{major}.{minor}")
        system = rattler.VirtualPackage.detect(overrides)
        try:
            return await rattler.solve(_CHANNELS, [spec], self.gateway, virtual_packages=system)
        except SolverError:
            return None

    async def unpack(self, records: "list[RepoDataRecord]", prefix: Path, doing: str) -> None:
        import rattler

        sizes = {record.name.normalized: record.size or 1 for record in records}
        names, done, progress = list(sizes), dict.fromkeys(sizes, 0), self.progress

        class Reporter(rattler.InstallerReporter):
            def on_populate_cache_start(self, operation: int, package_name: str) -> int:
                return names.index(package_name)

            def on_download_start(self, cache_entry: int) -> int:
                return cache_entry

            def on_download_progress(self, index: int, received: int, total: int | None) -> None:
                done[names[index]] = received
                progress.doing(doing, sum(done.values()) / sum(sizes.values()))

            def on_populate_cache_complete(self, cache_entry: int) -> None:
                self.on_download_progress(cache_entry, sizes[names[cache_entry]], None)

        cache = data_dir("cache", "conda", "packages")
        reporter = Reporter()  # type: ignore[abstract]
        await rattler.install(records, prefix, cache_dir=cache, reporter=reporter)
