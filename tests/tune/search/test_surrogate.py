import math
import random

import pytest

from eke.settings import Settings
from eke.tune.search.surrogate import Observation, Surrogate
from eke.tune.space.candidate import Candidate

A, B = Candidate(Settings()), Candidate(Settings(ubatch=64))


def fitted(waits):
    surrogate, draw = Surrogate(A), random.Random(0)
    for turn, (candidate, wait) in enumerate(waits):
        noisy = wait * draw.lognormvariate(0, 0.02)
        surrogate.observe(Observation(candidate, noisy, clock=10 * turn, session=0, load=turn))
        surrogate.means([A])
    return surrogate


def test_a_machine_that_slows_twofold_is_told_apart_from_its_settings():
    order = [A, A, A, B] * 5 + [A, B, B, B] * 5  # so that B's plain mean is the slower one
    surrogate = fitted((s, (0.9 if s == B else 1) * 2 ** (i / 39)) for i, s in enumerate(order))
    low, high = surrogate.gain(A, B).interval
    assert 1.05 < low < 1 / 0.9 < high
    assert max(surrogate.paces()) == pytest.approx(2, rel=0.1)


def test_one_wild_turn_counts_for_little():
    surrogate = fitted([(A, 1), (B, 1)] * 5 + [(B, 3)] + [(A, 1), (B, 1)] * 5)
    assert abs(math.log(surrogate.gain(A, B).value)) < math.log(3) / 11 / 3


def test_adding_a_turn_to_the_solution_equals_solving_afresh():
    surrogate = fitted([(A, 1), (B, 0.8)] * 17)
    extended = surrogate.advantage(A, B)
    surrogate.effects(A.but(threads=1))  # a new effect discards the solution
    assert surrogate.advantage(A, B) == pytest.approx(extended)
