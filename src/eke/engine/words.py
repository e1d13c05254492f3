"""Single facts in the words that a user passes through to the engine."""

import re

from eke.settings import Settings

EMPTY_OVERRIDE = ("-ot", "^$=CPU")  # matches no tensor, so it has only an override's side effects
_PASSING = re.compile(
    r"-dev|-ot|-md|-ct[kv]d|--draft-max|--spec-[\w-]+|-a|--alias|--temp|--(top|min)-[kp]|--seed"
    r"|--(repeat|presence|frequency)-penalty|--chat-template[\w-]*|--reasoning[\w-]*"
    r"|--sleep-idle-seconds"
)


def passed_value(settings: Settings, *flags: str) -> str | None:
    """What follows the last of these flags in the pass-through words."""
    pairs = zip(settings.extra, settings.extra[1:], strict=False)
    return next((value for flag, value in reversed(list(pairs)) if flag in flags), None)


def chosen_devices(settings: Settings) -> tuple[str, ...] | None:
    """None leaves the choice to the engine."""
    chosen = passed_value(settings, "-dev", "--device")
    if chosen is None:
        return None
    return () if chosen == "none" else tuple(chosen.split(","))


def lasting_words(settings: Settings) -> list[str]:
    """The words that may change what a cache holds for given tokens. Placement, drafting,
    sampling and the template do not."""
    words = settings.extra
    return [
        word
        for before, word in zip(("", *words), words, strict=False)
        if not _PASSING.fullmatch(word) and (word[:1] == "-" or not _PASSING.fullmatch(before))
    ]


def cache_in_ram(settings: Settings) -> bool:
    return bool({"-nkvo", "--no-kv-offload"} & set(settings.extra))
