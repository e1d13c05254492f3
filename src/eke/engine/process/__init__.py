"""Starts, logs and stops one child process."""

from eke import compat

__getattr__ = compat.old_names(__name__)
