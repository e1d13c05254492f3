"""Builds llama.cpp for this machine."""

from eke.engine.build.recipe import Recipe, make_recipe
from eke.engine.build.run import build_engine
from eke.engine.build.source import Source

__all__ = ["Recipe", "Source", "build_engine", "make_recipe"]
