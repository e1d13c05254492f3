"""Work on the engine's slots that no client waits for: saving them, and starting over."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from eke.errors import EngineError
from eke.serve.cache.slot_cache import SlotCache
from eke.serve.cache.slots import SlotQueue
from eke.serve.supervision.instance import Instance

T = TypeVar("T")

_IDLE = 1  # seconds before a slot that can wait is saved


async def run_to_completion(work: Callable[[Callable[[], bool]], T]) -> T:
    """Runs it in a thread. A cancellation asks it to stop, and waits: it is using a slot."""
    stop = threading.Event()
    task = asyncio.ensure_future(asyncio.to_thread(work, stop.is_set))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        stop.set()
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        task.exception()
        raise


class BackgroundSaves:
    def __init__(self, slots: SlotQueue) -> None:
        self.slots = slots
        self._tasks: set[asyncio.Task[None]] = set()

    def give_back(self, instance: Instance | None, taken: list[int], adapters: bool) -> None:
        """Saving comes after the reply, so that it delays no first token of this conversation."""
        cache = instance.cache if instance and taken else None
        due = cache and cache.save_due(taken[0])
        if not (cache and (adapters or due == "now")):
            self.slots.give_back(taken)
        if instance and cache and (adapters or due):
            task = asyncio.create_task(
                self._save(instance, cache, taken, adapters, due == "when idle")
            )
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _save(
        self, instance: Instance, cache: SlotCache, taken: list[int], adapters: bool, waits: bool
    ) -> None:
        if waits:
            held = cache.held[taken[0]]
            await asyncio.sleep(_IDLE)
            if cache.held[taken[0]] is not held or not self.slots.take_if_idle(taken[0]):
                return
        try:
            await self._on_engine(
                instance, cache.start_over if adapters else lambda: cache.save(taken[0])
            )
        finally:
            self.slots.give_back(taken)

    async def _on_engine(self, instance: Instance, work: Callable[[], object]) -> None:
        def guarded(_: object) -> None:
            if not instance.process.ended():
                work()

        with instance.working_on(lambda: {"route": "a snapshot"}), contextlib.suppress(EngineError):
            await run_to_completion(guarded)

    async def finish(self, instance: Instance | None) -> None:
        """At a stop, with every slot taken."""
        for task in self._tasks:
            task.cancel()
        if instance and instance.cache:
            await self._on_engine(instance, instance.cache.save_all)
