"""One sitting of a run: joins the search to real servers, and turns what it finds into a result."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from eke.engine import logs, server_command
from eke.engine.choice import ops_obstacle, refused_ops, using_stock, using_stock_ops
from eke.errors import BadInput
from eke.findings import Finding
from eke.hardware import Machine
from eke.measure import Trial
from eke.measure.stats import Estimate
from eke.settings import Settings
from eke.tune.bench import RealBench
from eke.tune.brief import Brief, Choices
from eke.tune.candidate import as_candidate, settings_fields
from eke.tune.choose import Coverage
from eke.tune.conditions import conditions, link
from eke.tune.headroom import headroom
from eke.tune.options import Options
from eke.tune.outcome import Outcome, Step
from eke.tune.result import Side, Tuning
from eke.tune.search import Past, Search
from eke.tune.space import Change
from eke.tune.vetting import Vetter


class Sitting:
    def __init__(
        self, brief: Brief, asked: Settings, choices: Choices, machine: Machine, bench: RealBench
    ) -> None:
        self.brief, self.asked, self.machine = brief, asked, machine
        self.bench, self.fitter, self.progress = bench, bench.fitter, bench.progress
        required = asked.attention_kernel == "eke", asked.kernels == "eke"
        self.options = Options(
            self.fitter, brief.baseline, brief.fixed, machine, brief.workload, *required
        )
        self.vetter = Vetter(bench, self.options, choices.checks, choices.max_drift)
        self._announced = 1.0
        bench.on_first = self._learn_defaults

    def search(self, earlier: Sequence[Sequence[Past]], quick: bool) -> Outcome:
        count = len(self.options.changes(self.brief.baseline))
        self.progress.note(
            f"{count} changes to try in {self.bench.remaining():.0f} s. First the baseline, to "
            "see how many trials that covers..."
        )
        return Search(
            self.bench,
            self.brief.baseline,
            self.options.changes,
            guide=self.options,
            vet=self.vetter,
            earlier=earlier,
            quick=quick,
            on_start=self._announce,
            on_lead=self._lead,
        ).run()

    def _learn_defaults(self, trial: Trial) -> None:
        """What the engine chose for the baseline."""
        log = Path(trial.log or "").read_text(encoding="utf-8", errors="replace")
        baseline = as_candidate(trial.settings)
        if baseline.flash_attn is None:
            self.options.flash_by_default[0] = logs.flash_attention_on(log)
        if self.fitter.fit(baseline).job.rig.gpus:
            self.fitter.engine_spills = not logs.all_layers_offloaded(log)

    def _announce(self, coverage: Coverage) -> None:
        first = "; ".join(change.label for change in coverage.changes[: min(4, coverage.trials)])
        self.progress.note(
            f"A load takes {coverage.load:.1f} s, the prefill {coverage.fill:.1f} s and a turn "
            f"{coverage.turn:.1f} s. At that pace the budget covers about {coverage.trials} more "
            f"trials and the confirmation, for {len(coverage.changes)} untried changes."
            + (f" The most promising: {first}." if first else "")
            + " For more, raise --budget or shorten the turn, as --quick does."
            * (coverage.trials < len(coverage.changes))
        )

    def _lead(self, change: Change, gain: Estimate) -> None:
        if gain.value > 1.05 * self._announced:  # near equals swap the lead all the time
            self._announced = gain.value
            self.progress.note(f"{'':12}leading: {change.label}, about {gain.value:.2f}× so far")

    def result(self, found: Outcome, started: float) -> Tuning:
        """With each candidate replaced by the settings that it stands for."""
        baseline, best = (
            self._side(found.baseline_settings or self.brief.baseline),
            self._side(found.settings),
        )
        setup = self.fitter.setup(as_candidate(found.settings), serving=True)
        steps = {step.change.label: step for step in found.steps}
        drifts = {
            label: self.vetter.drift(s.change.settings)
            for label, s in steps.items()
            if s.change.lossy
        }
        real = [replace(s, change=self._real(s.change)) for s in found.steps]
        for label, (change, verdict, detail) in self.options.pruned.items():
            if label not in steps:
                real.append(Step(self._real(change), verdict, detail=detail))
        return Tuning(
            run=self.bench.run,
            outcome=replace(
                found,
                steps=tuple(real),
                settings=setup.settings,
                baseline_settings=baseline.setup.settings,
            ),
            baseline_settings=baseline.setup.settings,
            command=server_command(setup.engine, setup.model, setup.settings),
            findings=tuple(self._findings(found)),
            seconds=time.monotonic() - started,
            baseline=baseline,
            best=best,
            drifts={label: drift for label, drift in drifts.items() if drift},
            trials=len(self.bench.trials),
            checks=len(self.vetter.checks),
        )

    def _real(self, change: Change) -> Change:
        try:
            settings = self.fitter.setup(as_candidate(change.settings)).settings
        except BadInput:  # the engine lacks it
            settings = Settings(**settings_fields(change.settings))
        return replace(change, settings=settings, near=None)

    def _side(self, settings: Settings) -> Side:
        candidate, trials = as_candidate(settings), self.bench.of(settings)
        return Side(
            self.fitter.setup(candidate),
            tuple(headroom(self.fitter.fit(candidate), trials)),
            next((trial.fill for trial in reversed(trials) if trial.fill), ()),
            self.vetter.drift(candidate),
        )

    def _findings(self, found: Outcome) -> Iterator[Finding]:
        winner, options = as_candidate(found.settings), self.options
        fit = self.fitter.fit(winner)
        if self.asked.attention_kernel != "stock" and not self.fitter.uses_kernel(winner):
            obstacle = self.brief.kernel_obstacle if winner.engine == 0 else None
            if not obstacle and winner.engine not in self.fitter.stock.kernels:
                obstacle = "the kernel is not admitted on this engine"
            yield using_stock(obstacle or "all attention runs on the GPU", self.asked)
        if self.asked.kernels != "stock":
            engine = self.fitter.stock.engines[winner.engine]
            if self.fitter.uses_ops(winner):
                yield from refused_ops(engine)
            else:
                reason = ops_obstacle(engine, self.asked) or "they are all on the GPU"
                yield using_stock_ops(reason, self.asked)
        if found.objection:
            evidence = f"Nothing that was measured may win. The baseline: {found.objection}."
            advice = "Mend that, offer other weights, or raise --budget."
            yield Finding("no-winner", "error", evidence, advice)
        if found.baseline_settings != self.brief.baseline:
            failure = next(trial.detail for trial in self.bench.sitting if not trial.measurement)
            evidence = f"The engine's defaults failed, so the baseline is a step safer. {failure}"
            yield Finding("baseline-stepped-down", "warning", evidence, "")
        if not options.has_margin and fit.shortfall:
            evidence = f"No setting keeps the memory margin: {fit.shortfall}."
            yield Finding("no-margin", "warning", evidence, "eke plan shows ways out.")
        yield from _unfinished(found)
        yield from conditions([t.state for t in self.bench.sitting if t.state], found.drift)
        if sum(bool(usage.layers) for usage in fit.usages[:-1]) > 1:
            yield link([trial.state for trial in self.bench.of(winner) if trial.state])
        yield from fit.job.rig.findings
        yield from self.fitter.stock.engines[winner.engine].findings(self.machine)


def _unfinished(found: Outcome) -> Iterator[Finding]:
    if found.interrupted:
        evidence = "The run was stopped, and its best so far is not confirmed."
        yield Finding("interrupted", "warning", evidence, "The same command resumes it.")
    elif not found.settled:
        late = [step.change.label for step in found.steps if step.verdict == "out of time"]
        evidence = "The budget ended before the smallest differences were settled."
        if late:
            evidence = f"The budget left these untried: {', '.join(late)}."
        yield Finding("budget-too-short", "info", evidence, "Add --resume to go on from here.")
