"""Takes a request through the queue, the cache and the engine, and through a restart."""

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import aiohttp
from aiohttp import web

from eke.errors import BadInput, EngineError
from eke.lazytools import Toolbox
from eke.serve import guard
from eke.serve.chores import Chores, to_its_end
from eke.serve.job import Job
from eke.serve.keeper import Keeper, Prepared
from eke.serve.life import Life
from eke.serve.misses import Misses
from eke.serve.options import INTERVAL_HEADER, parse_interval
from eke.serve.relay import Broken, Relay
from eke.serve.slots import Slots
from eke.serve.supervisor import Supervisor, Unavailable

# The last part of each POST route that uses no slot. Any other may.
_SLOTLESS = {"tokenize", "detokenize", "apply-template", "input_tokens", "count_tokens", "props"}
_SLOTLESS |= {"control", "lookup", "tools", "cors-proxy"}
_OTHERS = 64  # such requests at once


class Gateway:
    def __init__(self, supervisor: Supervisor, session: aiohttp.ClientSession) -> None:
        self.supervisor, self.session = supervisor, session
        self.options, self.stats = supervisor.options, supervisor.stats
        self.slots = Slots(supervisor.settings.slots)
        self.misses = Misses(self.stats)
        self.toolbox = Toolbox(self.options.pinned_tools) if self.options.lazy_tools else None
        self._admitted = {True: 0, False: 0}  # by whether they use a slot
        self._handlers: set[asyncio.Task[Any]] = set()
        self._chores = Chores(self.slots)
        self._stopping = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        arrived = time.monotonic()
        socket = request.headers.get("Upgrade", "").lower() == "websocket"
        last_part = request.path.rpartition("/")[2]
        uses_slot = socket or (request.method == "POST" and last_part not in _SLOTLESS)
        room = self.slots.count + self.options.max_queue if uses_slot else _OTHERS
        if self._stopping or self._admitted[uses_slot] >= room:
            self.stats.turned_away(status := 503 if self._stopping else 429)
            full = "The queue is full. Try again shortly, or raise --max-queue."
            return guard.error(
                status, "The server is stopping." if self._stopping else full, Retry_After="1"
            )
        try:
            asked = request.headers.get(INTERVAL_HEADER)
            interval = self.options.stream_interval if asked is None else parse_interval(asked)
        except BadInput as error:
            self.stats.turned_away(400)
            return guard.error(400, f"{INTERVAL_HEADER}: {error}")
        relay = Relay(request, self.session, uses_slot, interval if uses_slot else 0)
        task = asyncio.current_task()
        assert task
        self._admitted[uses_slot] += 1
        self._handlers.add(task)
        try:
            data = await request.read()
            if uses_slot:
                return await self._work(Job(request, data, relay, arrived), socket)
            response = await self._attempts(relay, lambda life: relay.carry(life, data))
            await relay.outlet.end()
            return response
        except web.HTTPRequestEntityTooLarge:
            self.stats.turned_away(413)
            return guard.too_large(self.options)
        except ConnectionError:  # the client has left
            return await relay.fail(400, "The connection broke.")
        except asyncio.CancelledError:
            if not self._stopping:
                raise
            return await relay.fail(503, "The server is stopping.")
        finally:
            self._admitted[uses_slot] -= 1
            self._handlers.discard(task)

    async def _work(self, job: Job, socket: bool) -> web.StreamResponse:
        outlet = job.relay.outlet
        if self.toolbox:
            await asyncio.to_thread(job.defer_tools, self.toolbox)
        tended = job.streams and (outlet.interval or job.relay.rounds)
        async with outlet.tended() if tended else contextlib.nullcontext():
            response = await self._with_slots(job, socket)
            await outlet.end()  # which may wait, and so comes after the slot is free
        return response

    async def _attempts(
        self, relay: Relay, attempt: Callable[[Life], Awaitable[None]], job: Job | None = None
    ) -> web.StreamResponse:
        for _ in range(2):
            try:
                life = await self.supervisor.ready()
            except Unavailable as error:
                status, why = 503, str(error)
                break
            with life.working_on(job.size) if job else contextlib.nullcontext():
                try:
                    await attempt(life)
                    assert relay.response is not None
                    return relay.response
                except (Broken, EngineError):
                    status = 502
                    why = await self.supervisor.explain(life) or "The engine dropped the request."
            if not relay.repeatable:
                break
            relay.begin()
        if job:
            job.record.outcome = "failed"
        return await relay.fail(status, why)

    async def _with_slots(self, job: Job, socket: bool) -> web.StreamResponse:
        taken: list[int] = []

        async def attempt(life: Life) -> None:
            job.record.attempts += 1
            await self._round(life, job, taken, socket)
            while job.next_round():
                await self._round(life, job, taken, socket)

        try:
            alone = job.pinned or not self.options.cache_bytes
            taken += await self.slots.take((lambda free: self._pick(job, free)) if alone else None)
            job.record.queue_seconds = time.monotonic() - job.arrived
            return await self._attempts(job.relay, attempt, job)
        finally:
            job.record.seconds = time.monotonic() - job.arrived
            self.stats.finished(job.record)
            life = None if self._stopping else self.supervisor.running
            self._chores.give_back(life, taken, job.record.route.endswith("lora-adapters"))

    async def _round(self, life: Life, job: Job, taken: list[int], socket: bool) -> None:
        relay, data, prepared = job.relay, job.data, Prepared()
        if life.keeper:
            prepared = await self._prepare(life.keeper, job, taken)
            if job.pinned and job.body and self.slots.count > 1:
                data = json.dumps(job.body | {"id_slot": taken[0]}).encode()
        if why := job.fell_back:
            self.stats.say("warning", f"The model {why}, so it gets the full list of tools.")
        try:
            if socket:
                await relay.carry_socket(life, self.options.max_body)
            else:
                await relay.carry(life, data, prepared.prefill)
        finally:
            if relay.complete:
                job.source = job.source or prepared.source
                if not relay.rounds or relay.rounds.done:
                    job.count(job.source)
                self._learn(life, job, taken[0], prepared)
            if relay.complete and relay.timings and job.prompt:
                self.misses.look(life, taken[0], job)
            elif relay.status < 400:
                self.misses.disturbed(taken)

    def _pick(self, job: Job, free: Sequence[int]) -> int:
        """The slot whose conversation it goes on with, else the least recently used."""
        life, prompt = self.supervisor.life, job.prompt
        if not (life and life.keeper and prompt):
            return free[0]
        added = {slot: prompt.added_to(life.keeper.held[slot].prompt) for slot in free}
        return min(free, key=lambda slot: (added[slot] is None, added[slot] or 0))

    async def _prepare(self, keeper: Keeper, job: Job, taken: Sequence[int]) -> Prepared:
        if prompt := job.prompt:
            prompt.server = keeper.server
        if not (prepared := keeper.goes_on(taken[0], prompt) if prompt else None):
            prepared, *_ = await to_its_end(
                lambda stop: [keeper.prepare(slot, prompt, stop) for slot in taken]
            )
        if prompt:
            keeper.sent(taken[0], prompt)
        return prepared

    def _learn(self, life: Life, job: Job, slot: int, prepared: Prepared) -> None:
        life.watchdog.progressed()
        if timings := job.relay.timings:
            life.served = True
            life.watchdog.saw_prefill(timings["prompt_n"], timings["prompt_ms"] / 1000)
            if life.keeper and job.prompt:
                life.keeper.answered(slot, job.prompt, prepared, timings)

    async def stop(self, grace: float) -> None:
        """Lets requests finish for `grace` seconds, ends the rest with an error, and saves."""
        self._stopping = True
        if self._handlers and self.supervisor.running:
            await asyncio.wait(self._handlers, timeout=grace)
        for handler in (handlers := list(self._handlers)):
            handler.cancel()
        if handlers:
            await asyncio.wait(handlers, timeout=60)
        await self.slots.take(None)
        await self.misses.settled()
        await self._chores.finish(self.supervisor.running)
