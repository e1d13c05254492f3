"""Sorts the weights of an image or video pipeline by the stage that uses them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from eke.errors import BadInput
from eke.model.weights_file import Weight, read_weights

MAX_FILES = 256
_SUFFIXES = (".safetensors", ".sft", ".gguf")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
# A whole checkpoint names its parts.
_PARTS = {
    "diffusion model": r"model\.diffusion_model\.",
    "VAE": r"first_stage_model\.|(audio_)?vae\.|vocoder\.",
    "text encoder": r"cond_stage_model\.|conditioner\.|text_encoders?[._]",
}
# Otherwise a file's role is the first that some tensor's name shows.
_SIGNS = {
    "adapter": r"lokr_|hada_w1|^control_(model|layers)\.|controlnet_|input_hint|ip_adapter",
    "diffusion model": r"(double|single|joint|input|transformer)_blocks\.|t_embedder|adaln"
    r"|^(?!(de|en)coder\.).*time(step)?_(in\b|emb|text|proj)",
    "VAE": r"^(decoder|encoder)\.(conv_?(in|1)|up|down|mid)|quant_conv|taesd",
    "text encoder": r"embed_tokens|token_embd|(?<!textual\.)token_embedding|word_embed"
    r"|^shared\.weight|encoder\.block\.",
    "image encoder": r"vision_model\.|^visual\.|^v\.blk\.",
}


@dataclass(frozen=True)
class Component:
    name: str
    role: str  # one of _SIGNS, or "unknown"
    kinds: dict[str, int]  # bytes of each number format

    @property
    def size(self) -> int:
        return sum(self.kinds.values())


def read_components(paths: Sequence[Path]) -> list[Component]:
    """Reads each file. A folder stands for the files in it, and a shard for all of its set."""
    groups: dict[Path, list[Path]] = {}
    for path in dict.fromkeys(file for given in paths for file in _files(given.expanduser())):
        groups[path.with_name(_SHARD.sub("", path.name))] = _shards(path)
        if sum(map(len, groups.values())) > MAX_FILES:
            raise BadInput(
                f"That is over {MAX_FILES} files, the limit. Name those of one pipeline."
            )
    names_used = Counter(path.name for path in groups)
    return [
        component
        for whole, files in groups.items()
        for component in _split(
            f"{whole.parent.name}/" * (names_used[whole.name] > 1) + whole.name,
            [weight for file in files for weight in read_weights(file)],
        )
    ]


def _shards(path: Path) -> list[Path]:
    count = int(shard[2]) if (shard := _SHARD.search(path.name)) else 0
    names = (_SHARD.sub(f"-{i + 1:05}-of-{count:05}", path.name) for i in range(count))
    return [*map(path.with_name, names)] or [path]


def _files(path: Path) -> Iterable[Path]:
    if not path.is_dir():
        return [path.absolute()]
    found = sorted(p.absolute() for p in path.rglob("*") if p.suffix.lower() in _SUFFIXES)
    if not found:
        raise BadInput(f"{path} holds no safetensors or GGUF file. Name the pipeline's files.")
    return found


def _split(name: str, weights: list[Weight]) -> list[Component]:
    if not any(weight.size for weight in weights):
        raise BadInput(f"{name} lists no tensors. Give a file of weights.")
    parts: dict[str, list[Weight]] = {}
    for weight in weights:
        role = next((r for r, start in _PARTS.items() if re.match(start, weight.name)), "")
        parts.setdefault(role, []).append(weight)
    if len(parts.keys() - {""}) < 2:
        listing = "\n".join(weight.name for weight in weights)
        signs = (r for r, sign in _SIGNS.items() if re.search(sign, listing, re.I | re.M))
        lora = (
            sum(w.size for w in weights if "lora" in w.name.lower())
            > sum(w.size for w in weights) / 2
        )
        parts = {"adapter" if lora else next(signs, max(parts) or "unknown"): weights}
    elif loose := parts.pop("", None):  # such as a noise schedule
        parts.setdefault("diffusion model", []).extend(loose)
    return [Component(name, role, _kinds(its)) for role, its in parts.items()]


def _kinds(weights: list[Weight]) -> dict[str, int]:
    sizes = Counter[str]()
    for weight in weights:
        sizes[weight.kind] += weight.size
    return dict(sizes.most_common())
