"""The settings that a tuning run may change."""

from eke import compat

__getattr__ = compat.old_names(__name__)
