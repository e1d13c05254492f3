"""From what a user types as MODEL to a model on disk."""

import re
from collections.abc import Iterable
from pathlib import Path

from eke.errors import BadInput
from eke.model import hub
from eke.model.facts import Model, read_model, shard_names
from eke.progress import QUIET, Progress

DEFAULT_QUANT = "Q4_K_M"


def open_model(source: str | Path | None = None, progress: Progress = QUIET) -> Model:
    """Opens a GGUF file, a shard, a folder with one model or `hf:owner/repo[:QUANT]`.

    None opens the sample model. Whatever is not on disk yet is downloaded.
    """
    if source is None:
        from eke.model.sample import sample_model

        return read_model(sample_model(progress))
    if isinstance(source, str) and source.startswith("hf:"):
        return read_model(_download(source, progress))
    return read_model(_file(source))


def open_headers(source: str | Path | None, progress: Progress = QUIET) -> Model:
    """Like `open_model`, but downloads no weights, and accepts a file that has none."""
    if source is None:
        return open_model(None, progress)
    if isinstance(source, str) and source.startswith("hf:"):
        from eke.model.remote import read_remote

        repo, name = _chosen(source)
        progress.doing(f"Reading the header of {name}")
        return read_remote(repo, name)
    return read_model(_file(source), header_only=True)


def repository_models(source: str) -> tuple[str, list[str]]:
    """The repository of `hf:owner/repo[:QUANT]`, and the first file of each model meant."""
    repo, quant = _parse(source)
    models = _some(_models(hub.list_files(repo)), source)
    return repo, _matching(repo, models, quant) if quant else models


def _file(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        path /= _only(_models(entry.name for entry in path.iterdir()), str(path), "Name one file")
    return path


def _models(files: Iterable[str]) -> list[str]:
    """The first file of each model, leaving out projectors and hidden files."""
    wanted = (
        name
        for name in files
        if name.lower().endswith(".gguf")
        and not re.search(r"mmproj|imatrix\.gguf|(^|/)\.", name, re.IGNORECASE)
    )
    return sorted({shard_names(name)[0] for name in wanted})


def _some(models: list[str], place: str) -> list[str]:
    if not models:
        raise BadInput(f"{place} holds no GGUF model. Give a .gguf file or a place that has one.")
    return models


def _only(models: list[str], place: str, fix: str) -> str:
    if len(_some(models, place)) > 1:
        raise BadInput(f"{place} holds {len(models)} models ({_listed(models)}). {fix}.")
    return models[0]


def _listed(models: list[str]) -> str:
    return ", ".join(models[:8]) + (", ..." if len(models) > 8 else "")


def _parse(source: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"hf:(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", source)
    if not match:
        raise BadInput(f"{source} is not a repository. Write hf:owner/repo or hf:owner/repo:QUANT.")
    return match[1], match[2]


def _named(models: list[str], quant: str) -> list[str]:
    word = re.compile(rf"(^|[-_./]){re.escape(quant)}([-.]|$)", re.IGNORECASE)
    return [name for name in models if word.search(name)]


def _matching(repo: str, models: list[str], quant: str) -> list[str]:
    if not (matching := _named(models, quant)):
        raise BadInput(f"{repo} has no {quant} model. Choose from: {_listed(models)}.")
    return matching


def _chosen(source: str) -> tuple[str, str]:
    repo, models = repository_models(source)
    if not _parse(source)[1]:
        models = _named(models, DEFAULT_QUANT) or models
    return repo, _only(models, source, f"Choose one by its name, as in hf:{repo}:Q8_0")


def _download(source: str, progress: Progress) -> Path:
    repo, chosen = _chosen(source)
    first, *_ = [hub.download(repo, name, progress) for name in shard_names(chosen)]
    return first
