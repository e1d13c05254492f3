"""The SQLite history of tuning runs and sweeps, and each model's profile."""

from eke.store.history import History
from eke.store.records import Profile, Run

__all__ = ["History", "Profile", "Run"]
