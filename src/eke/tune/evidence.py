"""All that a search has learned: the trials, what they suggest, and what is ruled out."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from eke.measure import Measurement, Trial
from eke.settings import Settings
from eke.tune.belief import Belief, Sighting
from eke.tune.guide import Guide, Objection
from eke.tune.space import Change

# Standard deviations by which a change must be ahead to stay in the winner. It is more than a lone
# 95% test asks, since a run makes a dozen such tests.
SURE = 2.5
_HANDICAP = 0.004  # in the ranking, for each setting that differs from the baseline
_MOST_STOPS = 2
_SAFER = ", stepped down"
_PAST_PATIENCE = 1.15  # a turn that was stopped is taken to be this much longer than its limit


class Evidence:
    def __init__(
        self,
        baseline: Settings,
        changes: Callable[[Settings], Iterable[Change]],
        guide: Guide,
        decode_share: float,
    ) -> None:
        self.baseline, self.guide, self._changes = baseline, guide, changes
        self._shares = {"both": 1, "decode": decode_share, "prefill": 1 - decode_share}
        self.belief = Belief(baseline)
        self.taken: dict[Settings, list[Measurement]] = {}
        self.stopped: dict[Settings, list[str]] = {}  # as too slow, and why
        self.objections: dict[Settings, Objection] = {}
        self.origin: dict[Settings, tuple[Settings, Change]] = {}  # how each was first reached
        self.instead: dict[Settings, Settings] = {}  # what each has stepped down to
        self.required: set[int] = set()  # the effects that a winner must have
        self._offers: dict[Settings, list[Change]] = {}
        self._wrong: dict[Hashable, Objection] = {}  # by Guide.answers
        self._fatal: dict[frozenset[int], Objection] = {}  # effects that have never worked
        self._tried: set[int] = set()  # effects
        self._loads = 0

    def offers(self, settings: Settings) -> list[Change]:
        """The changes to these settings, each stepped down as far as it has had to."""
        if settings not in self._offers:
            self._offers[settings] = list(self._changes(settings))
            for change in self._offers[settings]:
                # A change to one phase matters as far as that phase does.
                self.belief.expect(change, max(0.25, self._shares[change.phase]))
                if change.settings != self.baseline:
                    self.origin.setdefault(change.settings, (settings, change))
        if not self.instead:
            return self._offers[settings]
        itself = [Change("the baseline", settings)] * (
            settings == self.baseline and settings in self.instead
        )
        return [self._stepped_down(change) for change in (*itself, *self._offers[settings])]

    def _stepped_down(self, change: Change) -> Change:
        settings = change.settings
        while settings in self.instead:
            settings = self.instead[settings]
        if settings is change.settings:
            return change
        return replace(
            change, label=f"{change.label.removesuffix(_SAFER)}{_SAFER}", settings=settings
        )

    def add(self, trial: Trial, clock: float, sitting: int, patience: float | None) -> None:
        settings, taken, seen = trial.settings, trial.measurement, self.belief.sightings
        self._loads += not seen or (seen[-1].settings, seen[-1].sitting) != (settings, sitting)
        if taken:
            self.taken.setdefault(settings, []).append(taken)
            self._tried.update(self.belief.effects(settings))
            # What speculation gains depends on the text, which differs between turns.
            by_text = 0.2 * min(1, taken.drafted / taken.workload.generate)
            wait = taken.wait_seconds
            self.belief.see(Sighting(settings, wait, clock, sitting, self._loads, by_text))
        elif trial.status == "too slow" and patience and settings not in self.taken:
            self.stopped.setdefault(settings, []).append(trial.detail)
            self._tried.update(self.belief.effects(settings))
            wait = patience * _PAST_PATIENCE
            self.belief.see(Sighting(settings, wait, clock, sitting, self._loads, 0.1))
        elif trial.status != "out of time":
            hung = trial.status == "too slow"
            objection = Objection("failed", "it seemed to hang: " * hung + trial.detail)
            self.object(settings, objection, trial.out_of_memory, failed=True)

    def object(
        self, settings: Settings, why: Objection, out_of_memory: bool = False, failed: bool = False
    ) -> None:
        self.objections[settings] = why
        if why.scope == "answers":
            self._wrong[self.guide.answers(settings)] = why
        elif failed or why.scope == "memory":
            safer = self.guide.step_down(settings, out_of_memory or why.scope == "memory")
            if safer and safer not in self.objections and safer != self.baseline:
                self.instead[settings] = safer
                itself = settings, Change("the baseline", settings)
                parent, change = self.origin.get(settings, itself)
                self.origin.setdefault(safer, (parent, self._stepped_down(change)))
            elif failed:
                self._rule_out_what_is_new(settings, why)

    def _rule_out_what_is_new(self, settings: Settings, why: Objection) -> None:
        """So that the change which failed is not tried again on top of each new leader."""
        first = settings
        while earlier := next((a for a, b in self.instead.items() if b == first), None):
            first = earlier
        sound = {effect for other in self.taken for effect in self.belief.effects(other)}
        if new := frozenset(self.belief.effects(first)) - sound:
            self._fatal[new] = why

    def objection(self, settings: Settings) -> Objection | None:
        if found := self.objections.get(settings):
            return found
        if self._wrong and (found := self._wrong.get(self.guide.answers(settings))):
            return found
        mine = self.belief.effects(settings)
        return next((why for new, why in self._fatal.items() if new.issubset(mine)), None)

    def untried(self, settings: Settings) -> bool:
        """Whether it has a setting that no trial has had."""
        return not self._tried.issuperset(self.belief.effects(settings))

    def may_win(self, settings: Settings) -> bool:
        return self.required.issubset(self.belief.effects(settings)) and not self.objection(
            settings
        )

    def worth_timing(self, settings: Settings) -> bool:
        """One slow turn may have been the machine's doing."""
        return self.may_win(settings) and len(self.stopped.get(settings, ())) < _MOST_STOPS

    def ranking(self) -> list[Settings]:
        """The measured candidates that may win, the best first."""
        field = [settings for settings in self.taken if self.may_win(settings)]
        scores = dict(zip(field, self.belief.means(field), strict=True))
        return sorted(field, key=lambda s: scores[s] + _HANDICAP * len(self.belief.effects(s)))

    def simplest(self, leader: Settings, keep_one: bool = False) -> Settings:
        """The leader, without the changes that are not clearly ahead; or else with its surest."""
        mine, leads = set(self.belief.effects(leader)), {}
        for change in self.offers(leader):
            if mine > set(self.belief.effects(change.settings)) and self.may_win(change.settings):
                gain, deviation = self.belief.advantage(change.settings, leader)
                leads[change.settings] = gain / max(deviation, 1e-9)
        if keep_one:
            leads.pop(self.baseline, None)
        if min(leads.values(), default=SURE) >= SURE:
            return leader
        return self.simplest(min(leads, key=leads.__getitem__), keep_one)

    def wait(self, settings: Settings) -> float:
        """At the machine's present pace."""
        return math.exp(self.belief.view([settings]).mean.sum())
