"""All that a search has learned: the trials, what they suggest, and what is ruled out."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

from eke.measure import Measurement, Trial
from eke.tune.search.surrogate import Observation, Surrogate
from eke.tune.space.candidate import Candidate
from eke.tune.space.changes import Change
from eke.tune.space.guide import Guide, Objection

# Standard deviations by which a change must be ahead to stay in the winner. It is more than a lone
# 95% test asks, since a run makes a dozen such tests.
SURE = 2.5
_HANDICAP = 0.004  # in the ranking, for each setting that differs from the baseline
_MOST_STOPS = 2
_SAFER = ", stepped down"
_PAST_PATIENCE = 1.15  # a turn that was stopped is taken to be this much longer than its limit


@dataclass(frozen=True)
class Past:
    """A finished trial, `clock` seconds into its session."""

    candidate: Candidate
    trial: Trial
    clock: float
    patience: float | None = None


class Evidence:
    def __init__(
        self,
        baseline: Candidate,
        changes: Callable[[Candidate], Iterable[Change]],
        guide: Guide,
        decode_share: float,
    ) -> None:
        self.baseline, self.guide, self._changes = baseline, guide, changes
        self._shares = {"both": 1, "decode": decode_share, "prefill": 1 - decode_share}
        self.surrogate = Surrogate(baseline)
        self.taken: dict[Candidate, list[Measurement]] = {}
        self.stopped: dict[Candidate, list[str]] = {}  # as too slow, and why
        self.objections: dict[Candidate, Objection] = {}
        self.origin: dict[Candidate, tuple[Candidate, Change]] = {}  # how each was first reached
        self.instead: dict[Candidate, Candidate] = {}  # what each has stepped down to
        self.required: set[int] = set()  # the effects that a winner must have
        self._offers: dict[Candidate, list[Change]] = {}
        self._wrong: dict[Hashable, Objection] = {}  # by Guide.answers
        self._fatal: dict[frozenset[int], Objection] = {}  # effects that have never worked
        self._tried: set[int] = set()  # effects
        self._loads = 0

    def offers(self, candidate: Candidate) -> list[Change]:
        """The changes to these settings, each stepped down as far as it has had to."""
        if candidate not in self._offers:
            self._offers[candidate] = list(self._changes(candidate))
            for change in self._offers[candidate]:
                # A change to one phase matters as far as that phase does.
                self.surrogate.expect(change, max(0.25, self._shares[change.phase]))
                if change.candidate != self.baseline:
                    self.origin.setdefault(change.candidate, (candidate, change))
        if not self.instead:
            return self._offers[candidate]
        itself = [Change("the baseline", candidate)] * (
            candidate == self.baseline and candidate in self.instead
        )
        return [self._stepped_down(change) for change in (*itself, *self._offers[candidate])]

    def _stepped_down(self, change: Change) -> Change:
        candidate = change.candidate
        while candidate in self.instead:
            candidate = self.instead[candidate]
        if candidate is change.candidate:
            return change
        return replace(
            change, label=f"{change.label.removesuffix(_SAFER)}{_SAFER}", candidate=candidate
        )

    def add(self, past: Past, session: int) -> None:
        candidate, trial, clock, patience = past.candidate, past.trial, past.clock, past.patience
        taken, seen = trial.measurement, self.surrogate.observations
        self._loads += not seen or (seen[-1].candidate, seen[-1].session) != (candidate, session)
        if taken:
            self.taken.setdefault(candidate, []).append(taken)
            self._tried.update(self.surrogate.effects(candidate))
            # What speculation gains depends on the text, which differs between turns.
            by_text = 0.2 * min(1, taken.drafted / taken.workload.generate)
            wait = taken.wait_seconds
            self.surrogate.see(Observation(candidate, wait, clock, session, self._loads, by_text))
        elif trial.status == "too slow" and patience and candidate not in self.taken:
            self.stopped.setdefault(candidate, []).append(trial.detail)
            self._tried.update(self.surrogate.effects(candidate))
            wait = patience * _PAST_PATIENCE
            self.surrogate.see(Observation(candidate, wait, clock, session, self._loads, 0.1))
        elif trial.status != "out of time":
            hung = trial.status == "too slow"
            objection = Objection("failed", "it seemed to hang: " * hung + trial.detail)
            self.object(candidate, objection, trial.out_of_memory, failed=True)

    def object(
        self,
        candidate: Candidate,
        why: Objection,
        out_of_memory: bool = False,
        failed: bool = False,
    ) -> None:
        self.objections[candidate] = why
        if why.scope == "answers":
            self._wrong[self.guide.answers(candidate)] = why
        elif failed or why.scope == "memory":
            safer = self.guide.step_down(candidate, out_of_memory or why.scope == "memory")
            if safer and safer not in self.objections and safer != self.baseline:
                self.instead[candidate] = safer
                itself = candidate, Change("the baseline", candidate)
                parent, change = self.origin.get(candidate, itself)
                self.origin.setdefault(safer, (parent, self._stepped_down(change)))
            elif failed:
                self._rule_out_what_is_new(candidate, why)

    def _rule_out_what_is_new(self, candidate: Candidate, why: Objection) -> None:
        """So that the change which failed is not tried again on top of each new leader."""
        first = candidate
        while earlier := next((a for a, b in self.instead.items() if b == first), None):
            first = earlier
        sound = {effect for other in self.taken for effect in self.surrogate.effects(other)}
        if new := frozenset(self.surrogate.effects(first)) - sound:
            self._fatal[new] = why

    def objection(self, candidate: Candidate) -> Objection | None:
        if found := self.objections.get(candidate):
            return found
        if self._wrong and (found := self._wrong.get(self.guide.answers(candidate))):
            return found
        mine = self.surrogate.effects(candidate)
        return next((why for new, why in self._fatal.items() if new.issubset(mine)), None)

    def untried(self, candidate: Candidate) -> bool:
        """Whether it has a setting that no trial has had."""
        return not self._tried.issuperset(self.surrogate.effects(candidate))

    def may_win(self, candidate: Candidate) -> bool:
        return self.required.issubset(self.surrogate.effects(candidate)) and not self.objection(
            candidate
        )

    def worth_timing(self, candidate: Candidate) -> bool:
        """One slow turn may have been the machine's doing."""
        return self.may_win(candidate) and len(self.stopped.get(candidate, ())) < _MOST_STOPS

    def ranking(self) -> list[Candidate]:
        """The measured candidates that may win, the best first."""
        field = [candidate for candidate in self.taken if self.may_win(candidate)]
        scores = dict(zip(field, self.surrogate.means(field), strict=True))
        return sorted(field, key=lambda s: scores[s] + _HANDICAP * len(self.surrogate.effects(s)))

    def simplest(self, leader: Candidate, keep_one: bool = False) -> Candidate:
        """The leader, without the changes that are not clearly ahead; or else with its surest."""
        mine, leads = set(self.surrogate.effects(leader)), {}
        for change in self.offers(leader):
            if mine > set(self.surrogate.effects(change.candidate)) and self.may_win(
                change.candidate
            ):
                gain, deviation = self.surrogate.advantage(change.candidate, leader)
                leads[change.candidate] = gain / max(deviation, 1e-9)
        if keep_one:
            leads.pop(self.baseline, None)
        if min(leads.values(), default=SURE) >= SURE:
            return leader
        return self.simplest(min(leads, key=leads.__getitem__), keep_one)

    def wait(self, candidate: Candidate) -> float:
        """At the machine's present pace."""
        return math.exp(self.surrogate.posterior([candidate]).mean.sum())
