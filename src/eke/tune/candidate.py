"""A point in the search: settings, and choices that become settings once they are planned."""

import functools
from dataclasses import dataclass, fields
from typing import Any, Literal

from eke.engine import Engine
from eke.model import Model
from eke.settings import Settings

Placement = Literal["planned", "no expert cache", "whole layers"]


@dataclass(frozen=True, kw_only=True)
class Candidate(Settings):
    """It names a way to place the model, and no counts: those follow from all its other choices."""

    engine: int = 0  # an index into the run's engines
    weights: int = 0  # and into its models
    placement: Placement | None = None  # None leaves it to the engine
    backoff: int = 0  # how many times it has stepped down
    backend: str | None = None  # as Device.backend, or "none" for the CPU alone
    servers: str | None = None  # RPC servers that the user offered
    lean: int | None = None  # the GPU that gets more than its share; -1 shares by size
    speculation: str | None = None
    draft: int | None = None  # an index into the run's draft models
    draft_depth: int | None = None
    draft_cache: str | None = None

    @functools.cached_property
    def _key(self) -> tuple[int, tuple[object, ...]]:  # the search looks candidates up all the time
        values = tuple(getattr(self, field.name) for field in fields(self))
        return hash(values), values

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self._key == other._key


@dataclass(frozen=True)
class Setup:
    """What a server is started with."""

    engine: Engine
    model: Model
    settings: Settings


def settings_fields(settings: Settings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(Settings)}


def as_candidate(settings: Settings) -> Candidate:
    return settings if isinstance(settings, Candidate) else Candidate(**settings_fields(settings))
