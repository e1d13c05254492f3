"""When the pairs so far settle a duel. A gain is the old turn's time over the new one's."""

from collections.abc import Sequence
from typing import Literal

from eke.measure.stats import estimate

MAX_PAIRS = 6
MIN_GAIN = 1.02
# Judging after every pair gives luck several chances, so the earliest verdicts need large margins.
_SURE_AFTER_TWO = 1.2
_LOST_AFTER_ONE = 0.85
# One pair has no interval, so it must show more than a busy machine's speed swings by: twofold.
_SURE_AFTER_ONE = 2.5

Verdict = Literal["accepted", "slower", "no clear gain"]


def judge(gains: Sequence[float]) -> Verdict | None:
    """None asks for another pair."""
    gain, pairs = estimate(gains), len(gains)
    if gain.exceeds(_SURE_AFTER_TWO if pairs == 2 else MIN_GAIN):
        return "accepted"
    if gain.value < _LOST_AFTER_ONE or (gain.interval and gain.interval[1] < 1):
        return "slower"
    if pairs >= MAX_PAIRS or (pairs >= 2 and gain.value < MIN_GAIN):
        return "no clear gain"
    return None


def judge_unfinished(gains: Sequence[float]) -> Literal["accepted", "out of time"]:
    """For a duel that the budget cut short."""
    return "accepted" if gains and min(gains) > _SURE_AFTER_ONE else "out of time"
