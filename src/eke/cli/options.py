"""The arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from eke.settings import ON_OFF, Settings

ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="MODEL",
        help="A GGUF file, a shard, a folder with one model, or hf:owner/repo[:QUANT]. "
        "Default: the sample model.",
    ),
]
EngineOption = Annotated[
    Path | None,
    typer.Option(
        "--engine", metavar="DIR", help="A folder with llama.cpp's programs, or its parent."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
LazyToolsOption = Annotated[
    bool,
    typer.Option("--lazy-tools", help="Show the model an index of tools, and schemas on request."),
]
PinOption = Annotated[
    list[str] | None,
    typer.Option(
        "--pin-tool", metavar="NAME", help="A tool to show whole all the same. * matches any text."
    ),
]
Margins = Annotated[
    list[str] | None,
    typer.Option(
        "--margin",
        metavar="SIZE",
        help="Memory to leave free: once for all GPUs, or once for each. Without GPUs, in RAM. "
        "Default: 3%, from 256M to 1G.",
    ),
]
RunArgument = Annotated[
    int | None, typer.Argument(metavar="RUN", help="A run's number in eke history.")
]
PlotOption = Annotated[
    Path | None, typer.Option("--plot", metavar="FILE", help="Also draw a .png or .svg chart.")
]
HeadSplit = Literal["on", "off", "1", "0"] | None
HEAD_SPLIT_HELP = (
    "Whether the threads of eke's kernel share out the KV heads in prefill. "
    "Default: $EKE_FA_HEAD_SPLIT, else on."
)
WEIGHT_COPY_HELP = (
    "RAM for the kernels' faster copies of dense weights, in MiB. "
    "Default: what the plan has room for, or without a plan an eighth of the RAM."
)

# A field of Settings: its type, its help and its flags.
_SETTINGS: dict[str, tuple[Any, ...]] = {
    "kernels": (Literal["eke", "stock"] | None, "Whose kernels run on the CPU.", "--kernels"),
    "attention": (Literal["eke", "stock"] | None, "The same, for attention alone.", "--attention"),
    "weight_copy_mib": (int | None, WEIGHT_COPY_HELP, "--weight-copy-mib"),
    "fa_head_split": (HeadSplit, HEAD_SPLIT_HELP, "--fa-head-split"),
    "context": (int | None, "Context size, in tokens.", "-c", "--ctx-size"),
    "batch": (int | None, "Logical batch size.", "-b", "--batch-size"),
    "ubatch": (int | None, "Physical batch size.", "-ub", "--ubatch-size"),
    "threads": (int | None, "Threads for decode.", "-t", "--threads"),
    "threads_batch": (int | None, "Threads for prefill.", "-tb", "--threads-batch"),
    "gpu_layers": (int | None, "Layers on the GPU.", "-ngl", "--gpu-layers", "--n-gpu-layers"),
    "slots": (int, "Server slots.", "-np", "--parallel"),
    "flash_attn": (Literal["on", "off"] | None, "Flash attention.", "-fa", "--flash-attn"),
    "cache_k": (str | None, "Type of the K cache.", "-ctk", "--cache-type-k"),
    "cache_v": (str | None, "Type of the V cache.", "-ctv", "--cache-type-v"),
    "tensor_split": (str | None, "Each GPU's share, as in 3,1.", "-ts", "--tensor-split"),
    "split_mode": (str | None, "How to split over GPUs.", "-sm", "--split-mode"),
    "n_cpu_moe": (int | None, "Layers whose experts stay in RAM.", "-ncmoe", "--n-cpu-moe"),
    "moe_cache_mib": (int | None, "GPU cache for experts in RAM, in MiB.", "--moe-cache-mib"),
    "cache_ram": (int | None, "Limit of the prompt cache, in MiB.", "-cram", "--cache-ram"),
    "checkpoints": (int | None, "Context checkpoints for each slot.", "--ctx-checkpoints"),
    "kv_unified": (bool, "One cache for all slots.", "-kvu", "--kv-unified"),
    "swa_full": (bool, "A full-size cache for windowed layers.", "--swa-full"),
    "rpc": (str | None, "RPC servers, as host:port,host:port.", "--rpc"),
}


def switch(word: str | None) -> bool | None:
    return None if word is None else ON_OFF[word]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `settings` parameter by llama.cpp's flags and the words after `--`."""

    @functools.wraps(command)
    def wrapper(invocation: typer.Context, **given: Any) -> None:
        chosen = {name: given.pop(name) for name in _SETTINGS}
        chosen["fa_head_split"] = switch(chosen["fa_head_split"])
        command(settings=Settings(**chosen, extra=invocation.obj or ()), **given)

    def parameter(
        name: str, kind: Any, default: Any = inspect.Parameter.empty
    ) -> inspect.Parameter:
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
        )

    own = inspect.signature(command).parameters.values()
    parameters = [
        parameter("invocation", typer.Context),
        *(parameter(p.name, p.annotation, p.default) for p in own if p.name != "settings"),
        *(
            parameter(
                name, Annotated[kind, typer.Option(*flags, help=text)], getattr(Settings, name)
            )
            for name, (kind, text, *flags) in _SETTINGS.items()
        ),
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper
