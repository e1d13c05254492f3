"""Finds the model that a user names as MODEL, on disk or on Hugging Face."""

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
        repo, chosen = _chosen(source)
        shards = [hub.download(repo, name, progress) for name in shard_names(chosen)]
        return read_model(shards[0])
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
    """Returns the repository of `hf:owner/repo[:QUANT]`, and each matching model's first file."""
    match = re.fullmatch(r"hf:(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", source)
    if not match:
        raise BadInput(f"{source} is not a repository. Write hf:owner/repo or hf:owner/repo:QUANT.")
    repo, quant = match.groups()
    models = _models(hub.list_files(repo), source)
    if not (matching := _named(models, quant) if quant else models):
        raise BadInput(f"{repo} has no {quant} model. Choose from: {_listed(models)}.")
    return repo, matching


def _file(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        models = _models((entry.name for entry in path.iterdir()), str(path))
        path /= _only(models, str(path), "Name one file")
    return path


def _models(files: Iterable[str], place: str) -> list[str]:
    """Returns the first file of each model, leaving out projectors and hidden files."""
    wanted = (
        name
        for name in files
        if name.lower().endswith(".gguf")
        and not re.search(r"mmproj|imatrix\.gguf|(^|/)\.", name, re.IGNORECASE)
    )
    if not (models := sorted({shard_names(name)[0] for name in wanted})):
        raise BadInput(f"{place} holds no GGUF model. Give a .gguf file or a place that has one.")
    return models


def _only(models: list[str], place: str, fix: str) -> str:
    if len(models) > 1:
        raise BadInput(f"{place} holds {len(models)} models ({_listed(models)}). {fix}.")
    return models[0]


def _listed(models: list[str]) -> str:
    return ", ".join(models[:8]) + (", ..." if len(models) > 8 else "")


def _named(models: list[str], quant: str) -> list[str]:
    word = re.compile(rf"(^|[-_./]){re.escape(quant)}([-.]|$)", re.IGNORECASE)
    return [name for name in models if word.search(name)]


def _chosen(source: str) -> tuple[str, str]:
    repo, models = repository_models(source)
    if source == f"hf:{repo}":
        models = _named(models, DEFAULT_QUANT) or models
    return repo, _only(models, source, f"Choose one by its name, as in hf:{repo}:Q8_0")
