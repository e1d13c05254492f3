"""The gateway's cache step: it picks a request's slot, readies it, and records what it holds."""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Sequence

from eke.serve.cache.slot_cache import Prepared, SlotCache
from eke.serve.cache.slots import SlotQueue
from eke.serve.proxy.cache_misses import MissTracker
from eke.serve.proxy.request import Request
from eke.serve.supervision.background_saves import BackgroundSaves, run_to_completion
from eke.serve.supervision.instance import Instance
from eke.serve.supervision.supervisor import Supervisor


class Caching:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.stats, self.stopping = supervisor, supervisor.stats, False
        self.slots, self.misses = SlotQueue(supervisor.settings.slots), MissTracker(self.stats)
        self._saves = BackgroundSaves(self.slots)

    @contextlib.asynccontextmanager
    async def slots_for(self, request: Request) -> AsyncIterator[list[int]]:
        """Waits for one slot, or for all if the request could overwrite any of them."""
        slots: list[int] = []
        try:
            one = request.pinned or not self.supervisor.options.cache_bytes
            slots += await self.slots.take(functools.partial(self._pick, request) if one else None)
            request.record.queue_seconds = time.monotonic() - request.arrived
            yield slots
        finally:
            request.record.seconds = time.monotonic() - request.arrived
            self.stats.finished(request.record)
            instance = None if self.stopping else self.supervisor.running
            self._saves.give_back(instance, slots, request.record.route.endswith("lora-adapters"))

    @contextlib.asynccontextmanager
    async def prepared(
        self, instance: Instance, request: Request, slots: list[int]
    ) -> AsyncIterator[None]:
        """The block forwards one round of the request."""
        reply, slot, prepared = request.reply, slots[0], Prepared()
        if instance.cache:
            prepared = await _prepare(instance.cache, request, slots)
            reply.slot = slot if request.pinned and self.slots.count > 1 else None
        reply.prefill = prepared.prefill
        if why := request.fell_back:
            self.stats.say("warning", f"The model {why}, so it gets the full list of tools.")
        try:
            yield
        finally:
            if reply.complete:
                request.count(prepared.source)
                instance.answered(reply.timings)
            if reply.complete and reply.timings and request.prompt:
                if instance.cache:
                    instance.cache.answered(slot, request.prompt, prepared, reply.timings)
                self.misses.look(instance, slot, request)
            elif reply.status < 400:
                self.misses.disturbed(slots)

    async def save_all(self) -> None:
        await self.slots.take(None)
        await self.misses.settled()
        await self._saves.finish(self.supervisor.running)

    def _pick(self, request: Request, free: Sequence[int]) -> int:
        """Prefers the slot whose conversation the request continues, then the least recent one."""
        instance, prompt = self.supervisor.instance, request.prompt
        if not (instance and instance.cache and prompt):
            return free[0]
        added = {slot: prompt.added_to(instance.cache.held[slot].prompt) for slot in free}
        return min(free, key=lambda slot: (added[slot] is None, added[slot] or 0))


async def _prepare(cache: SlotCache, request: Request, slots: Sequence[int]) -> Prepared:
    if prompt := request.prompt:
        prompt.server = cache.server
    if not (prepared := cache.continues(slots[0], prompt) if prompt else None):
        prepared, *_ = await run_to_completion(
            lambda stop: [cache.prepare(slot, prompt, stop) for slot in slots]
        )
    if prompt:
        cache.sent(slots[0], prompt)
    return prepared
