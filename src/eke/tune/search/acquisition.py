"""Chooses the next trial: the one that best narrows the open comparisons, for its cost."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eke.tune.search.costs import Costs
from eke.tune.search.evidence import SURE, Evidence
from eke.tune.search.surrogate import Array, Posterior
from eke.tune.space.candidate import Candidate
from eke.tune.space.changes import Change

MOST_TRIALS, _LONG_RUN = 500, 100
# The worth of a trial, as a share of the wait, below which the search ends.
_ENOUGH, _ENOUGH_IF_QUICK = 0.00005, 0.01
_RUNNERS_UP = 4
_COMBINATIONS, _MOST_COMBINED, _DOUBTED = 3, 4, 8


@dataclass(frozen=True)
class Coverage:
    """Describes what the rest of the budget should allow, once the baseline has been timed."""

    load: float
    fill: float
    turn: float
    trials: int
    changes: tuple[Change, ...]  # those not tried yet, the most promising first


class Acquisition:
    def __init__(self, evidence: Evidence, costs: Costs, quick: bool) -> None:
        self.evidence, self.surrogate = evidence, evidence.surrogate
        self.costs, self.quick = costs, quick
        self.settled = False  # whether no trial was wanted last time, whatever its cost
        self._draw = random.Random(0)

    def coverage(self, fill: float, turn: float, seconds: float) -> Coverage:
        evidence, costs = self.evidence, self.costs
        wait = evidence.wait(evidence.baseline)
        fresh = [c for c in evidence.offers(evidence.baseline) if evidence.untried(c.candidate)]
        fresh.sort(key=lambda c: -sum(self.surrogate.advantage(evidence.baseline, c.candidate)))
        left = seconds - 2 * (costs.load + 2 * costs.turn(wait))  # after two fresh pairs
        prices = [costs.trial(change.candidate, wait) for change in fresh]
        trials = int(np.sum(np.cumsum(prices) <= left))
        if trials == len(fresh):
            more = max(0, left - sum(prices)) / (costs.load + costs.turn(wait))
            trials = int(min(trials + more, MOST_TRIALS))
        return Coverage(costs.load, fill, turn, trials, tuple(fresh))

    def choose(self, leader: Candidate, now: float, seconds: float) -> tuple[Candidate, str] | None:
        """Returns a candidate whose trial fits into `seconds`, and its label."""
        evidence, surrogate = self.evidence, self.surrogate
        labels, size = self._rivals(leader), len(surrogate.effects(leader))
        rivals = list(labels)[1:]
        simpler = [len(surrogate.effects(candidate)) < size for candidate in rivals]
        weights = comparison_weights(surrogate.posterior(list(labels)), simpler)
        tried = (i for i in np.argsort(-weights) if not evidence.untried(rivals[i]))
        doubted = [labels[rivals[i]] for i in tried if weights[i] > weights.max() / 5]
        for candidate, label in self._combined(leader, doubted[:_DOUBTED]):
            labels.setdefault(candidate, label)

        field = list(labels)
        posterior = surrogate.posterior(field, now)
        waits = zip(field, np.exp(posterior.mean[:-1] + posterior.mean[-1]), strict=True)
        prices = np.array([self.costs.trial(candidate, wait) for candidate, wait in waits])
        own = np.array([surrogate.next_noise(candidate) for candidate in field])
        noise = np.sqrt(np.square(own) + surrogate.walk**2 * prices / 100)
        value = trial_values(posterior, weights, noise)
        wanted = self._wanted(field, value)
        self.settled = not wanted.any()
        possible = wanted & (1.1 * prices <= seconds)
        if not possible.any():
            return None
        # One wild turn can make a change look hopeless, so a long run keeps time to try each.
        untried = possible & [evidence.untried(candidate) for candidate in field]
        if len(surrogate.observations) >= _LONG_RUN and 3 * prices[untried].sum() > seconds:
            possible = untried
        chosen = field[int(np.argmax(np.where(possible, value / prices, -np.inf)))]
        return chosen, labels[chosen]

    def _wanted(self, field: Sequence[Candidate], value: Array) -> NDArray[np.bool_]:
        evidence = self.evidence
        if not evidence.may_win(field[0]):  # then any valid candidate is a gain, however slow
            return np.array([candidate not in evidence.measured for candidate in field])
        enough = _ENOUGH_IF_QUICK if self.quick else _ENOUGH
        # A rule of thumb never rules a change out.
        untried = np.array([evidence.untried(candidate) for candidate in field])
        may_repeat = len(self.surrogate.observations) < MOST_TRIALS
        return np.asarray(untried | (value > enough) & may_repeat)

    def _rivals(self, leader: Candidate) -> dict[Candidate, str]:
        """Returns the leader and all that it is to be compared with, each with its label."""
        evidence = self.evidence
        labels = {leader: "the baseline" if leader == evidence.baseline else "the leader"}
        labels |= {change.candidate: change.label for change in evidence.offers(leader)}
        for candidate in evidence.ranking()[: 1 + _RUNNERS_UP]:
            labels.setdefault(candidate, "a runner-up")
        return {s: text for s, text in labels.items() if s == leader or evidence.worth_timing(s)}

    def _combined(self, leader: Candidate, doubted: list[str]) -> Iterator[tuple[Candidate, str]]:
        """Combines changes that were each tried before, so that one trial bears on them all."""
        evidence = self.evidence
        for _ in range(_COMBINATIONS if len(doubted) > 1 else 0):
            candidate, made = leader, list[str]()
            for label in self._draw.sample(doubted, min(len(doubted), _MOST_COMBINED)):
                offers = evidence.offers(candidate)
                further = next((c.candidate for c in offers if c.label == label), None)
                if further and evidence.worth_timing(further) and not evidence.untried(further):
                    candidate, made = further, [*made, label]
                    yield candidate, " + ".join(made)


def _contrasts(posterior: Posterior, count: int) -> tuple[Array, Array]:
    """Returns the log gains of candidates 1 to `count` over candidate 0, and their covariances."""
    gains = posterior.mean[0] - posterior.mean[1 : count + 1]
    return gains, posterior.covariance[0] - posterior.covariance[1 : count + 1]


def comparison_weights(posterior: Posterior, simpler: Sequence[bool]) -> Array:
    """Returns the worth of narrowing each comparison with candidate 0 by a unit of variance.

    `simpler` says of each rival whether it is nearer to the baseline, and so wins a draw.
    """
    gains, covariances = _contrasts(posterior, len(simpler))
    variances = covariances[:, 0] - np.diagonal(covariances, 1)
    deviations = np.sqrt(np.maximum(variances, 1e-10))
    ahead = np.where(simpler, -gains, gains) / deviations  # the less simple of the two
    from_a_verdict = np.maximum(-ahead, 0) + np.maximum(ahead - SURE, 0)
    density = np.exp(-np.square(from_a_verdict) / 2) / np.sqrt(8 * np.pi) / deviations
    # A change that is ahead but not yet sure would be dropped, so its whole gain is at stake.
    return np.asarray(density * (1 + np.square(np.clip(ahead, 0, SURE))))


def trial_values(posterior: Posterior, weights: Array, noise: Array) -> Array:
    """Estimates how far timing each candidate would lower the final choice's log wait."""
    _, covariances = _contrasts(posterior, len(weights))
    with_timing = covariances[:, :-1] + covariances[:, -1:]
    whole = posterior.covariance
    timing = np.diag(whole)[:-1] + 2 * whole[-1, :-1] + whole[-1, -1] + np.square(noise)
    return np.asarray(weights @ np.square(with_timing) / timing)
