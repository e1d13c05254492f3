"""Joins the search to a real engine, the history and the progress display."""

import contextlib
import time
from dataclasses import replace

from eke.engine import Engine, logs, server_command, snapshots
from eke.engine.choice import kernel_obstacle, placement_obstacle, using_stock
from eke.engine.flags import SPELLINGS, check_supported, given_in_extra
from eke.errors import BadInput, EkeError, EngineTimeout
from eke.findings import Finding
from eke.hardware import Machine, detect_machine
from eke.measure import Trial, Workload
from eke.measure.context import context_for, context_limit
from eke.measure.turns import TurnTimer
from eke.model import Model
from eke.progress import QUIET, Progress
from eke.settings import Settings, check_range
from eke.store import History
from eke.tune.result import Tuning
from eke.tune.search import Outcome, Search, Step
from eke.tune.space import Space

DEFAULT_BUDGET = 900
_CONTEXT_STEP = 4096


def tune(
    engine: Engine,
    model: Model,
    settings: Settings | None = None,
    workload: Workload | None = None,
    *,
    budget: float = DEFAULT_BUDGET,
    machine: Machine | None = None,
    progress: Progress = QUIET,
) -> Tuning:
    """Searches for `budget` seconds at most, and stores the winner as the model's profile.

    Whatever `settings` sets stays fixed, in the baseline too, except that the baseline always has
    stock attention.
    """
    settings, workload = settings or Settings(), workload or Workload()
    machine = machine or detect_machine()
    check_range("the budget", budget, 1, 1 << 20)
    check_supported(engine, settings)
    baseline = replace(settings, context=_context(model, settings, workload), attention="stock")
    started = time.monotonic()
    wanted = settings.attention != "stock"
    # This starts servers of its own, so it comes before the model takes the memory.
    obstacle = kernel_obstacle(engine, settings, progress) if wanted else None

    with History() as history, snapshots.snapshot_folder() as folder:
        timer = TurnTimer(engine, model, workload, folder, started + budget)
        with contextlib.closing(timer):
            progress.doing("Loading the model")
            try:
                log = timer.serve(baseline).process.log()
            except EngineTimeout as error:
                if timer.remaining() > 1:
                    raise
                raise EkeError("The budget ran out while the model loaded. Raise it.") from error
            if wanted and not obstacle:
                obstacle = placement_obstacle(engine, model, settings, lambda: log)
            space = _space(engine, machine, settings, workload, log, kernel=wanted and not obstacle)
            findings = [using_stock(obstacle, settings)] if obstacle else []
            for finding in findings:
                progress.found(finding)
            run = history.start_run("tune", model, machine, engine, workload)
            bench = _Bench(timer, history, run, budget, progress)
            outcome = Search(bench, baseline, space.changes, bench.report).run()
        result = Tuning(
            run=run,
            outcome=outcome,
            baseline_settings=baseline,
            command=server_command(engine, model, outcome.settings),
            findings=(*findings, *_caveats(outcome), *engine.findings(machine)),
            seconds=time.monotonic() - started,
        )
        history.finish_run(run, result.document(), outcome.settings, outcome.best)
    return result


def _context(model: Model, settings: Settings, workload: Workload) -> int:
    """The user's context, or the next round size that holds the turn."""
    trained, needed = context_limit(model), workload.cells
    if needed > trained:
        raise BadInput(
            f"The turn needs {needed} tokens and the model holds {trained}. Lower --depth."
        )
    if settings.context is None:
        return context_for(model, settings, needed, _CONTEXT_STEP)
    if settings.context < needed * settings.streams:
        raise BadInput(
            f"The turn needs -c {needed * settings.streams}, not {settings.context}. "
            "Raise -c or lower --depth."
        )
    return settings.context


def _space(
    engine: Engine,
    machine: Machine,
    settings: Settings,
    workload: Workload,
    baseline_log: str,
    kernel: bool,
) -> Space:
    given = {name for name in SPELLINGS if getattr(settings, name) is not None}
    return Space(
        fixed=frozenset(given | given_in_extra(settings)),
        kernel=kernel,
        kernel_required=settings.attention == "eke",
        flash_by_default=logs.flash_attention_on(baseline_log),
        cache_types=engine.support.cache_types,
        default_threads=engine.support.default_threads or machine.cores,
        cores=machine.cores,
        threads=machine.threads,
        prompt=workload.prompt,
    )


def _caveats(outcome: Outcome) -> list[Finding]:
    findings = []
    if late := [step.change.label for step in outcome.steps if step.verdict == "out of time"]:
        evidence = f"The budget left these unsettled: {', '.join(late)}."
        findings.append(Finding("budget-too-short", "info", evidence, "Raise --budget for them."))
    if outcome.settings.quantised_v and any(s.accepted and s.change.lossy for s in outcome.steps):
        evidence = (
            "The winner's q8_0 cache is lossy, and eke has not checked its effect on answers."
        )
        findings.append(Finding("lossy-cache", "info", evidence, "-ctk f16 rules it out."))
    return findings


class _Bench:
    def __init__(
        self, timer: TurnTimer, history: History, run: int, budget: float, progress: Progress
    ) -> None:
        self.timer, self.history, self.run = timer, history, run
        self.budget, self.deadline, self.progress = budget, timer.deadline, progress

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def trial(
        self, settings: Settings, patience: float | None, reserve: float, purpose: str
    ) -> Trial:
        self.progress.doing(f"Timing a turn: {purpose}", 1 - self.remaining() / self.budget)
        self.timer.deadline = self.deadline - reserve
        trial = self.timer.trial(settings, patience)
        self.history.add_trial(self.run, trial)
        if taken := trial.measurement:
            self.progress.note(
                f"  {taken.turn_seconds:6.2f} s  {purpose} "
                f"(prefill {taken.speed_pp:.1f}, decode {taken.speed_tg:.1f} t/s)"
            )
        return trial

    def report(self, step: Step) -> None:
        gain = f", {step.gain.value:.2f}×" if step.gain else ""
        self.progress.note(f"{step.change.label}: {step.verdict}{gain}")
