"""Opens the result that a user names, as curves."""

import re
from pathlib import Path

from eke.errors import BadInput
from eke.report import pasted
from eke.report.curves import Curve, of_sweep, of_tuning
from eke.store import History, Run
from eke.texts import read_text


def curves_of(run: Run) -> list[Curve]:
    assert run.result
    name = f"run {run.id}"
    return of_tuning(run.result, name) if run.kind == "tune" else [of_sweep(run.result, name)]


def open_curves(source: str | Path) -> list[Curve]:
    """Opens a run's number, a file, or - for standard input.

    A suffix of :N, :winner or :baseline picks one curve. A tuning run has two, the winner's first.
    """
    whole, pick = str(source), ""
    found = re.fullmatch(r"(.+):(\d{1,4}|winner|baseline)", whole)
    if found and not Path(whole).exists():
        whole, pick = found.groups()
    if re.fullmatch("[0-9]{1,18}", whole) and not isinstance(source, Path):
        with History() as history:
            curves = curves_of(history.run(int(whole)))
    else:
        name = "standard input" if whole == "-" else Path(whole).name
        curves = pasted.parse(read_text(whole), name)
    if not pick:
        return curves
    chosen = [c for n, c in enumerate(curves, 1) if pick == str(n) or c.name.endswith(f" {pick}")]
    if not chosen:
        raise BadInput(f"{whole} has no {pick}. Choose from: {_listed(curves)}.")
    return chosen


def two_curves(first: str | Path, second: str | Path | None = None) -> tuple[Curve, Curve]:
    """Returns one curve from each source. Without `second`, `first` must hold both."""
    if second is not None:
        if str(first) == str(second) == "-":
            raise BadInput("Standard input can be read once. Paste both, and give - alone.")
        return _one(first), _one(second)
    curves = open_curves(first)
    if len(curves) != 2:
        raise BadInput(f"{first} holds {_listed(curves)}. Name the two results to compare.")
    return curves[0], curves[1]


def _one(source: str | Path) -> Curve:
    curves = open_curves(source)
    if len(curves) > 1 and not curves[0].name.endswith(" winner"):
        raise BadInput(
            f"{source} holds {len(curves)} configurations: {_listed(curves)}. "
            f"Pick one, as in {source}:1."
        )
    return curves[0]


def _listed(curves: list[Curve]) -> str:
    return "; ".join(curve.name[:120] for curve in curves[:8]) + "; ..." * (len(curves) > 8)
