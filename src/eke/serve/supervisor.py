"""The one owner of the engine's state. Everything else asks it for a server that is ready."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import asdict

import aiohttp

from eke.engine.logs import LOAD_TRIES
from eke.engine.rolling import RollingLog
from eke.errors import BadInput, EkeError, EngineError
from eke.serve import deaths, stepdown
from eke.serve.choice import Choice
from eke.serve.life import Life
from eke.serve.options import Options
from eke.serve.stats import Stats

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30
_STEADY = 30  # seconds of life, or one reply, after which the pauses start short again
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
        log: RollingLog,
        stats: Stats,
    ) -> None:
        self.choice, self.options, self.session, self.log = choice, options, session, log
        self.stats, self.settings = stats, choice.settings
        self.state = "loading"  # then "ready", "restarting" or "stopped"
        self.life: Life | None = None
        self.last_death = ""
        self._changed = asyncio.Event()
        self._failed_loads, self._tries_left = 0, LOAD_TRIES - 1
        self._starved = deque[float](maxlen=2)

    async def ready(self) -> Life:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.options.restart_wait):
                while self.state != "stopped" and self._failed_loads < _HOPELESS:
                    if life := self.running:
                        return life
                    await self._changed.wait()
        raise Unavailable(f"The engine is {self.state}. {self.last_death}".strip())

    @property
    def running(self) -> Life | None:
        alive = self.state == "ready" and self.life and not self.life.process.ended()
        return self.life if alive else None

    async def explain(self, life: Life) -> str | None:
        """After a connection to it broke: its death, if that was why."""
        for _ in range(100):  # it may be printing a backtrace
            if life.process.ended():
                death = await asyncio.shield(life.death)
                return death.summary if death else "The server is stopping."
            await asyncio.sleep(0.05)
        return None

    async def run(self) -> None:
        """Until it is cancelled. It raises only if no engine has ever loaded."""
        pause = _FIRST_PAUSE
        try:
            while True:
                life = await self._live()
                if life and (life.served or time.monotonic() - life.started > _STEADY):
                    pause = _FIRST_PAUSE
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._become("stopped")

    async def _live(self) -> Life | None:
        options, first = self.options, self.state == "loading"
        try:
            life = Life(
                self.choice, self.settings, options.cache_bytes, options.hang_after, self.log
            )
        except (EkeError, OSError) as error:
            if first:
                raise
            self.last_death, self._failed_loads = str(error), self._failed_loads + 1
            self.stats.say("error", self.last_death)
            self._become("restarting")
            return None
        self.life, life.death, death = life, asyncio.get_running_loop().create_future(), None
        watching = asyncio.create_task(life.watch(self.session))
        try:
            await self._load(life, first)
            await watching
            if first and not life.loaded and self._tries_left and life.server.lost_its_reason:
                self._tries_left -= 1
                return None
            self._become("restarting" if life.loaded else self.state)
            death = await asyncio.to_thread(self._record, life)
        finally:
            watching.cancel()
            life.process.stop(grace=5 if life.loaded else 0)
            life.server.close()
            life.death.set_result(death)
        self._failed_loads = 0 if life.loaded else self._failed_loads + 1
        goes_on = death.out_of_memory and await self._step_down(death)
        if self.state == "loading" and not goes_on:
            raise EngineError(f"{death.summary} Its log is {death.log}")
        self._become(self.state)
        return life

    async def _load(self, life: Life, first: bool) -> None:
        try:
            await asyncio.to_thread(life.load)
        except (EkeError, OSError) as error:
            if first and isinstance(error, BadInput):
                raise
            if not life.process.ended():
                life.hang = str(error).rstrip(".")
                await asyncio.to_thread(life.process.stop, 0)
        else:
            self._failed_loads = 0
            self._become("ready")
            if not first:
                self.stats.say("info", "The engine is back.")

    def _record(self, life: Life) -> deaths.Death:
        path = deaths.keep(death := life.examine())
        self.last_death = death.summary
        self.stats.died(deaths.brief(asdict(death), path), death.hung, death.out_of_memory)
        return death

    async def _step_down(self, death: deaths.Death) -> bool:
        """At the second such death, or the first while loading. Whether a restart is worth it."""
        self._starved.append(time.monotonic())
        again = len(self._starved) == 2 and self._starved[1] - self._starved[0] < _STARVED_WITHIN
        if death.loaded and not again:
            return True
        safer = await asyncio.to_thread(stepdown.safer, self.choice, self.settings, death.loaded)
        if safer:
            change = stepdown.difference(self.settings, safer)
            self.stats.say("warning", f"Out of memory, so stepping down to a safer plan: {change}.")
            self.settings = safer
            self._starved.clear()
        return bool(safer)

    def _become(self, state: str) -> None:
        self.state, changed, self._changed = state, self._changed, asyncio.Event()
        changed.set()
