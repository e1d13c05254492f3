"""Saves the KV cache of a slot to disk, and restores it."""

from eke import compat

__getattr__ = compat.old_names(__name__)
