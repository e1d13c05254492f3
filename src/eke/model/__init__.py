"""GGUF facts, the sample models and random-weight twins."""

from eke.model.facts import Model, read_model
from eke.model.locate import open_model

__all__ = ["Model", "open_model", "read_model"]
