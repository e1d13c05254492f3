"""Gives out the engine's slots, one at a time or all at once, in the order of asking."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

Picker = Callable[[Sequence[int]], int] | None  # picks among the free ones; None wants all


class SlotQueue:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(range(count))  # the least recently used first
        self._waiting: deque[tuple[Picker, asyncio.Future[list[int]]]] = deque()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def take(self, pick: Picker) -> list[int]:
        granted: asyncio.Future[list[int]] = asyncio.get_running_loop().create_future()
        self._waiting.append(entry := (pick, granted))
        self._grant()
        try:
            return await granted
        except asyncio.CancelledError:
            if entry in self._waiting:
                self._waiting.remove(entry)
            self.give_back([] if granted.cancelled() else granted.result())
            raise

    def take_if_idle(self, slot: int) -> bool:
        if idle := slot in self._free and not self._waiting:
            self._free.remove(slot)
        return idle

    def give_back(self, slots: Sequence[int]) -> None:
        self._free += slots
        self._grant()

    def _grant(self) -> None:
        while self._waiting and len(self._free) >= (1 if self._waiting[0][0] else self.count):
            pick, granted = self._waiting.popleft()
            if not granted.cancelled():
                taken = [pick(self._free)] if pick else self._free
                self._free = [slot for slot in self._free if slot not in taken]
                granted.set_result(taken)
