"""Turns a candidate into the settings to run, placed by `eke plan`, or says why it cannot run."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from eke.engine import Engine, speculation
from eke.engine.flags import check_supported
from eke.engine.words import cache_in_ram, chosen_devices
from eke.errors import BadInput
from eke.hardware.sizes import MIB
from eke.model import Model
from eke.plan import Rig
from eke.plan.ceiling import decode_ceiling
from eke.plan.job import Job, read_job
from eke.plan.ledger import estimate, offload_of
from eke.plan.place import is_whole, limit_copies, limit_growth, place
from eke.plan.rules import cpu_fallback, refusal
from eke.plan.usage import Usage
from eke.settings import Settings
from eke.tune.candidate import Candidate, Setup, settings_fields

RigKey = tuple[int, str | None, str | None]  # a candidate's engine, backend and servers
_LEANS = (3, 2, 1.5, 1.25, 1.1)


@dataclass(frozen=True)
class Stock:
    """All that a run may choose from."""

    engines: Sequence[Engine]
    models: Sequence[Model]
    drafts: Sequence[Model]
    rigs: Mapping[RigKey, Rig]
    kernels: frozenset[int]  # the engines that may use eke's attention
    ops: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # and the other ops of each


@dataclass(frozen=True)
class Fit:
    job: Job
    settings: Settings  # to run with
    planned: Settings  # the same, with the plan's placement even where the engine will choose
    usages: tuple[Usage, ...]
    ceiling: float | None  # tokens a second
    objection: str | None  # why llama.cpp would refuse it, or would run its attention on the CPU

    @property
    def shortfall(self) -> str | None:
        """Where the memory margin is not kept with the context full."""
        tight = next((usage for usage in self.usages if not usage.fits), None)
        if tight is None:
            return None
        return f"{tight.device.name} is {-tight.room / MIB:.0f} MiB short of its margin"

    @property
    def whole(self) -> bool:
        """Whether GPUs hold all of it."""
        return is_whole(self.job, offload_of(self.job, self.planned))

    @property
    def cpu_attends(self) -> bool:
        in_ram = self.job.anatomy.layers[: self.usages[-1].layers.stop]
        return cache_in_ram(self.settings) or any(layer.kv_heads for layer in in_ram)


class Fitter:
    def __init__(self, stock: Stock) -> None:
        self.stock = stock
        self.engine_spills = False  # whether --fit left layers to the CPU, which a plan may not
        self._fit = functools.cache(self._work_out)
        self._job = functools.cache(self._read_job)

    def fit(self, candidate: Candidate) -> Fit:
        """Raises BadInput for what the engine lacks."""
        return self._fit(replace(candidate, **_SPEED_ONLY))

    def uses_kernel(self, candidate: Candidate) -> bool:
        """Whether eke's kernel would have work."""
        spilled = self.engine_spills and candidate.placement is None
        return candidate.engine in self.stock.kernels and (
            spilled or self.fit(candidate).cpu_attends
        )

    def uses_ops(self, candidate: Candidate) -> bool:
        """Whether eke's other kernels would."""
        spilled = self.engine_spills and candidate.placement is None
        return candidate.engine in self.stock.ops and (spilled or not self.fit(candidate).whole)

    def setup(self, candidate: Candidate, serving: bool = False) -> Setup:
        """For `serving`, what grows over many requests is also capped to the RAM that is left."""
        fit = self.fit(candidate)
        changes = {name: getattr(candidate, name) for name in _SPEED_ONLY}
        if candidate.attention == "eke":
            changes["flash_attn"] = "on"
            changes["attention"] = "eke" if self.uses_kernel(candidate) else "stock"
        planned = fit.planned
        if candidate.kernels == "eke" and self.uses_ops(candidate):
            planned = limit_copies(fit.job, replace(planned, kernels="eke"))
            changes["kernel_ops"] = self.stock.ops[candidate.engine]
            changes["weight_copy_mib"] = planned.weight_copy_mib
        elif candidate.kernels:
            changes["kernels"] = "stock"
        if serving:
            capped, _ = limit_growth(fit.job, planned)
            changes |= {"cache_ram": capped.cache_ram, "checkpoints": capped.checkpoints}
        engine = self.stock.engines[candidate.engine]
        return Setup(engine, fit.job.model, replace(fit.settings, **changes))

    def _work_out(self, c: Candidate) -> Fit:
        engine, key = self.stock.engines[c.engine], (c.engine, c.backend, c.servers)
        if key not in self.stock.rigs:
            raise BadInput("this engine lacks those devices")
        rig = self.stock.rigs[key]
        words = [*c.extra, *self._draft_words(engine, c)]
        if (c.backend or (rig.select and c.placement)) and chosen_devices(c) is None:
            words += ["-dev", ",".join(gpu.name for gpu in rig.gpus) or "none"]
        asked = replace(Settings(**settings_fields(c)), extra=tuple(words), rpc=c.servers or c.rpc)
        check_supported(engine, asked)
        job = self._job(c.weights, key, c.backoff, asked.extra)
        decided = replace(asked, flash_attn=asked.flash_attn or _default_flash(engine, job))
        planned = self._placed(job, decided, c)
        usages = estimate(job, planned)
        ceiling = decode_ceiling(job, planned, usages)
        return Fit(
            job,
            replace(planned, flash_attn=asked.flash_attn) if c.placement else asked,
            planned,
            usages,
            ceiling.full if ceiling else None,
            refusal(job, planned) or cpu_fallback(job, planned),
        )

    def _read_job(self, weights: int, key: RigKey, backoff: int, words: tuple[str, ...]) -> Job:
        """Each step down leaves another 4%, 8%, 16% of every GPU free."""
        rig = self.stock.rigs[key]
        more = 0.04 * (2**backoff - 1)
        gpus = tuple(replace(g, margin=g.margin + int(more * g.total)) for g in rig.gpus)
        return read_job(self.stock.models[weights], Settings(extra=words), replace(rig, gpus=gpus))

    def _draft_words(self, engine: Engine, c: Candidate) -> list[str]:
        words: list[str] = []
        kind = c.speculation or speculation.kind_of(c) or ""
        if c.speculation:
            if not speculation.offers(engine, kind):
                raise BadInput(f"this engine lacks {kind}")
            draft = None if c.draft is None else self.stock.drafts[c.draft].path
            words += speculation.kind_args(engine, kind, draft)
        if c.draft_depth and (flag := speculation.depth_flag(engine, kind)):
            words += [flag, str(c.draft_depth)]
        if c.draft_cache and speculation.types_draft_cache(engine, kind):
            words += ["-ctkd", c.draft_cache, "-ctvd", c.draft_cache]
        return words

    def _placed(self, job: Job, settings: Settings, c: Candidate) -> Settings:
        narrowed = settings
        if c.placement == "whole layers":
            narrowed = replace(settings, n_cpu_moe=0)
        elif c.placement != "planned" and settings.moe_cache_mib is None:
            narrowed = replace(settings, moe_cache_mib=0)
        placed = place(job, narrowed)
        placed = replace(
            placed,
            n_cpu_moe=placed.n_cpu_moe or settings.n_cpu_moe,
            moe_cache_mib=placed.moe_cache_mib or settings.moe_cache_mib,
        )
        if c.lean is None or len(job.rig.gpus) < 2:
            return placed
        for weight in _LEANS if c.lean >= 0 else (1,):
            sizes = (g.total * (weight if i == c.lean else 1) for i, g in enumerate(job.rig.gpus))
            leaning = replace(placed, tensor_split=_percentages(list(sizes)))
            if all(usage.fits for usage in estimate(job, leaning)):
                break
        return leaning


# What no plan depends on.
_SPEED_ONLY: dict[str, Any] = dict.fromkeys(
    (
        "threads",
        "threads_batch",
        "attention",
        "kernels",
        "no_repack",
        "fa_head_split",
        "hexagon_head_split",
    )
)


def _default_flash(engine: Engine, job: Job) -> Literal["on", "off"]:
    return "on" if engine.support.flash_attn_takes_value and job.anatomy.flash_attn else "off"


def _percentages(sizes: list[float]) -> str:
    return ",".join(str(round(100 * size / sum(sizes))) for size in sizes)
