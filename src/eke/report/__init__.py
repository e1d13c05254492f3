"""Compares results, and draws them as charts and HTML pages."""

from eke.report.comparison import Comparison, compare
from eke.report.curves import Curve
from eke.report.sources import open_curves

__all__ = ["Comparison", "Curve", "compare", "open_curves"]
