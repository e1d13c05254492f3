"""The slot cache of a model that can go back to any token. It saves after a reply."""

from dataclasses import replace
from typing import Literal

from eke.engine.client.prompts import Prompt
from eke.serve.cache.slot_cache import Prepared, SlotCache, SlotContents, Stop


class RewindingCache(SlotCache):
    def continues(self, slot: int, prompt: Prompt) -> Prepared | None:
        return None if self._short_turn(slot, prompt) is None else Prepared()

    def save_due(self, slot: int) -> Literal["now", "when idle"] | None:
        held = self.held[slot]
        if not (held.prompt and self.costs.worth_saving(held.size, held.saved)):
            return None
        return "now" if self.costs.urgent(held.size, held.saved) else "when idle"

    def _load(self, slot: int, prompt: Prompt, stop: Stop) -> Prepared | None:
        if len(prompt.tokens) >= self.context:
            return None
        common, whole = self._take_over(slot, prompt)
        restored = self._restore(slot, prompt, self.held[slot].size if whole else common)
        return Prepared("disk" if restored else "memory")

    def _in_flight(self, held: SlotContents, prompt: Prompt) -> SlotContents:
        if length := prompt.known_length:
            return SlotContents(prompt, length, length, held.saved)
        return replace(held, prompt=prompt)
