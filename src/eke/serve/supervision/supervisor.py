"""The one owner of the engine's state. Everything else asks it for a server that is ready."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import asdict

import aiohttp

from eke.engine.process.rotating_log import RotatingLog
from eke.errors import BadInput, EkeError, EngineError
from eke.serve.configuration import Choice
from eke.serve.metrics import Stats
from eke.serve.options import Options
from eke.serve.supervision import crashes, step_down
from eke.serve.supervision.instance import Instance

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30
_STEADY = 30  # seconds of instance, or one reply, after which the pauses start short again
_STARVED_WITHIN = 24 * 3600
_HOPELESS = 5  # failed loads in a row, after which requests no longer wait


class Unavailable(EkeError):
    """No engine became ready in time."""


class Supervisor:
    def __init__(
        self,
        choice: Choice,
        options: Options,
        session: aiohttp.ClientSession,
        log: RotatingLog,
        stats: Stats,
    ) -> None:
        self.choice, self.options, self.session, self.log = choice, options, session, log
        self.stats, self.settings = stats, choice.settings
        self.state = "loading"  # then "ready", "restarting" or "stopped"
        self.instance: Instance | None = None
        self.last_crash = ""
        self._changed = asyncio.Event()
        self._failed_loads = 0
        self._out_of_memory = deque[float](maxlen=2)

    async def ready(self) -> Instance:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.options.restart_wait):
                while self.state != "stopped" and self._failed_loads < _HOPELESS:
                    if instance := self.running:
                        return instance
                    await self._changed.wait()
        raise Unavailable(f"The engine is {self.state}. {self.last_crash}".strip())

    @property
    def running(self) -> Instance | None:
        alive = self.state == "ready" and self.instance and not self.instance.process.ended()
        return self.instance if alive else None

    async def explain(self, instance: Instance) -> str | None:
        """After a connection to it broke: its crash, if that was why."""
        for _ in range(100):  # it may be printing a backtrace
            if instance.process.ended():
                crash = await asyncio.shield(instance.crash)
                return crash.summary if crash else "The server is stopping."
            await asyncio.sleep(0.05)
        return None

    async def run(self) -> None:
        """Until it is cancelled. It raises only if no engine has ever loaded."""
        pause = _FIRST_PAUSE
        try:
            while True:
                instance = await self._run_instance()
                if instance and (instance.served or time.monotonic() - instance.started > _STEADY):
                    pause = _FIRST_PAUSE
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._become("stopped")

    async def _run_instance(self) -> Instance | None:
        options, first = self.options, self.state == "loading"
        try:
            instance = Instance(
                self.choice, self.settings, options.cache_bytes, options.hang_after, self.log
            )
        except (EkeError, OSError) as error:
            if first:
                raise
            self.last_crash, self._failed_loads = str(error), self._failed_loads + 1
            self.stats.say("error", self.last_crash)
            self._become("restarting")
            return None
        self.instance, instance.crash, crash = (
            instance,
            asyncio.get_running_loop().create_future(),
            None,
        )
        watching = asyncio.create_task(instance.watch(self.session))
        try:
            await self._load(instance, first)
            await watching
            self._become("restarting" if instance.loaded else self.state)
            crash = await asyncio.to_thread(self._record, instance)
        finally:
            watching.cancel()
            instance.process.stop(grace=5 if instance.loaded else 0)
            instance.server.close()
            instance.crash.set_result(crash)
        self._failed_loads = 0 if instance.loaded else self._failed_loads + 1
        goes_on = crash.out_of_memory and await self._step_down(crash)
        if self.state == "loading" and not goes_on:
            raise EngineError(f"{crash.summary} Its log is {crash.log}")
        self._become(self.state)
        return instance

    async def _load(self, instance: Instance, first: bool) -> None:
        try:
            await asyncio.to_thread(instance.load)
        except (EkeError, OSError) as error:
            if first and isinstance(error, BadInput):
                raise
            if not instance.process.ended():
                instance.hang = str(error).rstrip(".")
                await asyncio.to_thread(instance.process.stop, 0)
        else:
            self._failed_loads = 0
            self._become("ready")
            if not first:
                self.stats.say("info", "The engine is back.")

    def _record(self, instance: Instance) -> crashes.Crash:
        path = crashes.keep(crash := instance.examine())
        self.last_crash = crash.summary
        self.stats.died(crashes.summary(asdict(crash), path), crash.hung, crash.out_of_memory)
        return crash

    async def _step_down(self, crash: crashes.Crash) -> bool:
        """At the second such crash, or the first while loading. Whether a restart is worth it."""
        self._out_of_memory.append(time.monotonic())
        again = (
            len(self._out_of_memory) == 2
            and self._out_of_memory[1] - self._out_of_memory[0] < _STARVED_WITHIN
        )
        if crash.loaded and not again:
            return True
        safer = await asyncio.to_thread(step_down.safer, self.choice, self.settings, crash.loaded)
        if safer:
            change = step_down.difference(self.settings, safer)
            self.stats.say("warning", f"Out of memory, so stepping down to a safer plan: {change}.")
            self.settings = safer
            self._out_of_memory.clear()
        return bool(safer)

    def _become(self, state: str) -> None:
        self.state, changed, self._changed = state, self._changed, asyncio.Event()
        changed.set()
