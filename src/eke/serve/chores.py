"""Work on the engine's slots that no client waits for: saving them, and starting over."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

from eke.errors import EngineError
from eke.serve.keeper import Keeper
from eke.serve.life import Life
from eke.serve.slots import Slots

T = TypeVar("T")

_IDLE = 1  # seconds before a slot that can wait is saved


async def to_its_end(work: Callable[[Callable[[], bool]], T]) -> T:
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


class Chores:
    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self._tasks: set[asyncio.Task[None]] = set()

    def give_back(self, life: Life | None, taken: list[int], adapters: bool) -> None:
        """Saving comes after the reply, so that it delays no first token of this conversation."""
        keeper = life.keeper if life and taken else None
        due = keeper and keeper.due(taken[0])
        if not (keeper and (adapters or due == "now")):
            self.slots.give_back(taken)
        if life and keeper and (adapters or due):
            chore = asyncio.create_task(
                self._chore(life, keeper, taken, adapters, due == "when idle")
            )
            self._tasks.add(chore)
            chore.add_done_callback(self._tasks.discard)

    async def _chore(
        self, life: Life, keeper: Keeper, taken: list[int], adapters: bool, waits: bool
    ) -> None:
        if waits:
            held = keeper.held[taken[0]]
            await asyncio.sleep(_IDLE)
            if keeper.held[taken[0]] is not held or not self.slots.take_if_idle(taken[0]):
                return
        try:
            await self._on_engine(
                life, keeper.start_over if adapters else lambda: keeper.save(taken[0])
            )
        finally:
            self.slots.give_back(taken)

    async def _on_engine(self, life: Life, work: Callable[[], object]) -> None:
        def guarded(_: object) -> None:
            if not life.process.ended():
                work()

        with life.working_on(lambda: {"route": "a snapshot"}), contextlib.suppress(EngineError):
            await to_its_end(guarded)

    async def finish(self, life: Life | None) -> None:
        """At a stop, with every slot taken."""
        for task in self._tasks:
            task.cancel()
        if life and life.keeper:
            await self._on_engine(life, life.keeper.save_all)
