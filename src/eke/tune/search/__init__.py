"""The Bayesian search. It reaches engines and the clock only through a `Bench`."""

from eke import compat

__getattr__ = compat.old_names(__name__)
