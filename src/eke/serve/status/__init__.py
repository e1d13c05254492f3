"""The health check, the metrics and the status page."""

from eke import compat

__getattr__ = compat.old_names(__name__)
