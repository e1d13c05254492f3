"""Speculative decoding: what a build offers, and the settings that ask for it."""

from dataclasses import replace

from eke.engine.binary.probe import Engine
from eke.settings import ENGINE_FLAGS, Settings

DRAFT, MTP = "draft-simple", "draft-mtp"
NGRAMS = ("ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v", "ngram-cache")


def offers(engine: Engine, kind: str) -> bool:
    support = engine.support
    return "-md" in support.flags if kind == DRAFT else kind in support.speculation


def kind_of(settings: Settings) -> str | None:
    """Returns the kind that the settings ask for, which may be "none" or a list of kinds."""
    if "--spec-default" in settings.extra:
        return "default"
    return settings.spec_type or (DRAFT if settings.draft_model else None)


def speculates(settings: Settings) -> bool:
    return kind_of(settings) not in (None, "none")


def uses_mtp(settings: Settings) -> bool:
    return MTP in (settings.spec_type or "").split(",")


def draft_cache_types(settings: Settings) -> tuple[str, str]:
    return settings.draft_cache_k or "f16", settings.draft_cache_v or "f16"


def has_draft_cache(settings: Settings) -> bool:
    return bool(settings.draft_model) or uses_mtp(settings)


def loses_draft_cache(engine: Engine, settings: Settings) -> bool:
    """Tells whether a saved slot would lack the draft's cache."""
    return has_draft_cache(settings) and not engine.support.capabilities.saves_draft


def depth_flag(engine: Engine, kind: str) -> str | None:
    """Returns this build's flag for the most tokens that one draft may have."""
    flags = ENGINE_FLAGS["draft_max"]
    if kind not in (DRAFT, MTP):
        flags = (f"--spec-{kind}-size-m", "--spec-ngram-size-m" * (kind != "ngram-cache"))
    return next((flag for flag in flags if flag in engine.support.flags), None)


def with_depth(engine: Engine, settings: Settings, kind: str, depth: int) -> Settings:
    """Each kind of n-gram has a flag of its own, so those stay extra arguments."""
    flag = depth_flag(engine, kind)
    return replace(settings, extra=(*settings.extra, flag, str(depth))) if flag else settings


def types_draft_cache(engine: Engine, kind: str) -> bool:
    """Tells whether -ctkd and -ctvd take effect."""
    has_own = kind == DRAFT or (kind == MTP and engine.support.capabilities.lean)
    return has_own and "-ctkd" in engine.support.flags
