"""Climbs from the baseline one change at a time. It knows nothing of llama.cpp or the clock."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from eke.errors import EkeError, EngineError
from eke.measure import Measurement, Trial
from eke.measure.stats import Estimate, estimate, typical
from eke.settings import Settings
from eke.tune.judge import judge, judge_unfinished
from eke.tune.space import Change

FINAL_PAIRS = 4
# A challenger's first turn is stopped at this multiple of the best turn, plus a second. Any later
# turn is stopped only when it looks hung.
_FIRST_PATIENCE, _LATER_PATIENCE = 1.4, 10

Pair = tuple[Measurement, Measurement]  # before and after, measured back to back


class Bench(Protocol):
    def trial(
        self, settings: Settings, patience: float | None, reserve: float, purpose: str
    ) -> Trial:
        """One turn of `patience` seconds at most, leaving `reserve` seconds of the budget."""

    def remaining(self) -> float:
        """Seconds left of the budget."""


@dataclass(frozen=True)
class Step:
    change: Change
    verdict: str  # a judge.Verdict, a Trial's status, "required" or "not confirmed"
    pairs: tuple[Pair, ...] = ()
    detail: str = ""

    @property
    def accepted(self) -> bool:
        return self.verdict in ("accepted", "required")

    @property
    def gain(self) -> Estimate | None:
        return estimate(_gains(self.pairs)) if self.pairs else None

    @property
    def measurement(self) -> Measurement | None:
        return typical([after for _, after in self.pairs]) if self.pairs else None


@dataclass(frozen=True)
class Outcome:
    steps: tuple[Step, ...]  # every change considered, in order
    settings: Settings
    baseline: Measurement
    best: Measurement
    gain: Estimate | None  # from pairs of the baseline and the winner; None if they are the same


def _gains(pairs: Iterable[Pair]) -> list[float]:
    return [before.turn_seconds / after.turn_seconds for before, after in pairs]


class Search:
    def __init__(
        self,
        bench: Bench,
        baseline: Settings,
        changes: Callable[[Settings], Iterable[Change]],
        on_step: Callable[[Step], None] = lambda step: None,
    ) -> None:
        self.bench, self.baseline, self.changes, self.on_step = bench, baseline, changes, on_step
        self.best = baseline
        self.steps: list[Step] = []
        self.taken: dict[Settings, list[Measurement]] = {}
        self.overhead: float | None = None  # seconds to load, warm up and restore
        self.last: Settings | None = None
        self.spare: Trial | None = None  # the last trial, if no pair has used it

    def run(self) -> Outcome:
        self.spare = first = self._trial(self.baseline, None, 0, "baseline")
        if first.status == "out of time":
            raise EkeError(
                "The budget ran out before one baseline turn. Raise --budget or lower --depth."
            )
        if first.status != "ok":
            raise EngineError(f"The baseline failed: {first.detail}")
        while change := self._next_change():
            step = self._duel(change)
            if change.required and step.pairs and not step.accepted and step.verdict != "failed":
                step = replace(step, verdict="required")
            if step.accepted:
                self.best = change.settings
            self.steps.append(step)
            self.on_step(step)
        return self._confirm()

    def _next_change(self) -> Change | None:
        tried = {step.change.label for step in self.steps}
        fresh = (c for c in self.changes(self.best) if c.label not in tried)
        return next((c for c in fresh if c.settings != self.best), None)

    def _duel(self, change: Change) -> Step:
        pairs: list[Pair] = []
        while True:
            reserve = self._reserve()
            if self.bench.remaining() < self._pair_cost(self.best, change.settings) + reserve:
                return Step(change, judge_unfinished(_gains(pairs)), tuple(pairs))
            strict = not pairs and not change.required
            pair = self._pair(self.best, change.settings, strict, reserve, change.label)
            if isinstance(pair, Trial) and pair.status == "out of time":
                return Step(change, judge_unfinished(_gains(pairs)), tuple(pairs))
            if isinstance(pair, Trial):
                whose = "" if pair.settings == change.settings else "its rival's turn: "
                return Step(change, pair.status, tuple(pairs), whose + pair.detail)
            pairs.append(pair)
            if verdict := judge(_gains(pairs)):
                return Step(change, verdict, tuple(pairs))

    def _confirm(self) -> Outcome:
        """Measures the winner against the baseline directly, since gains need not multiply."""
        accepted = [step for step in self.steps if step.accepted]
        pairs = list(accepted[0].pairs) if len(accepted) == 1 else []
        crash = ""
        while accepted and len(pairs) < FINAL_PAIRS:
            if pairs and self.bench.remaining() < self._pair_cost(self.baseline, self.best):
                break
            pair = self._pair(self.baseline, self.best, False, 0, "all accepted changes")
            if isinstance(pair, Trial):
                if pair.status == "failed" and pair.settings == self.best:
                    crash = pair.detail
                break
            pairs.append(pair)

        gain = estimate(_gains(pairs)) if pairs else None
        required = any(step.change.required for step in accepted)
        if crash or (gain and gain.value <= 1 and not required):
            self.best, pairs, gain = self.baseline, [], None
            self.steps = [
                replace(step, verdict="not confirmed", detail=crash) if step.accepted else step
                for step in self.steps
            ]
        before = [pair[0] for pair in pairs] or self.taken[self.baseline]
        after = [pair[1] for pair in pairs] or self.taken[self.best]
        return Outcome(tuple(self.steps), self.best, typical(before), typical(after), gain)

    def _pair(
        self, old: Settings, new: Settings, strict: bool, reserve: float, purpose: str
    ) -> Pair | Trial:
        """The pair, or the trial that spoiled it.

        The old goes first if it ran last. That saves a load, and the order AB BA cancels a drift.
        """
        done: dict[Settings, Measurement] = {}
        for settings in (old, new) if self.last == old else (new, old):
            if self.spare and self.spare.settings == settings:
                trial = self.spare
            else:
                side = "with" if settings == new else "without"
                latest = self.taken[old][-1].turn_seconds
                patience = _LATER_PATIENCE * max(latest, self._turn(settings)) + 30
                if strict and settings == new:
                    patience = _FIRST_PATIENCE * max(latest, self._turn(old)) + 1
                trial = self._trial(settings, patience, reserve, f"{side} {purpose}")
            self.spare = None
            if not trial.measurement:
                return trial
            done[settings] = trial.measurement
        return done[old], done[new]

    def _trial(
        self, settings: Settings, patience: float | None, reserve: float, purpose: str
    ) -> Trial:
        before = self.bench.remaining()
        trial = self.bench.trial(settings, patience, reserve, purpose)
        if trial.measurement:
            if settings != self.last and settings in self.taken:
                extra = before - self.bench.remaining() - trial.turn_seconds
                self.overhead = min(extra, self.overhead or extra)
            self.taken.setdefault(settings, []).append(trial.measurement)
        self.last = settings
        return trial

    def _turn(self, settings: Settings) -> float:
        return typical(self.taken.get(settings) or self.taken[self.best]).turn_seconds

    def _pair_cost(self, old: Settings, new: Settings) -> float:
        if self.spare:  # half is done, and the challenger may be quick enough for any time left
            return 0
        return 1.05 * (self._turn(old) + self._turn(new)) + (self.overhead or 0)

    def _reserve(self) -> float:
        """Time for the last comparison. After one accepted change, that change's duel can serve."""
        accepted = sum(step.accepted for step in self.steps)
        return min(accepted, 2) * self._pair_cost(self.baseline, self.best)
