"""A run's search space: every kind of change, less what the plan or the engine rules out."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

from eke.engine.probe import Support
from eke.engine.speculation import has_draft_cache, loses_draft_cache
from eke.errors import BadInput
from eke.hardware import Machine
from eke.measure import Workload
from eke.model import Model
from eke.model.types import BY_NUMBER
from eke.settings import DEFAULT_UBATCH, Settings
from eke.tune.candidate import Candidate, as_candidate
from eke.tune.drafting import drafting
from eke.tune.fitting import Fitter
from eke.tune.guide import Guide
from eke.tune.placements import devices, placements, rivals
from eke.tune.space import Change, Space

_MAX_BACKOFF = 3


class Options(Guide):
    def __init__(
        self,
        fitter: Fitter,
        baseline: Candidate,
        fixed: frozenset[str],
        machine: Machine,
        workload: Workload,
        kernel_required: bool = False,
        ops_required: bool = False,
    ) -> None:
        self.fitter, self.baseline, self.fixed = fitter, baseline, fixed
        self.machine, self.workload, self.kernel_required = machine, workload, kernel_required
        self.ops_required = ops_required
        self.flash_by_default: dict[int, bool] = {}  # by engine, where a log has shown it
        self.pruned: dict[str, tuple[Change, str, str]] = {}  # by label, with a verdict and why
        # A model that is larger than RAM still runs from its file, and can still be tuned.
        self.has_margin = False
        near = (baseline, *(change.settings for change in self.changes(baseline)))
        self.has_margin = any(not fitter.fit(as_candidate(c)).shortfall for c in near)

    def changes(self, best: Settings) -> list[Change]:
        """No two run the same server. Each one's expected gain includes what the plan foresees."""
        best, fitter = as_candidate(best), self.fitter
        seen, before, kept = {fitter.setup(best)}, fitter.fit(best).ceiling, []
        for change in self._proposals(best):
            candidate = as_candidate(change.settings)
            if candidate == best:
                continue
            if obstacle := self._obstacle(candidate):
                self.pruned[change.label] = change, *obstacle
            elif (setup := fitter.setup(candidate)) not in seen:
                seen.add(setup)
                after = fitter.fit(candidate).ceiling
                if before and after and after != before and not change.near:
                    foreseen = max(-0.3, min(0.3, math.log(after / before) / 3))
                    change = replace(change, expected=change.expected + foreseen)
                kept.append(change)
        return kept

    def _proposals(self, best: Candidate) -> Iterator[Change]:
        stock, fit = self.fitter.stock, self.fitter.fit(best)
        spills = self.fitter.engine_spills
        support = stock.engines[best.engine].support
        space = Space(
            fixed=self.fixed,
            kernel=self.fitter.uses_kernel(best) and fit.job.anatomy.flash_attn,
            kernel_required=self.kernel_required,
            ops=self.fitter.uses_ops(best),
            ops_required=self.ops_required,
            repacks=not fit.job.rig.gpus and _repacks(support, fit.job.model),
            flash_by_default=self.flash_by_default.get(best.engine, support.flash_attn_takes_value),
            cache_types=support.cache_types,
            default_threads=support.default_threads or self.machine.cores,
            cores=self.machine.cores,
            threads=self.machine.threads,
            prompt=self.workload.prompt,
            kv_heads=max(layer.kv_heads for layer in fit.job.anatomy.layers),
            cpu_attends=fit.cpu_attends,
            cpu_works=not fit.whole or fit.cpu_attends or (spills and not best.placement),
        )
        yield from rivals(best, stock)
        yield from placements(best, fit, self.fixed, spills)
        yield from devices(best, fit, stock, self.fixed)
        yield from space.changes(best)
        yield from drafting(best, fit, stock, self.workload)

    def _obstacle(self, candidate: Candidate) -> tuple[str, str] | None:
        try:
            fit = self.fitter.fit(candidate)
        except BadInput as error:
            return "unsupported", str(error).partition(". ")[0]
        if fit.objection and fit.objection != self.fitter.fit(self.baseline).objection:
            return "unsupported", fit.objection.partition(". ")[0]
        return ("does not fit", fit.shortfall) if self.has_margin and fit.shortfall else None

    def layout(self, settings: Settings) -> Hashable | None:
        c = as_candidate(settings)
        setup = self.fitter.setup(c)
        drafts = has_draft_cache(setup.settings)
        if loses_draft_cache(setup.engine, setup.settings):
            return None
        return c.engine, c.weights, super().layout(c), drafts and (c.draft, c.draft_cache)

    def answers(self, settings: Settings) -> Hashable:
        c = as_candidate(settings)
        return c.engine, c.weights, super().answers(c)

    def step_down(self, settings: Settings, out_of_memory: bool) -> Settings | None:
        """Fewer layers or experts on the GPUs, then a smaller ubatch, then a smaller cache."""
        failed = as_candidate(settings)
        setup, steps = self.fitter.setup(failed), []
        if self.fitter.fit(failed).job.rig.gpus and (out_of_memory or not failed.backoff):
            # A crash that names no cause may be memory too, so it gets one step.
            first = failed.backoff + bool(failed.placement or not out_of_memory)
            placement = failed.placement or "planned"
            levels = range(first, _MAX_BACKOFF + 1 if out_of_memory else 2)
            steps += [replace(failed, placement=placement, backoff=level) for level in levels]
        if out_of_memory and "ubatch" not in self.fixed and failed.ubatch is None:
            steps.append(replace(failed, ubatch=DEFAULT_UBATCH // 4))
        free_cache = not self.fixed & {"cache_k", "cache_v"} and failed.flash_attn != "off"
        if out_of_memory and free_cache and not failed.cache_k:
            steps.append(replace(failed, cache_k="q8_0", cache_v="q8_0"))
        usable = (step for step in steps if not self._obstacle(step))
        return next((step for step in usable if self.fitter.setup(step) != setup), None)


def _repacks(support: Support, model: Model) -> bool:
    """On a CPU alone. Beside a GPU, llama.cpp leaves the weights in RAM as they are."""
    able = "REPACK" in support.features and not support.features.isdisjoint({"AVX2", "NEON"})
    types = {BY_NUMBER[tensor.type].name for tensor in model.tensors if tensor.type in BY_NUMBER}
    on_x86 = {"q4_0", "q4_k", "q2_k", "iq4_nl", "mxfp4"}
    on_arm = on_x86 | {"q5_k", "q6_k", "q8_0"}
    return able and not types.isdisjoint(on_arm if "NEON" in support.features else on_x86)
