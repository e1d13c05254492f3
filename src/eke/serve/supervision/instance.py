"""One engine process, from its start to its crash."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from eke.engine import Server
from eke.engine.args.kernel_switch import gpus_in_use
from eke.engine.client.server import Refused
from eke.engine.process.rotating_log import RotatingLog
from eke.engine.snapshots import slot_files
from eke.engine.snapshots.prompt_cache import PromptCache, cache_folder
from eke.hardware.evidence import SystemLog
from eke.hardware.processes import MemoryReading, activity, read_memory
from eke.serve.cache.append_only import AppendOnlyCache
from eke.serve.cache.rewinding import RewindingCache
from eke.serve.cache.slot_cache import SlotCache
from eke.serve.configuration import Choice
from eke.serve.supervision import crashes
from eke.serve.supervision.watchdog import Watchdog
from eke.settings import DEFAULT_BATCH, Settings

_TICK, _READINGS = 0.25, 60
_READ_EVERY = 2  # seconds

Size = Callable[[], dict[str, Any]]  # describes a request without its text


class Instance:
    def __init__(
        self,
        choice: Choice,
        settings: Settings,
        cache_bytes: int,
        hang_after: float,
        log: RotatingLog,
    ) -> None:
        self._cache_bytes, folder = cache_bytes, cache_folder() if cache_bytes else None
        self.server = Server(choice.engine, choice.model, settings, snapshots=folder, output=log)
        self.process, self.started = self.server.process, time.monotonic()
        on_cpu = not (settings.rpc or gpus_in_use(choice.engine, settings))
        self.watchdog = Watchdog(hang_after, settings.batch or DEFAULT_BATCH, on_cpu)
        self.cache: SlotCache | None = None
        self._loading, self.loaded, self.served = True, False, False
        self.hang: str | None = None
        self.memory = deque[MemoryReading](maxlen=_READINGS)
        self.crash: asyncio.Future[crashes.Crash | None]  # set by its supervisor
        self._system_log = SystemLog(choice.engine.server.name)
        self._requests: list[Size] = []

    def load(self) -> None:
        """Blocks. The warm-up touches the weights, and gives the watchdog a first speed."""
        server = self.server
        try:
            server.await_ready()
        finally:
            self._loading = False
        with contextlib.suppress(Refused):  # a model for embeddings completes nothing
            context = server.get("/props")["default_generation_settings"]["n_ctx"]
            reply = server.complete(range(1, min(33, context - 4)), 1, cache_prompt=False)
            self.watchdog.saw_prefill(reply.prompted, reply.prompt_seconds)
            if self._cache_bytes:
                slot_files.empty(server, 0)
                disk = PromptCache(server, cache_folder(), self._cache_bytes)
                kind = RewindingCache if server.rewinds else AppendOnlyCache
                self.cache = kind(disk, context, self.watchdog.progressed)
        self.loaded = True

    def answered(self, timings: dict[str, Any] | None) -> None:
        self.watchdog.progressed()
        if timings:
            self.served = True
            self.watchdog.saw_prefill(timings["prompt_n"], timings["prompt_ms"] / 1000)

    @contextlib.contextmanager
    def working_on(self, size: Size) -> Iterator[None]:
        if not self._requests:
            self.watchdog.rest()
        self._requests.append(size)
        try:
            yield
        finally:
            self._requests.remove(size)

    async def watch(self, session: aiohttp.ClientSession) -> None:
        """Returns when the process has ended, or has hung and been killed."""
        asking, last_reading = asyncio.create_task(self._ask_for_progress(session)), 0.0
        try:
            while self._loading or not self.process.ended():  # a failed load may run again
                await asyncio.sleep(_TICK)
                if time.monotonic() - last_reading >= _READ_EVERY:
                    last_reading = time.monotonic()
                    if reading := await asyncio.to_thread(read_memory, self.process.pid):
                        self.memory.append(reading)
                if self._silent() and (hang := self.watchdog.verdict(*activity(self.process.pid))):
                    self.hang = hang
                    await asyncio.to_thread(self.process.stop, 0)
        finally:
            asking.cancel()

    def _silent(self) -> bool:
        return bool(self._requests) and self.watchdog.silence > min(5, self.watchdog.least / 4)

    async def _ask_for_progress(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(min(2, self.watchdog.least / 8))
            with contextlib.suppress(aiohttp.ClientError, ValueError):
                if self._silent():
                    url, headers = f"{self.server.url}/slots", self.server.headers
                    async with session.get(url, headers=headers) as reply:
                        if reply.status == 200:
                            self.watchdog.saw_slots(await reply.json())
                        else:  # --no-slots leaves only its effort to judge by
                            self.watchdog.blind = True

    def examine(self) -> crashes.Crash:
        """Blocks."""
        requests = [size() for size in tuple(self._requests)]
        self.process.stop(0)
        return crashes.examine(
            self.server,
            loaded=self.loaded,
            hang=self.hang,
            seconds_alive=time.monotonic() - self.started,
            requests=requests,
            memory=list(self.memory),
            system=self._system_log.evidence(self.process.pid),
        )
