import math
import random

import pytest

from eke.settings import Settings
from eke.tune.search.surrogate import Observation, Surrogate

A, B = Settings(), Settings(ubatch=64)


def believe(waits):
    belief, draw = Surrogate(A), random.Random(0)
    for turn, (settings, wait) in enumerate(waits):
        noisy = wait * draw.lognormvariate(0, 0.02)
        belief.see(Observation(settings, noisy, clock=10 * turn, sitting=0, load=turn))
        belief.means([A])
    return belief


def test_a_machine_that_slows_twofold_is_told_apart_from_its_settings():
    order = [A, A, A, B] * 5 + [A, B, B, B] * 5  # so that B's plain mean is the slower one
    belief = believe((s, (0.9 if s == B else 1) * 2 ** (i / 39)) for i, s in enumerate(order))
    low, high = belief.gain(A, B).interval
    assert 1.05 < low < 1 / 0.9 < high
    assert max(belief.paces()) == pytest.approx(2, rel=0.1)


def test_one_wild_turn_counts_for_little():
    belief = believe([(A, 1), (B, 1)] * 5 + [(B, 3)] + [(A, 1), (B, 1)] * 5)
    assert abs(math.log(belief.gain(A, B).value)) < math.log(3) / 11 / 3


def test_adding_a_turn_to_the_solution_equals_solving_afresh():
    belief = believe([(A, 1), (B, 0.8)] * 17)
    extended = belief.advantage(A, B)
    belief.effects(Settings(threads=1))  # a new effect discards the solution
    assert belief.advantage(A, B) == pytest.approx(extended)
