"""Decides when a slot is restored from disk and when it is saved, for one life of the engine.

Its methods block, and only whoever holds a slot may call them for it.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from eke.engine import snapshots
from eke.engine.prompt_cache import PromptCache, common
from eke.engine.prompts import Prompt
from eke.engine.server import NO_LIMIT, Refused
from eke.engine.timings import Prefill
from eke.engine.words import passed_value
from eke.serve.thrift import LEAST_TOKENS, Thrift
from eke.settings import DEFAULT_BATCH

_SHORT_TURN = 2000  # bytes: no snapshot could spare enough to look for one
_CHECKPOINT = 4  # tokens before a prompt's end, where the engine can always go back to
_OLD_CHECKPOINT = 128  # older builds keep theirs up to this far back


@dataclass(frozen=True)
class Held:
    """What a slot is known to hold."""

    prompt: Prompt | None = None
    length: int = 0  # of that prompt's tokens
    size: int = 0  # with the reply
    saved: int = 0  # how many of them a snapshot would bring back
    bare: bool = False  # it may hold no reply, and sending just its tokens again can abort


@dataclass(frozen=True)
class Prepared:
    source: Literal["disk", "memory"] = "memory"  # of whatever turns out to be cached
    prefill: Prefill | None = None
    counted_on: int = 0  # tokens that a checkpoint of the engine's should bring back


class Keeper:
    def __init__(self, cache: PromptCache, context: int, on_progress: Callable[[], None]) -> None:
        """`context` is one slot's."""
        self.cache, self.server, self.context = cache, cache.server, context
        self.on_progress, self.thrift = on_progress, Thrift()
        self.held = [Held()] * self.server.settings.slots
        self._clearings = [cache.clearing()] * len(self.held)
        sleep = passed_value(self.server.settings, "--sleep-idle-seconds") or ""
        self._sleeps_after = int(sleep) if sleep.isdecimal() else 0
        self._answered = time.monotonic()  # infinite while a request is under way
        self._checkpoints = self.server.settings.checkpoints != 0  # until they disappoint
        self._template_extends = False  # as it did when last asked

    def goes_on(self, slot: int, prompt: Prompt) -> Prepared | None:
        """If the request can go straight to the engine. This one does not block."""
        if self._cleared(slot) or not self._is_short_turn(slot, prompt):
            return None
        if self.cache.rewinds:
            return Prepared()
        sure = self._template_extends and not prompt.has_reasoning()
        return Prepared(counted_on=self.held[slot].length) if sure else None

    def prepare(self, slot: int, prompt: Prompt | None, stop: Callable[[], bool]) -> Prepared:
        """Gives the slot as much of the prompt as is worth it. None is one that has no key."""
        if self._cleared(slot):
            self.empty(slot)
        with contextlib.suppress(Refused):  # then the engine will tell the client itself
            if prompt and (quick := self._extends(slot, prompt)):
                return quick
            if prompt and len(prompt.tokens) < self.context:
                return self._prepare(slot, prompt, stop)
        self.save(slot)
        if self.held[slot].bare and not self.cache.rewinds:
            self.empty(slot)
        self.held[slot] = Held()
        return Prepared()

    def sent(self, slot: int, prompt: Prompt | None) -> None:
        """Until `answered`, the slot may hold any part of the prompt."""
        held, self._answered = self.held[slot], math.inf
        if not self.cache.rewinds:
            self.held[slot] = Held(saved=held.saved, bare=True)
        elif prompt and (length := prompt.known_length):
            self.held[slot] = Held(prompt, length, length, held.saved)
        else:
            self.held[slot] = replace(held, prompt=prompt)

    def answered(
        self, slot: int, prompt: Prompt, prepared: Prepared, timings: dict[str, Any]
    ) -> None:
        cached, steps = timings.get("cache_n", 0), max(0, timings["predicted_n"] - 1)
        self._answered = time.monotonic()
        length, saved = cached + timings["prompt_n"], self.held[slot].saved
        self.thrift.saw_prefill(timings["prompt_n"], timings["prompt_ms"] / 1000)
        if cached < min(prepared.counted_on, saved) - _OLD_CHECKPOINT:
            self._checkpoints = False
        self.held[slot] = Held(prompt, length, length + steps, saved, bare=not steps)

    def due(self, slot: int) -> Literal["now", "when idle"] | None:
        """Without rewinding, what follows a reply is of little use: `prepare` saves instead."""
        held = self.held[slot]
        if not (self.cache.rewinds and held.prompt and self.thrift.saves(held.size, held.saved)):
            return None
        return "now" if self.thrift.urgent(held.size, held.saved) else "when idle"

    def save(self, slot: int, last_chance: bool = False) -> None:
        held = self.held[slot]
        size = held.size if self.cache.rewinds else held.length
        wanted = (
            size - held.saved >= LEAST_TOKENS
            if last_chance
            else self.thrift.saves(size, held.saved)
        )
        if held.prompt and wanted and not self._cleared(slot):
            self._save(slot, held.size, max(1, held.length - 2 * _CHECKPOINT))
            if not self.cache.rewinds:  # the next prompt need not spell the reply alike
                self.held[slot] = held

    def save_all(self) -> None:
        """At a stop. It needs every slot."""
        for slot in range(len(self.held)):
            self.save(slot, last_chance=True)

    def empty(self, slot: int) -> None:
        self._clearings[slot], self.held[slot] = self.cache.clearing(), Held()
        with contextlib.suppress(Refused):
            snapshots.empty(self.server, slot, NO_LIMIT)

    def start_over(self) -> None:
        """After the adapters' scales have changed. It needs every slot."""
        for slot in range(len(self.held)):
            self.empty(slot)
        self.cache.refresh()

    def _cleared(self, slot: int) -> bool:
        if 0 < self._sleeps_after < time.monotonic() - self._answered:  # sleep drops every slot
            self._clearings, self._answered = [-1] * len(self.held), math.inf
        return self._clearings[slot] != self.cache.clearing()

    def _is_short_turn(self, slot: int, prompt: Prompt) -> bool:
        """That the engine can take from what the slot holds, with no snapshot due before it."""
        held, added = self.held[slot], prompt.added_to(self.held[slot].prompt)
        if added is None or added >= _SHORT_TURN:
            return False
        due = self.thrift.saves(held.size + added // 8, held.saved)
        return self.cache.rewinds or (self._checkpoints and not held.bare and not due)

    def _extends(self, slot: int, prompt: Prompt) -> Prepared | None:
        """Asks the template whether it does. That needs the text, but not the tokens."""
        held = self.held[slot]
        if not (held.prompt and self._is_short_turn(slot, prompt)):
            return None
        before, now = held.prompt.text, prompt.text
        extends = bool(before and now and now.startswith(before))
        if before != now:
            self._template_extends = extends
        return Prepared(counted_on=held.length) if extends else None

    def _prepare(self, slot: int, prompt: Prompt, stop: Callable[[], bool]) -> Prepared:
        held, tokens = self.held[slot], prompt.tokens
        alike = 0
        with contextlib.suppress(Refused):  # the last request may have been a bad one
            alike = min(held.length, common(held.prompt.tokens, tokens)) if held.prompt else 0
        whole = bool(alike) and alike >= held.length - _CHECKPOINT
        if not whole:
            self.save(slot)
        prepared, start = Prepared(), alike
        if self.cache.rewinds:
            expected = held.size if whole else alike
        elif held.bare:
            expected = start = alike if alike == held.length < len(tokens) else 0
            if not start:
                self.empty(slot)
        elif whole and self._checkpoints:
            expected, prepared = held.size, Prepared(counted_on=alike)
        else:  # it may have an earlier checkpoint
            expected = alike // 2 * self._checkpoints

        saved = 0
        for saved, snapshot in self.cache.usable(tokens):
            if not self.thrift.restores(saved - expected, snapshot.size):
                break
            started = time.monotonic()
            if self.cache.restore(snapshot, slot):
                self.thrift.saw_file(
                    len(snapshot.tokens), snapshot.size, time.monotonic() - started
                )
                self.held[slot] = Held(prompt, saved, saved, saved, bare=True)
                prepared, start = Prepared("disk"), saved
                break
            self.empty(slot)  # as a refusal has done already
            prepared, start, expected = Prepared(), 0, 0
        else:
            saved = 0
        self.held[slot] = replace(self.held[slot], saved=saved)
        if self.cache.rewinds:
            return prepared
        return replace(prepared, prefill=self._save_ahead(slot, prompt, start, stop))

    def _save_ahead(
        self, slot: int, prompt: Prompt, start: int, stop: Callable[[], bool]
    ) -> Prefill | None:
        """Prefills up to each point that a later prompt may go on from, and saves there."""
        reused, seconds = None, 0.0
        step = self.server.settings.batch or DEFAULT_BATCH
        for cut, shared in self._cuts(slot, prompt, start):
            # In steps, so that a client that leaves frees the slot as soon as the engine would.
            for end in (*range(start + step, cut - step // 4, step), cut):
                if stop():
                    return None
                before, self.held[slot] = self.held[slot], Held(bare=True)
                reply = self.server.complete(
                    prompt.tokens[:end], 1, NO_LIMIT, cache_prompt=True, id_slot=slot
                )
                self.on_progress()
                self.held[slot] = Held(prompt, end, end, before.saved, bare=True)
                self.thrift.saw_prefill(reply.prompted, reply.prompt_seconds)
                reused = min(end - reply.prompted, end if reused is None else reused)
                seconds += reply.prompt_seconds
            self._save(slot, start := cut, cut, shared)
        return None if reused is None else Prefill(reused, seconds)

    def _cuts(self, slot: int, prompt: Prompt, start: int) -> Iterator[tuple[int, bool]]:
        for find in (prompt.system_end, prompt.last_reply_start, prompt.last_message_end):
            saved, shared, cut = self.held[slot].saved, find == prompt.system_end, 0
            if not self.thrift.saves(len(prompt.tokens), saved):
                return
            if shared and saved:
                continue
            with contextlib.suppress(Refused):  # a template need not take part of a conversation
                cut = find()
            if start < cut < len(prompt.tokens) and self.thrift.saves(cut, saved):
                start = cut
                yield cut, shared

    def _save(self, slot: int, size: int, stable: int, shared: bool = False) -> None:
        """One that fails is not tried again until as much is new once more."""
        started = time.monotonic()
        if self.cache.has_room(self.thrift.bytes_for(size)) and (
            kept := self.cache.save(slot, stable, shared)
        ):
            self.thrift.saw_file(len(kept.tokens), kept.size, time.monotonic() - started)
        self.held[slot] = replace(self.held[slot], saved=size)
