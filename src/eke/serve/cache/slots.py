"""Gives out the engine's slots, one at a time or all at once, first come first served."""

import asyncio
from collections.abc import Callable, Sequence


class SlotQueue:
    def __init__(self, count: int) -> None:
        self.count, self.waiting = count, 0
        self._free = list(range(count))  # the least recently used first
        self._head_of_queue, self._freed = asyncio.Lock(), asyncio.Event()  # the lock is fair

    async def take(self, pick: Callable[[Sequence[int]], int] | None) -> list[int]:
        """Takes the free slot that `pick` chooses, or without `pick` every slot."""
        self.waiting += 1
        try:
            async with self._head_of_queue:
                while len(self._free) < (1 if pick else self.count):
                    self._freed.clear()
                    await self._freed.wait()
                taken = [pick(self._free)] if pick else self._free
                self._free = [slot for slot in self._free if slot not in taken]
                return taken
        finally:
            self.waiting -= 1

    def take_if_idle(self, slot: int) -> bool:
        if idle := slot in self._free and not self.waiting:
            self._free.remove(slot)
        return idle

    def give_back(self, slots: Sequence[int]) -> None:
        self._free += slots
        self._freed.set()
