"""What the search needs to know about settings, beyond which changes there are."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from eke.tune.space.candidate import Candidate


class Guide:
    def layout(self, candidate: Candidate) -> Hashable | None:
        """Settings with the same layout share one prefill. None needs its own after every load."""
        settings = candidate.settings
        return settings.cache_k, settings.cache_v, settings.flash_attn == "off"

    def answers(self, candidate: Candidate) -> Hashable:
        """Settings for which this is the same should answer alike."""
        return candidate.settings.cache_k, candidate.settings.cache_v

    def step_down(self, failed: Candidate, out_of_memory: bool) -> Candidate | None:
        """Something safer to try after these settings have failed."""
        return None


@dataclass(frozen=True)
class Objection:
    """Why settings may not win, however fast they are."""

    verdict: str
    detail: str
    # Whom it holds for: all that answer alike, or these settings. "memory" also steps down.
    scope: Literal["answers", "memory", "itself"] = "itself"
