"""What the search needs to know about settings, beyond which changes there are."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from eke.settings import Settings


class Guide:
    def layout(self, settings: Settings) -> Hashable | None:
        """Settings with the same layout share one prefill. None needs its own after every load."""
        return settings.cache_k, settings.cache_v, settings.flash_attn == "off"

    def answers(self, settings: Settings) -> Hashable:
        """Settings for which this is the same should answer alike."""
        return settings.cache_k, settings.cache_v

    def step_down(self, settings: Settings, out_of_memory: bool) -> Settings | None:
        """Something safer to try after these settings have failed."""
        return None


@dataclass(frozen=True)
class Objection:
    """Why settings may not win, however fast they are."""

    verdict: str
    detail: str
    # Whom it holds for: all that answer alike, or these settings. "memory" also steps down.
    scope: Literal["answers", "memory", "itself"] = "itself"
