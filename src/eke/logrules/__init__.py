"""Finds known failures in a log of any size, by rules that are kept as data."""

from eke.logrules.rules import Rule, read_rules
from eke.logrules.scan import Hit, Scan, scan

__all__ = ["Hit", "Rule", "Scan", "read_rules", "scan"]
