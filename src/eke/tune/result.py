"""What a tuning run returns, and its JSON form."""

from dataclasses import asdict, dataclass
from typing import Any

from eke.engine import Command
from eke.findings import Finding
from eke.measure import Measurement
from eke.measure.stats import Estimate
from eke.settings import Settings
from eke.tune.search import Outcome, Step


@dataclass(frozen=True)
class Tuning:
    run: int  # its number in the history
    outcome: Outcome
    baseline_settings: Settings
    command: Command
    findings: tuple[Finding, ...]
    seconds: float

    def document(self) -> dict[str, Any]:
        """What `eke tune --json` prints and the history keeps."""
        outcome = self.outcome
        return {
            "version": 1,
            "run": self.run,
            "command": list(self.command.argv),
            "env": dict(self.command.env),
            "workload": asdict(outcome.best.workload),
            "baseline": _figures(outcome.baseline, self.baseline_settings),
            "best": _figures(outcome.best, outcome.settings),
            **_gain(outcome.gain),
            "steps": [_step(step) for step in outcome.steps if step.accepted],
            "rejected": [_step(step) for step in outcome.steps if not step.accepted],
            "findings": [asdict(finding) for finding in self.findings],
            "seconds": self.seconds,
        }


def _figures(taken: Measurement | None, settings: Settings) -> dict[str, Any]:
    names = ("speed_pp", "speed_tg", "turn_seconds")
    return {name: taken and getattr(taken, name) for name in names} | {"settings": asdict(settings)}


def _gain(gain: Estimate | None) -> dict[str, Any]:
    return {
        "gain": gain and gain.value,
        "interval": gain and gain.interval,
        "pairs": gain.samples if gain else 0,
    }


def _step(step: Step) -> dict[str, Any]:
    return {
        "change": step.change.label,
        "verdict": step.verdict,
        "detail": step.detail,
        "lossy": step.change.lossy,
        **_gain(step.gain),
        **_figures(step.measurement, step.change.settings),
    }
