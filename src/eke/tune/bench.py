"""The search's trials on real servers, each written to the history as it ends."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from eke.measure import Trial
from eke.measure.turns import TurnTimer
from eke.progress import Progress
from eke.settings import Settings
from eke.store import History
from eke.store.records import Entry
from eke.tune.candidate import Candidate, as_candidate
from eke.tune.fitting import Fitter
from eke.tune.search import CONFIRMING, Past

_FRESH = 1000  # the last comparison's texts are numbered from here, so that the search saw none


class RealBench:
    def __init__(
        self,
        timer: TurnTimer,
        fitter: Fitter,
        history: History,
        run: int,
        earlier: Sequence[Sequence[Past]],
        progress: Progress,
    ) -> None:
        self.timer, self.fitter, self.history, self.run = timer, fitter, history, run
        self.deadline, self.progress = timer.deadline, progress
        self.budget = max(self.remaining(), 0.001)
        self.on_first: Callable[[Trial], None] = lambda trial: None  # gets the first that works
        self.sitting: list[Trial] = []
        self.trials = [past.trial for sitting in earlier for past in sitting]  # with candidates
        self._rounds = Counter((trial.settings, False) for trial in self.trials)
        self._fresh = _FRESH * (1 + len(earlier))

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def doing(self, text: str) -> None:
        self.progress.doing(text, 1 - self.remaining() / self.budget)

    def select(self, candidate: Candidate, reserve: float) -> Settings:
        """Readies the timer for this candidate, and gives the settings to run."""
        setup = self.fitter.setup(candidate)
        self.timer.engine, self.timer.model = setup.engine, setup.model
        self.timer.deadline = self.deadline - reserve
        return setup.settings

    def trial(
        self, settings: Settings, patience: float | None, reserve: float, purpose: str
    ) -> Trial:
        """Each candidate gets the same texts in the same order."""
        candidate, confirming = as_candidate(settings), purpose.endswith(CONFIRMING)
        self.doing(f"Timing a turn: {purpose}")
        number = self._rounds[candidate, confirming]
        self._rounds[candidate, confirming] += 1
        # An empty cache gives the cold first token, and speed against depth.
        empty = number < 2 and (confirming or purpose == "baseline")
        trial = self.timer.trial(
            self.select(candidate, reserve), patience, number + confirming * self._fresh, empty
        )
        notes = {
            "purpose": purpose,
            "confirming": confirming,
            "clock": self.budget - self.remaining(),
            "patience": patience,
            "candidate": asdict(candidate),
        }
        self.history.add_trial(self.run, trial, notes)
        trial = replace(trial, settings=candidate)
        if trial.measurement and not any(earlier.measurement for earlier in self.sitting):
            self.on_first(trial)
        self.sitting.append(trial)
        self.trials.append(trial)
        if purpose != "baseline" or trial.measurement or trial.out_of_memory:  # else an error
            self.progress.note(_describe(trial, purpose))
        return trial

    def of(self, candidate: Settings) -> list[Trial]:
        """Its trials that worked."""
        return [t for t in self.trials if t.settings == candidate and t.measurement]


def _describe(trial: Trial, purpose: str) -> str:
    if not (taken := trial.measurement):
        return f"{'':10}  {purpose}: {trial.status} ({trial.detail})"
    figures = f"prefill {taken.speed_pp:.1f}, decode {taken.speed_tg:.1f} t/s"
    if taken.acceptance is not None:
        figures += f", {taken.acceptance:.0%} of drafts accepted"
    return f"{taken.wait_seconds:8.2f} s  {purpose} ({figures})"


def past(entry: Entry) -> Past:
    fields: dict[str, Any] = entry.notes["candidate"]
    candidate = Candidate(**{**fields, "extra": tuple(fields["extra"])})
    return Past(
        replace(entry.trial, settings=candidate), entry.notes["clock"], entry.notes["patience"]
    )
