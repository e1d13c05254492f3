"""Sizes the context of a server that is to be measured."""

from eke.measure.values import MAX_TOKENS
from eke.model import Model
from eke.settings import Settings


def context_limit(model: Model) -> int:
    """Returns the most tokens that llama-server gives one slot."""
    return model.trained_context or MAX_TOKENS


def context_for(model: Model, settings: Settings, cells: int, multiple: int) -> int:
    """Returns the context that gives each slot `cells`, rounded up as far as the model allows."""
    return min(-(-cells // multiple) * multiple, context_limit(model)) * settings.streams
