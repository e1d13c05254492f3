"""Finds the settings that make a turn fastest, by measuring them."""

from eke.tune.problem import Choices
from eke.tune.result import Tuning
from eke.tune.run import Interrupted, tune

__all__ = ["Choices", "Interrupted", "Tuning", "tune"]
