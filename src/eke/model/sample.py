"""The sample models: small trained ones, converted from safetensors without PyTorch."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from eke.errors import BadInput
from eke.files import data_dir
from eke.model import hub
from eke.model.checkpoint import Checkpoint
from eke.model.facts import read_model
from eke.model.mixes import Q8_0, Mix, favoured_layers, q4_k_m
from eke.model.vocabulary import SAMPLE_REPO, download_vocabulary
from eke.model.writer import Blueprint, write_model
from eke.progress import QUIET, Progress


@dataclass(frozen=True)
class _Sample:
    repo: str
    name: str
    pre_tokenizer: str
    mix: Mix


_SAMPLES = {
    "dense": _Sample(SAMPLE_REPO, "SmolLM2 135M Instruct", "smollm", Q8_0),
    "moe": _Sample(
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "Granite 3.1 1B A400M Instruct",
        "refact",
        q4_k_m(favoured_layers(24), tied=True),
    ),
}


def sample_model(
    progress: Progress = QUIET, kind: str = "dense", folder: Path | None = None
) -> Path:
    """Returns a sample's path, in `folder` or among eke's models. A missing one is converted.

    "dense" downloads 270 MB and writes 145 MB; "moe" downloads 2.7 GB and writes 820 MB.
    """
    if kind not in _SAMPLES:
        raise BadInput(f"There is no sample {kind!r}. Choose from: {', '.join(_SAMPLES)}.")
    sample = _SAMPLES[kind]
    path = (folder or data_dir("models")) / f"{sample.repo.split('/')[1]}-{sample.mix.name}.gguf"
    with FileLock(path.with_suffix(".lock")):
        try:
            read_model(path)
        except BadInput:
            _convert(sample, path, progress)
    return path


def _convert(sample: _Sample, path: Path, progress: Progress) -> None:
    config, tokenizer = (
        json.loads(hub.download(sample.repo, name, progress).read_bytes())
        for name in ("config.json", "tokenizer_config.json")
    )
    checkpoint = Checkpoint(hub.download(sample.repo, "model.safetensors", progress), config)
    blueprint = Blueprint(
        name=sample.name,
        architecture=checkpoint.architecture,
        metadata=checkpoint.metadata(),
        vocabulary=replace(
            download_vocabulary(sample.repo, progress),
            pre_tokenizer=sample.pre_tokenizer,
            start=tokenizer["bos_token"],
            end=tokenizer["eos_token"],
        ),
        chat_template=tokenizer["chat_template"],
        shapes=checkpoint.shapes(),
        mix=sample.mix,
    )
    write_model(path, blueprint, checkpoint.values, progress)
