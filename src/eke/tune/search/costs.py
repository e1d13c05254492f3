"""Predicts how many seconds a trial will take, from the trials so far."""

import functools
import statistics
from collections.abc import Hashable

from eke.measure import Trial
from eke.tune.space.candidate import Candidate
from eke.tune.space.guide import Guide


class Costs:
    def __init__(self, guide: Guide) -> None:
        self._layout = functools.cache(guide.layout)
        self.running: Candidate | None = None
        self._loads: list[float] = []  # to start a server and reach the depth by a snapshot
        self._repeats: list[float] = []  # the same on a running one
        self._filled: set[Hashable] = set()
        self._fill_per_wait = 0.0
        self._turn_per_wait = 1.0

    def learn(self, candidate: Candidate, trial: Trial, elapsed: float) -> None:
        turn, was_running = trial.measurement, self.running == candidate
        self.running = candidate if turn else None
        if not turn:
            return
        self._turn_per_wait = turn.turn_seconds / turn.wait_seconds
        if trial.fill:
            self._fill_per_wait = trial.fill_seconds / turn.wait_seconds
        self._filled.add(self._layout(candidate))
        rest = max(0, elapsed - turn.turn_seconds - trial.fill_seconds)
        (self._repeats if was_running else self._loads).append(rest)

    @property
    def load(self) -> float:
        return statistics.median_low(self._loads or [0])

    def turn(self, wait: float) -> float:
        """Returns the cost of one turn on a server that is already running."""
        overhead = min(self.load, statistics.median_low(self._repeats or [0]))
        return wait * self._turn_per_wait + overhead

    def trial(self, candidate: Candidate, wait: float) -> float:
        return self.turn(wait) + (candidate != self.running) * self.start(candidate, wait)

    def start(self, candidate: Candidate, wait: float) -> float:
        """Returns the cost of loading a server and, without a snapshot, of filling its cache."""
        layout = self._layout(candidate)
        fills = layout is None or layout not in self._filled
        return self.load + fills * self._fill_per_wait * wait
