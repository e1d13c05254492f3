"""Means and intervals, on a log scale: a machine's noise multiplies times, it does not add."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from eke.measure.values import Measurement


@dataclass(frozen=True)
class Estimate:
    """A geometric mean with its 95% Student's t interval, which one sample does not have."""

    value: float
    interval: tuple[float, float] | None
    samples: int

    def exceeds(self, limit: float) -> bool:
        return self.interval is not None and self.interval[0] > limit


def estimate(samples: Iterable[float]) -> Estimate:
    from scipy.special import stdtrit

    logs = [math.log(sample) for sample in samples]
    mean, n = statistics.fmean(logs), len(logs)
    if n == 1:
        return Estimate(math.exp(mean), None, 1)
    margin = float(stdtrit(n - 1, 0.975)) * statistics.stdev(logs) / math.sqrt(n)
    return Estimate(math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin)), n)


def typical(measurements: Sequence[Measurement]) -> Measurement:
    return Measurement(
        measurements[0].workload,
        statistics.geometric_mean(m.t_pp for m in measurements),
        statistics.geometric_mean(m.t_tg for m in measurements),
    )
