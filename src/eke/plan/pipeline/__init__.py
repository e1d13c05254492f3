"""Plans the weights of an image or video pipeline."""

from eke import compat

__getattr__ = compat.old_names(__name__)
