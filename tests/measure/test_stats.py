import random

import pytest

from eke.measure.stats import estimate


def test_a_worked_example():
    found = estimate([1, 2, 4])  # log2: mean 1 and deviation 1; t for 2 degrees of freedom is 4.303
    margin = 4.302653 / 3**0.5
    assert found.value == pytest.approx(2)
    assert found.interval == pytest.approx((2 ** (1 - margin), 2 ** (1 + margin)))


def test_one_sample_has_no_interval_and_proves_nothing():
    assert estimate([100]).interval is None
    assert not estimate([100]).exceeds(1)


def test_the_interval_holds_the_truth_95_times_in_100():
    draw = random.Random(0)
    intervals = [
        estimate(draw.lognormvariate(0, 0.3) for _ in range(3)).interval for _ in range(4000)
    ]
    assert sum(low < 1 < high for low, high in intervals) / 4000 == pytest.approx(0.95, abs=0.012)
