"""Reads GGUF headers, downloads the sample models, and writes models with random weights."""

from eke.model.facts import Model, read_model
from eke.model.locate import open_model

__all__ = ["Model", "open_model", "read_model"]
