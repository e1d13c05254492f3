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
    path = Path(source).expanduser()
    if path.is_dir():
        path /= _only(_models(entry.name for entry in path.iterdir()), str(path), "Name one file")
    return read_model(path)


def _models(files: Iterable[str]) -> list[str]:
    """The first file of each model, leaving out projectors and hidden files."""
    wanted = (
        name
        for name in files
        if name.lower().endswith(".gguf")
        and not re.search(r"mmproj|imatrix\.gguf|(^|/)\.", name, re.IGNORECASE)
    )
    return sorted({shard_names(name)[0] for name in wanted})


def _only(models: list[str], place: str, fix: str) -> str:
    if not models:
        raise BadInput(f"{place} holds no GGUF model. Give a .gguf file or a place that has one.")
    if len(models) > 1:
        raise BadInput(f"{place} holds {len(models)} models ({_listed(models)}). {fix}.")
    return models[0]


def _listed(models: list[str]) -> str:
    return ", ".join(models[:8]) + (", ..." if len(models) > 8 else "")


def _download(source: str, progress: Progress) -> Path:
    match = re.fullmatch(r"hf:(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", source)
    if not match:
        raise BadInput(f"{source} is not a repository. Write hf:owner/repo or hf:owner/repo:QUANT.")
    repo, quant = match.groups()
    models = _models(hub.list_files(repo))
    word = re.compile(rf"(^|[-_./]){re.escape(quant or DEFAULT_QUANT)}([-.]|$)", re.IGNORECASE)
    matching = [name for name in models if word.search(name)]
    if quant and models and not matching:
        raise BadInput(f"{repo} has no {quant} model. Choose from: {_listed(models)}.")
    chosen = _only(matching or models, source, f"Choose one by its name, as in hf:{repo}:Q8_0")
    first, *_ = [hub.download(repo, name, progress) for name in shard_names(chosen)]
    return first
