"""The SQLite history of tuning runs, and each model's profile."""

from eke.store.history import History, Profile

__all__ = ["History", "Profile"]
