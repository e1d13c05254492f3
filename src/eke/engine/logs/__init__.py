"""Reads llama.cpp's logs."""

from eke import compat

__getattr__ = compat.old_names(__name__)
