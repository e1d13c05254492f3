"""Spells Settings as llama-server's flags, and reads the flags that users pass through."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from eke.engine.kernel import kernel_switch
from eke.engine.probe import Engine
from eke.errors import BadInput
from eke.model import Model
from eke.settings import Settings

# eke writes the first spelling and recognises all.
SPELLINGS = {
    "context": ("-c", "--ctx-size"),
    "slots": ("-np", "--parallel"),
    "batch": ("-b", "--batch-size"),
    "ubatch": ("-ub", "--ubatch-size"),
    "threads": ("-t", "--threads"),
    "threads_batch": ("-tb", "--threads-batch"),
    "gpu_layers": ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    "flash_attn": ("-fa", "--flash-attn"),
    "cache_k": ("-ctk", "--cache-type-k"),
    "cache_v": ("-ctv", "--cache-type-v"),
    "tensor_split": ("-ts", "--tensor-split"),
    "split_mode": ("-sm", "--split-mode"),
    "n_cpu_moe": ("--n-cpu-moe", "-ncmoe"),
    "moe_cache_mib": ("--moe-cache-mib",),
    "cache_ram": ("--cache-ram", "-cram"),
    "checkpoints": ("--ctx-checkpoints", "-ctxcp", "--swa-checkpoints"),
    "kv_unified": ("--kv-unified", "-kvu"),
    "swa_full": ("--swa-full",),
    "no_repack": ("--no-repack", "-nr"),
    "rpc": ("--rpc",),
}
HEXAGON_SPLIT = (
    "GGML_HEXAGON_FA_SPLIT",
    "GGML_HEXAGON_FA_HEAD_SPLIT",
)  # builds read one or the other
_RESERVED = ("--host", "--port", "-m", "--model", "--slot-save-path", "--api-key", "--api-prefix")


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    env: Mapping[str, str]

    def shell(self, powershell: bool = os.name == "nt") -> str:
        """One line to paste into sh, bash or zsh, or into PowerShell."""
        if not powershell:
            settings = [f"{key}={shlex.quote(value)}" for key, value in self.env.items()]
            return " ".join([*settings, *map(shlex.quote, self.argv)])

        def quote(word: str) -> str:
            # PowerShell also ends a string at typographic single quotes.
            return "'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'"

        settings = [f"$env:{key} = {quote(value)};" for key, value in self.env.items()]
        return " ".join([*settings, "&", *map(quote, self.argv)])


def server_command(engine: Engine, model: Model, settings: Settings) -> Command:
    """The llama-server command for these settings, without host and port."""
    check_supported(engine, settings)
    argv = [str(engine.server), "-m", str(model.path), *_spelled(settings, engine)]
    env = engine.env
    if "eke" in (settings.attention, settings.kernels):
        kernel_env, kernel_args = kernel_switch(engine, settings)
        env |= kernel_env
        argv += kernel_args
    if settings.hexagon_head_split is not None:
        env |= dict.fromkeys(HEXAGON_SPLIT, str(int(settings.hexagon_head_split)))
    return Command((*argv, *settings.extra), env)


def settings_args(settings: Settings, engine: Engine | None = None) -> tuple[str, ...]:
    """The flags alone, as `engine` spells them or else as recent builds do."""
    return (*_spelled(settings, engine), *settings.extra)


def _spelled(settings: Settings, engine: Engine | None) -> list[str]:
    words = []
    for name, (flag, *_) in SPELLINGS.items():
        value = getattr(settings, name)
        if name == "flash_attn" and settings.attention == "eke":
            value = "on"
        if name == "flash_attn" and value and engine and not engine.support.flash_attn_takes_value:
            value = value == "on"
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words


def check_supported(engine: Engine, settings: Settings) -> None:
    support = engine.support
    for name, (flag, *_) in SPELLINGS.items():
        value = getattr(settings, name)
        if value is not None and value is not False and flag not in support.flags:
            raise BadInput(f"This llama.cpp has no {flag}. Drop it, or use another --engine.")
    for kind in (settings.cache_k, settings.cache_v):
        if kind is not None and support.cache_types and kind not in support.cache_types:
            known = ", ".join(support.cache_types)
            raise BadInput(f"This llama.cpp has no cache type {kind!r}. Choose from: {known}.")
    for word in settings.extra:
        if word in _RESERVED:
            raise BadInput(f"eke manages {word} for its own engine processes. Drop it.")


def given_in_extra(settings: Settings) -> set[str]:
    """The settings that the pass-through words decide, since the last of a flag wins."""
    return {name for name, flags in SPELLINGS.items() if set(flags) & set(settings.extra)}
