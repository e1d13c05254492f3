"""Computes the decode speed that memory bandwidth allows. Real speeds are lower."""

from collections.abc import Sequence
from dataclasses import dataclass

from eke.plan.memory.inputs import PlanInputs
from eke.plan.memory.kv_cache import KvCache
from eke.plan.memory.totals import offload_of
from eke.plan.memory.usage import Usage
from eke.settings import Settings


@dataclass(frozen=True)
class Ceiling:
    """Holds speeds in tokens a second, for one sequence and without speculation."""

    empty: float
    full: float  # at the end of the context
    active_bytes: int  # of weights, for each token
    ram_bandwidth: float | None  # assumed; None if no token reads RAM


def decode_ceiling(inputs: PlanInputs, placed: Settings, usages: Sequence[Usage]) -> Ceiling | None:
    """Returns None for a model without weights, or if a device's bandwidth is not known."""
    anatomy, cache = inputs.anatomy, KvCache.of(inputs.anatomy, placed)
    routed = anatomy.experts_used / anatomy.experts if anatomy.experts else 1
    # An expert cache is taken to hit every time.
    cpu_moe = 0 if placed.moe_cache_mib else offload_of(inputs, placed).cpu_moe
    weights, cached = [0.0] * len(usages), [0.0] * len(usages)
    for home, usage in enumerate(usages):
        for i in usage.layers:
            if anatomy.trunk <= i < inputs.layers:
                continue
            block, pinned = inputs.weights.movable[i], inputs.weights.pinned[i]
            weights[home] += block.dense
            weights[-1 if i < cpu_moe else home] += block.experts * routed
            weights[-1] += pinned.dense + pinned.experts * routed
            if i < anatomy.trunk:
                read = cache.sequence_bytes(anatomy.layers[i])
                cached[-1 if inputs.extra.cache_in_ram else home] += read

    speeds = [
        inputs.rig.ram.bandwidth if u.device.shares_ram else u.device.bandwidth for u in usages
    ]
    if not any(weights) or any(w and not speed for w, speed in zip(weights, speeds, strict=True)):
        return None

    def seconds(sizes: list[float]) -> float:
        times = [size / speed for size, speed in zip(sizes, speeds, strict=True) if speed]
        together = placed.split_mode in ("row", "tensor")  # the GPUs then read at the same time
        return max(times[:-1], default=0) + times[-1] if together else sum(times)

    reads_ram = weights[-1] or cached[-1] or any(u.device.shares_ram for u in usages)
    return Ceiling(
        empty=1 / seconds(weights),
        full=1 / (seconds(weights) + seconds(cached)),
        active_bytes=round(sum(weights)),
        ram_bandwidth=inputs.rig.ram.bandwidth if reads_ram else None,
    )
