"""Finds the settings that make a turn fastest, by measuring them."""

from eke.tune.result import Tuning
from eke.tune.run import tune

__all__ = ["Tuning", "tune"]
