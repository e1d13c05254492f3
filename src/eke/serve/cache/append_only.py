"""The slot cache of a windowed or hybrid model, whose saved state can only be extended.

The next prompt need not spell a reply as the model wrote it, so a state that includes one is of
little use. This cache therefore saves before the reply, at the ends of messages.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from eke.engine.client.prompts import Prompt
from eke.engine.client.server import NO_LIMIT, Refused
from eke.engine.client.timings import Prefill
from eke.serve.cache.slot_cache import Prepared, SlotCache, SlotContents, Stop
from eke.settings import DEFAULT_BATCH

_OLD_CHECKPOINT = 128  # older builds keep their last checkpoint up to this many tokens back


class AppendOnlyCache(SlotCache):
    _checkpoint_missed = False  # whether the engine has failed to go back to one
    _template_extends = False  # whether a new turn kept the earlier text, when last checked

    @property
    def _checkpoints(self) -> bool:
        return self.server.settings.checkpoints != 0 and not self._checkpoint_missed

    def continues(self, slot: int, prompt: Prompt) -> Prepared | None:
        sure = self._can_continue(slot, prompt) and self._template_extends
        counted_on = self.held[slot].length
        return Prepared(counted_on=counted_on) if sure and not prompt.has_reasoning() else None

    def answered(
        self, slot: int, prompt: Prompt, prepared: Prepared, timings: dict[str, Any]
    ) -> None:
        least = min(prepared.counted_on, self.held[slot].saved) - _OLD_CHECKPOINT
        self._checkpoint_missed |= timings.get("cache_n", 0) < least
        super().answered(slot, prompt, prepared, timings)

    def save(self, slot: int, last_chance: bool = False) -> None:
        held = self.held[slot]
        super().save(slot, last_chance)
        self.held[slot] = held  # a snapshot with a reply in it is not counted on

    def _reusable(self, held: SlotContents) -> int:
        return held.length

    def _in_flight(self, held: SlotContents, prompt: Prompt) -> SlotContents:
        return SlotContents(saved=held.saved, no_reply=True)

    def _forget(self, slot: int) -> None:
        if self.held[slot].no_reply:
            self.empty(slot)
        super()._forget(slot)

    def _can_continue(self, slot: int, prompt: Prompt) -> bool:
        """Whether the engine can take this turn from its checkpoint, with no snapshot due first."""
        held, added = self.held[slot], self._short_turn(slot, prompt)
        if added is None or held.no_reply or not self._checkpoints:
            return False
        return not self.costs.worth_saving(held.size + added // 8, held.saved)

    def _load(self, slot: int, prompt: Prompt, stop: Stop) -> Prepared | None:
        held = self.held[slot]
        if held.prompt and self._can_continue(slot, prompt):  # the text shows it, with no tokens
            before, now = held.prompt.text, prompt.text
            extends = bool(before and now and now.startswith(before))
            self._template_extends = extends if before != now else self._template_extends
            if extends:
                return Prepared(counted_on=held.length)
        if len(prompt.tokens) >= self.context:
            return None
        start, whole = self._take_over(slot, prompt)
        prepared = Prepared()
        if held.no_reply:
            expected = start = start if start == held.length < len(prompt.tokens) else 0
            if not start:
                self.empty(slot)
        elif whole and self._checkpoints:
            expected, prepared = held.size, Prepared(counted_on=start)
        else:  # it may have an earlier checkpoint
            expected = start // 2 * self._checkpoints
        if (restored := self._restore(slot, prompt, expected)) is not None:
            start, prepared = restored, Prepared("disk" if restored else "memory")
        return replace(prepared, prefill=self._save_ahead(slot, prompt, start, stop))

    def _save_ahead(self, slot: int, prompt: Prompt, start: int, stop: Stop) -> Prefill | None:
        """Prefills up to each point that a later prompt may go on from, and saves there."""
        reused, seconds = None, 0.0
        step = self.server.settings.batch or DEFAULT_BATCH
        for cut, shared in self._cuts(slot, prompt, start):
            # It goes in steps, so that a client that leaves frees the slot without a long wait.
            for end in (*range(start + step, cut - step // 4, step), cut):
                if stop():
                    return None
                before, self.held[slot] = self.held[slot], SlotContents(no_reply=True)
                reply = self.server.complete(
                    prompt.tokens[:end], 1, NO_LIMIT, cache_prompt=True, id_slot=slot
                )
                self.on_progress()
                self.held[slot] = SlotContents(prompt, end, end, before.saved, no_reply=True)
                self.costs.saw_prefill(reply.prompted, reply.prompt_seconds)
                reused = min(end - reply.prompted, end if reused is None else reused)
                seconds += reply.prompt_seconds
            self._write(slot, start := cut, cut, shared)
        return None if reused is None else Prefill(reused, seconds)

    def _cuts(self, slot: int, prompt: Prompt, start: int) -> Iterator[tuple[int, bool]]:
        """Yields each point worth saving at, and whether other conversations may share it."""
        for find in (prompt.system_end, prompt.last_reply_start, prompt.last_message_end):
            saved, shared, cut = self.held[slot].saved, find == prompt.system_end, 0
            if not self.costs.worth_saving(len(prompt.tokens), saved):
                return
            if shared and saved:
                continue
            with contextlib.suppress(Refused):  # a template need not take part of a conversation
                cut = find()
            if start < cut < len(prompt.tokens) and self.costs.worth_saving(cut, saved):
                start = cut
                yield cut, shared
