"""Keeps tuning runs, sweeps and each model's profile in SQLite."""

from eke.store.history import History
from eke.store.records import Profile, Run

__all__ = ["History", "Profile", "Run"]
