"""Speculative decoding: what a build offers, and the words that ask for it."""

from pathlib import Path

from eke.engine.passed import read_passed
from eke.engine.probe import Engine
from eke.engine.words import passed_value
from eke.settings import Settings

DRAFT, MTP = "draft-simple", "draft-mtp"
NGRAMS = ("ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v", "ngram-cache")


def offers(engine: Engine, kind: str) -> bool:
    support = engine.support
    return "-md" in support.flags if kind == DRAFT else kind in support.speculation


def kind_of(settings: Settings) -> str | None:
    """What the pass-through words ask for, which may be "none" or a list; else None."""
    if "--spec-default" in settings.extra:
        return "default"
    return passed_value(settings, "--spec-type") or (DRAFT if read_passed(settings).draft else None)


def speculates(settings: Settings) -> bool:
    return kind_of(settings) not in (None, "none")


def has_draft_cache(settings: Settings) -> bool:
    passed = read_passed(settings)
    return bool(passed.draft or passed.mtp)


def loses_draft_cache(engine: Engine, settings: Settings) -> bool:
    """Whether a saved slot would lack it."""
    return has_draft_cache(settings) and not engine.support.habits.saves_draft


def kind_args(engine: Engine, kind: str, draft: Path | None = None) -> tuple[str, ...]:
    named = ("--spec-type", kind) if kind in engine.support.speculation else ()
    return (*named, "-md", str(draft)) if kind == DRAFT else named


def depth_flag(engine: Engine, kind: str) -> str | None:
    """The flag for the most tokens that one draft may have."""
    flags = ("--spec-draft-n-max", "--draft-max")
    if kind not in (DRAFT, MTP):
        older = "--spec-ngram-size-m" if kind != "ngram-cache" else ""
        flags = (f"--spec-{kind}-size-m", older)
    return next((flag for flag in flags if flag in engine.support.flags), None)


def types_draft_cache(engine: Engine, kind: str) -> bool:
    """Whether -ctkd and -ctvd take effect."""
    has_own = kind == DRAFT or (kind == MTP and engine.support.habits.lean)
    return has_own and "-ctkd" in engine.support.flags
