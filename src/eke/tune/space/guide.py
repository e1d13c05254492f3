"""Tells the search which candidates are alike, and what to try after a failure."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from eke.tune.space.candidate import Candidate


class Guide:
    def layout(self, candidate: Candidate) -> Hashable | None:
        """Candidates with the same layout share one prefill. None means one for every load."""
        settings = candidate.settings
        return settings.cache_k, settings.cache_v, settings.flash_attn == "off"

    def answers(self, candidate: Candidate) -> Hashable:
        """Returns a key that is the same for candidates that should give the same answers."""
        return candidate.settings.cache_k, candidate.settings.cache_v

    def step_down(self, failed: Candidate, out_of_memory: bool) -> Candidate | None:
        """Returns a safer candidate to try after this one has failed."""
        return None


@dataclass(frozen=True)
class Objection:
    """Says why a candidate may not win, however fast it is."""

    verdict: str
    detail: str
    # "answers" rules out all that answer alike, and the others this one. "memory" also steps down.
    scope: Literal["answers", "memory", "itself"] = "itself"
