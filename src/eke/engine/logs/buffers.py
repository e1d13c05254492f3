"""Reads from a server's log what it allocated on each device."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

HOST = "CPU"
_LINE = re.compile(r"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")
_EXPERT_CACHE = re.compile(r"(\S+) +(MoE cache) size = +([\d.]+) MiB")
_PROJECTOR = "load_hparams: model size:"
_PARTS = {"model": "weights", "MoE cache": "weights", "KV": "cache", "RS": "cache"}


@dataclass(frozen=True)
class Buffers:
    weights: int = 0
    cache: int = 0
    compute: int = 0


def _device(buffer: str) -> str:
    if buffer.startswith(("CPU", "AMX")) or buffer.endswith("_Host"):
        return HOST
    return buffer if buffer.startswith("RPC") else buffer.partition("_")[0]


def allocated(log: str) -> dict[str, Buffers]:
    """Adds up the buffers of the model, any draft and any projector, for each device.

    An RPC device is named like RPC0[host:port], where the number counts that server's devices.
    """
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for load in log.split("loaded meta data"):
        if not any(float(mib) for _, kind, mib in _LINE.findall(load) if kind == "model"):
            continue  # a dry run of --fit
        for context in re.split(f"constructing llama_context|(?={_PROJECTOR})", load):
            lines = _LINE.findall(context) + _EXPERT_CACHE.findall(context)
            if lines and (weights := re.match(rf"{_PROJECTOR} +([\d.]+) MiB", context)):
                lines.append((lines[0][0], "model", weights[1]))  # it names no device itself
            # A context may reserve its compute buffers again, and the last size stands.
            last = {line[0]: line for line in lines if line[1] == "compute"}
            for buffer, kind, mib in (*(x for x in lines if x[1] != "compute"), *last.values()):
                totals[_device(buffer)][_PARTS.get(kind, kind)] += round(float(mib) * 2**20)
    return {name: Buffers(**parts) for name, parts in totals.items()}
