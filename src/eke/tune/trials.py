"""Runs the search's trials on real servers, and writes each to the history as it ends."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eke.measure import Trial
from eke.measure.turns import TurnTimer
from eke.progress import Progress
from eke.settings import Settings
from eke.store import History
from eke.tune.search.evidence import Past
from eke.tune.search.loop import CONFIRMING
from eke.tune.space.candidate import Candidate
from eke.tune.space.resolve import Resolver

_FRESH = 1000  # the last comparison's texts are numbered from here, so that the search saw none


@dataclass
class EngineBench:
    timer: TurnTimer
    resolver: Resolver
    history: History
    run: int
    earlier: Sequence[Sequence[Past]]  # the trials of each session that this one resumes
    progress: Progress
    on_first_success: Callable[[Candidate, Trial], None] = lambda candidate, trial: None

    def __post_init__(self) -> None:
        self.deadline = self.timer.deadline
        self.budget = max(self.remaining(), 0.001)
        self.session: list[Trial] = []
        self.trials = [(past.candidate, past.trial) for session in self.earlier for past in session]
        self._rounds = Counter((candidate, False) for candidate, _ in self.trials)

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def doing(self, text: str) -> None:
        self.progress.doing(text, 1 - self.remaining() / self.budget)

    def select(self, candidate: Candidate, reserve: float) -> Settings:
        """Readies the timer for this candidate, and returns the settings to run."""
        setup = self.resolver.setup(candidate)
        self.timer.engine, self.timer.model = setup.engine, setup.model
        self.timer.deadline = self.deadline - reserve
        return setup.settings

    def trial(
        self, candidate: Candidate, patience: float | None, reserve: float, purpose: str
    ) -> Trial:
        """Each candidate gets the same texts in the same order."""
        confirming = purpose.endswith(CONFIRMING)
        self.doing(f"Timing a turn: {purpose}")
        number = self._rounds[candidate, confirming]
        self._rounds[candidate, confirming] += 1
        # An empty cache gives the cold first token, and speed against depth.
        empty = number < 2 and (confirming or purpose == "baseline")
        text = number + confirming * _FRESH * (1 + len(self.earlier))
        trial = self.timer.trial(self.select(candidate, reserve), patience, text, empty)
        notes = {
            "purpose": purpose,
            "confirming": confirming,
            "clock": self.budget - self.remaining(),
            "patience": patience,
            "candidate": candidate.values,
        }
        self.history.add_trial(self.run, trial, notes)
        if trial.measurement and not any(earlier.measurement for earlier in self.session):
            self.on_first_success(candidate, trial)
        self.session.append(trial)
        self.trials.append((candidate, trial))
        if purpose != "baseline" or trial.measurement or trial.out_of_memory:  # else it is raised
            self.progress.note(_describe(trial, purpose))
        return trial

    def of(self, candidate: Candidate) -> list[Trial]:
        """Returns the candidate's successful trials."""
        return [t for its, t in self.trials if its == candidate and t.measurement]


def _describe(trial: Trial, purpose: str) -> str:
    if not (turn := trial.measurement):
        return f"{'':10}  {purpose}: {trial.status} ({trial.detail})"
    figures = f"prefill {turn.speed_pp:.1f}, decode {turn.speed_tg:.1f} t/s"
    if turn.acceptance is not None:
        figures += f", {turn.acceptance:.0%} of drafts accepted"
    return f"{turn.wait_seconds:8.2f} s  {purpose} ({figures})"
