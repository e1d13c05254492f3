"""What the words that a user passes through to the engine mean for its memory."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from eke.engine.flags import SPELLINGS
from eke.engine.words import cache_in_ram, passed_value
from eke.errors import BadInput
from eke.settings import ON_OFF, Settings

ALL_LAYERS = 999
_OVERRIDE, _CPU_FFN = ("-ot", "--override-tensor"), ("-ncffn", "--n-cpu-ffn")
_TEXT = ("cache_k", "cache_v", "tensor_split", "split_mode", "rpc")
_SWITCHES = ("kv_unified", "swa_full", "no_repack")
_DRAFT_MODEL = ("-md", "--model-draft", "--spec-draft-model")
_DRAFT_DEPTH = ("--spec-draft-n-max", "--draft-max", "--draft", "--draft-n")
_DRAFT_LAYERS = ("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "--spec-draft-ngl")
_UNCOUNTED = ("--lora", "--lora-scaled", "--override-kv", "--embedding", "--embeddings", "-hfd")


@dataclass(frozen=True)
class Passed:
    draft: Path | None
    mtp: bool
    draft_depth: int | None
    draft_cache: tuple[str, str]
    draft_in_ram: bool
    projector: Path | None
    projector_in_ram: bool
    cache_in_ram: bool
    offloads_batches: bool  # a GPU computes the large batches of weights that are kept in RAM
    kept_in_ram: tuple[re.Pattern[str], ...]  # tensors, by name
    main_gpu: int
    uncounted: tuple[str, ...]  # words that take memory which eke does not estimate


def absorb(settings: Settings) -> Settings:
    """Moves each passed flag that Settings has a field for into that field."""
    fields = {flag: name for name, flags in SPELLINGS.items() for flag in flags}
    changes: dict[str, Any] = {}
    rest, words = [], iter(settings.extra)
    for word in words:
        if word in ("-cmoe", "--cpu-moe"):
            changes["n_cpu_moe"] = ALL_LAYERS
        elif word not in fields:
            rest.append(word)
        elif fields[word] in _SWITCHES:
            changes[fields[word]] = True
        else:
            changes[fields[word]] = _value(fields[word], word, next(words, ""))
    return replace(settings, **changes, extra=tuple(rest))


def _value(name: str, flag: str, text: str) -> object:
    if name in _TEXT and text:
        return text
    if name in ("flash_attn", "gpu_layers") and text in ("auto", "-1"):
        return None
    if name == "flash_attn":
        return ("on" if ON_OFF[text] else "off") if text in ON_OFF else text
    return ALL_LAYERS if (name, text) == ("gpu_layers", "all") else _number(flag, text)


def _number(flag: str, text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise BadInput(f"{flag} is followed by {text!r}. Give it a value that llama.cpp takes.")
    return int(text)


def read_passed(settings: Settings) -> Passed:
    words = set(settings.extra)

    def value(*flags: str) -> str | None:
        return passed_value(settings, *flags)

    def number(*flags: str) -> int | None:
        text = value(*flags)
        return None if text is None else max(0, _number(flags[0], text))

    def path(*flags: str) -> Path | None:
        text = value(*flags)
        return Path(text) if text else None

    def draft_type(part: str) -> str:
        names = f"-ct{part}d", f"--cache-type-{part}-draft", f"--spec-draft-type-{part}"
        return value(*names) or "f16"

    in_ram, elsewhere = _overrides(settings)
    return Passed(
        draft=path(*_DRAFT_MODEL),
        mtp="draft-mtp" in (value("--spec-type") or "").split(","),
        draft_depth=number(*_DRAFT_DEPTH),
        draft_cache=(draft_type("k"), draft_type("v")),
        draft_in_ram=value(*_DRAFT_LAYERS) == "0" or value("-devd", "--device-draft") == "none",
        projector=path("--mmproj", "-mm"),
        projector_in_ram="--no-mmproj-offload" in words,
        cache_in_ram=cache_in_ram(settings),
        offloads_batches="--no-op-offload" not in words,
        kept_in_ram=in_ram,
        main_gpu=number("-mg", "--main-gpu") or 0,
        uncounted=(*(word for word in _UNCOUNTED if word in words), *elsewhere),
    )


def overrides_tensors(settings: Settings) -> bool:
    """Any override turns pipelining off, even one that matches no tensor."""
    return bool({*_OVERRIDE, *_CPU_FFN} & set(settings.extra))


def _overrides(settings: Settings) -> tuple[tuple[re.Pattern[str], ...], list[str]]:
    """The patterns of the tensors sent to RAM, and the overrides that send them elsewhere."""
    in_ram, elsewhere = [], []
    for flag, text in zip(settings.extra, settings.extra[1:], strict=False):
        if flag in _CPU_FFN and (count := min(_number(flag, text), 512)) > 0:
            layers = "|".join(map(str, range(count)))
            in_ram.append(re.compile(rf"blk\.({layers})\.ffn_(up|down|gate)\."))
        for rule in text.split(",") if flag in _OVERRIDE else ():
            pattern, _, place = rule.rpartition("=")
            if place != "CPU" and not place.endswith("_Host"):
                elsewhere.append(f"{flag} {rule}")
                continue
            try:
                in_ram.append(re.compile(pattern))
            except re.error as error:
                raise BadInput(f"{flag} {rule} has a bad pattern ({error}). Mend it.") from error
    return tuple(in_ram), elsewhere
