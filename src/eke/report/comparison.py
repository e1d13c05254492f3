"""Compares two curves, and gives their ratio at each depth."""

import itertools
from dataclasses import dataclass
from typing import Any

from eke.errors import BadInput
from eke.findings import Finding
from eke.report.curves import PHASES, Curve, Phase, Point

MAX_DEPTHS = 1024


@dataclass(frozen=True)
class Match:
    a: Point
    b: Point

    @property
    def ratio(self) -> float:
        """A's speed over B's."""
        return self.a.speed / self.b.speed

    @property
    def faster(self) -> tuple[str, float]:
        return ("A", self.ratio) if self.ratio >= 1 else ("B", 1 / self.ratio)


@dataclass(frozen=True)
class Line:
    depth: int
    prefill: Match | None
    decode: Match | None


@dataclass(frozen=True)
class Comparison:
    a: Curve
    b: Curve
    lines: tuple[Line, ...]
    findings: tuple[Finding, ...]

    def document(self) -> dict[str, Any]:
        return {
            "version": 1,
            "a": {"name": self.a.name, "origin": self.a.origin},
            "b": {"name": self.b.name, "origin": self.b.origin},
            "rows": [
                {"n_kv": line.depth, "prefill": _json(line.prefill), "decode": _json(line.decode)}
                for line in self.lines
            ],
            "findings": [vars(finding) for finding in self.findings],
        }


def _json(match: Match | None) -> dict[str, Any] | None:
    if match is None:
        return None
    return {
        "a": match.a.speed,
        "b": match.b.speed,
        "ratio": match.ratio,
        "faster": match.faster[0],
        "by": match.faster[1],
        "tokens": [match.a.tokens, match.b.tokens],
        "interpolated": match.a.interpolated or match.b.interpolated,
    }


def compare(a: Curve, b: Curve) -> Comparison:
    """Compares them at every depth of either curve that lies within the other's range."""
    depths = sorted({point.depth for point in (*a.points, *b.points)})
    if len(depths) > MAX_DEPTHS:
        raise BadInput(f"These have {len(depths)} depths. Compare up to {MAX_DEPTHS}.")
    lines = tuple(
        Line(depth, *matches)
        for depth in depths
        for matches in itertools.zip_longest(*(_matches(a, b, phase, depth) for phase in PHASES))
    )
    if not lines:
        raise BadInput(
            f"{_range(a)} and {_range(b)} have no test at a depth in common. Measure both at one."
        )
    findings = []
    sizes = {(m.a.tokens, m.b.tokens) for line in lines if (m := line.prefill)}
    if unlike := sorted((x, y) for x, y in sizes if x and y and x != y):
        in_a, in_b = unlike[0]
        evidence = f"A prefilled {in_a} tokens at a time and B {in_b}, which changes the speed."
        findings.append(Finding("unlike-prompts", "info", evidence, ""))
    return Comparison(a, b, lines, tuple(findings))


def _matches(a: Curve, b: Curve, phase: Phase, depth: int) -> list[Match]:
    """Pairs the tests of the same size, or else the two that are nearest in size."""
    pairs = [Match(x, y) for x in a.at(phase, depth)[:64] for y in b.at(phase, depth)[:64]]
    pairs = [pair for pair in pairs if not (pair.a.interpolated and pair.b.interpolated)]
    nearest = sorted(pairs, key=lambda m: abs((m.a.tokens or 0) - (m.b.tokens or 0)))
    return [pair for pair in pairs if pair.a.tokens == pair.b.tokens] or nearest[:1]


def _range(curve: Curve) -> str:
    depths = [point.depth for point in curve.points] or [0]
    return f"{curve.name} (depth {min(depths)} to {max(depths)})"
