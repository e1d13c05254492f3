"""What a search found, and the ladder of single changes that leads there."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from eke.measure import Measurement
from eke.measure.stats import Estimate, estimate, typical
from eke.settings import Settings
from eke.tune.search.evidence import Evidence
from eke.tune.space.candidate import Candidate
from eke.tune.space.changes import Change

Pair = tuple[Measurement, Measurement]  # before and after a change


@dataclass(frozen=True)
class Step:
    change: Change
    verdict: str  # docs/tuning.md lists them
    pairs: tuple[Pair, ...] = ()
    detail: str = ""
    fitted_gain: Estimate | None = None  # from all trials, with the machine's drift taken out
    fitted: Measurement | None = None

    @property
    def accepted(self) -> bool:
        return self.verdict in ("accepted", "required")

    @property
    def gain(self) -> Estimate | None:
        return self.fitted_gain or (estimate(gains(self.pairs)) if self.pairs else None)

    @property
    def measurement(self) -> Measurement | None:
        return self.fitted or (typical([after for _, after in self.pairs]) if self.pairs else None)


@dataclass(frozen=True)
class Outcome:
    steps: tuple[Step, ...]  # the ladder, then every other change considered
    candidate: Candidate
    baseline: Measurement
    best: Measurement
    gain: Estimate | None  # from fresh pairs of the baseline and the winner; None without a winner
    start: Candidate  # the baseline, which may have had to step down
    interrupted: bool = False  # then `settings` is the best so far, and is not confirmed
    settled: bool = True  # False if the budget ended a search that had more to learn
    objection: str | None = None  # why even `settings` should not be used
    drift: float = 1  # the machine's slowest pace over its fastest

    @property
    def settings(self) -> Settings:
        return self.candidate.settings

    @property
    def baseline_settings(self) -> Settings:
        return self.start.settings


def gains(pairs: Iterable[Pair]) -> list[float]:
    return [before.wait_seconds / after.wait_seconds for before, after in pairs]


class Ladder:
    """Its figures are scaled to the machine's pace at the moment when `baseline` was measured."""

    def __init__(self, evidence: Evidence, baseline: Measurement) -> None:
        self.evidence, self.surrogate, self.baseline = evidence, evidence.surrogate, baseline

    def rungs(self, top: Candidate, verdict: str, detail: str = "") -> Iterator[Step]:
        below = self.evidence.baseline
        for change in self._path(below, top) or self._trail(top):
            required = change.required and verdict == "accepted"
            yield self._step(below, change, "required" if required else verdict, detail)
            below = change.candidate

    def others(self, top: Candidate, settled: bool) -> Iterator[Step]:
        """The other changes to `top`, then those that failed on the way to it."""
        evidence, mine = self.evidence, set(self.surrogate.effects(top))
        for change in evidence.offers(top):
            if not mine.issuperset(self.surrogate.effects(change.candidate)):
                yield self._judged(top, change, settled)
        for candidate, why in evidence.objections.items():
            if candidate in evidence.origin and not mine.issuperset(
                self.surrogate.effects(candidate)
            ):
                yield Step(evidence.origin[candidate][1], why.verdict, detail=why.detail)

    def _judged(self, top: Candidate, change: Change, settled: bool) -> Step:
        evidence, candidate = self.evidence, change.candidate
        if why := evidence.objection(candidate):
            if candidate in evidence.taken:
                return self._step(top, change, why.verdict, why.detail)
            return Step(change, why.verdict, detail=why.detail)
        for other, why in evidence.objections.items():
            if why.verdict == "failed" and self._label(other) == change.label:
                return Step(change, why.verdict, detail=why.detail)
        if evidence.untried(candidate):
            return Step(change, "not tried" if settled else "out of time")
        new = set(self.surrogate.effects(candidate)) - set(self.surrogate.effects(top))
        if not any(new.issubset(self.surrogate.effects(other)) for other in evidence.taken):
            stops = (
                why for s, why in evidence.stopped.items() if new & set(self.surrogate.effects(s))
            )
            if details := evidence.stopped.get(candidate) or next(stops, None):
                return Step(change, "too slow", detail=details[-1])
        step = self._step(top, change, "no clear gain")
        low, high = (step.gain and step.gain.interval) or (1, 1)
        if low > 1:
            return replace(step, detail="ahead, but a change must be 99% sure")
        return replace(step, verdict="slower") if high < 1 else step

    def _label(self, candidate: Candidate) -> str | None:
        origin = self.evidence.origin.get(candidate)
        return origin[1].label if origin else None

    def _step(self, below: Candidate, change: Change, verdict: str, detail: str = "") -> Step:
        taken = self.evidence.taken
        pairs = tuple(zip(taken.get(below, ()), taken.get(change.candidate, ()), strict=False))
        gain = self.surrogate.gain(below, change.candidate)
        return Step(change, verdict, pairs, detail, gain, self.fitted(change.candidate, below))

    def fitted(self, candidate: Candidate, below: Candidate | None = None) -> Measurement:
        """Prefill and decode share the wait as they did in the trials most like these settings,
        above all in what sets them apart from `below`."""
        taken, mine = self.evidence.taken, set(self.surrogate.effects(candidate))
        new = mine - set(self.surrogate.effects(below or candidate))

        def unlikeness(other: Candidate) -> tuple[int, int]:
            its = set(self.surrogate.effects(other))
            return len(new - its), len(mine ^ its)

        alike = typical(taken[min(taken, key=unlikeness)])
        wait = (
            self.baseline.wait_seconds
            / self.surrogate.gain(self.evidence.baseline, candidate).value
        )
        scale = wait / alike.wait_seconds
        return replace(
            alike,
            t_pp=alike.t_pp * scale,
            t_tg=alike.t_tg * scale,
            empty_pp=alike.empty_pp and alike.empty_pp / scale,
            empty_tg=alike.empty_tg and alike.empty_tg / scale,
        )

    def _path(self, start: Candidate, top: Candidate) -> list[Change]:
        """Changes that each bring `start` nearer to `top`: measured ones first, then by gain."""
        goal = set(self.surrogate.effects(top))

        def distance(candidate: Candidate) -> int:
            return len(goal ^ set(self.surrogate.effects(candidate)))

        def order(change: Change) -> tuple[bool, float]:
            gain, _ = self.surrogate.advantage(start, change.candidate)
            return change.candidate not in self.evidence.taken, -gain

        offered = self.evidence.offers(start)
        nearer = [c for c in offered if distance(c.candidate) < distance(start)]
        reached = [set(self.surrogate.effects(change.candidate)) for change in nearer]
        # A change that only comes along with another is no step of its own.
        whole = (
            c for c, its in zip(nearer, reached, strict=True) if not any(its < r for r in reached)
        )
        for change in sorted(whole, key=order):
            if change.candidate == top:
                return [change]
            if rest := self._path(change.candidate, top):
                return [change, *rest]
        return []

    def _trail(self, top: Candidate) -> list[Change]:
        """The way by which the search first came there."""
        if top not in self.evidence.origin:
            return []
        below, change = self.evidence.origin[top]
        return [*self._trail(below), change]
