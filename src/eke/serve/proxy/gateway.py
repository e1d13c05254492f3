"""Takes each request through these steps, in this order:

guard       refuses it, or admits it to the queue
translate   reads another API's request as a chat completion
tools       hides tools behind an index; each lookup by the model is another round of the rest
cache       restores or saves the request's slot
forward     sends it to the engine, and once more if the engine dies before the client has any reply
pace        writes the reply to the client, which the steps above have passed back in reverse order
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import web

from eke.chats import Document
from eke.engine.client.prompts import CHAT
from eke.errors import BadInput, EngineError
from eke.lazytools import Toolbox
from eke.serve.options import INTERVAL_HEADER, parse_interval
from eke.serve.proxy import dialects, guard
from eke.serve.proxy.caching import Caching
from eke.serve.proxy.client_stream import ClientStream
from eke.serve.proxy.forwarding import Broken, forward
from eke.serve.proxy.request import Request
from eke.serve.supervision.instance import Instance
from eke.serve.supervision.supervisor import Supervisor, Unavailable

_SLOTLESS_REQUESTS = 64  # how many may be under way at once
_ATTEMPTS = 2


class Gateway:
    def __init__(self, supervisor: Supervisor, session: aiohttp.ClientSession) -> None:
        self.supervisor, self.session = supervisor, session
        self.options, self.stats = supervisor.options, supervisor.stats
        self.caching = Caching(supervisor)
        self.slots, self.misses = self.caching.slots, self.caching.misses
        self.toolbox = Toolbox(self.options.pinned_tools) if self.options.lazy_tools else None
        self._handlers: dict[asyncio.Task[Any], bool] = {}  # and whether each uses a slot
        self._stopping = False

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        arrived, uses_slot = time.monotonic(), guard.uses_slot(http)
        room = self.slots.count + self.options.max_queue if uses_slot else _SLOTLESS_REQUESTS
        if self._stopping:
            return self._turn_away(503, "The server is stopping.", Retry_After="1")
        if list(self._handlers.values()).count(uses_slot) >= room:
            full = "The queue is full. Try again shortly, or raise --max-queue."
            return self._turn_away(429, full, Retry_After="1")
        try:
            asked = http.headers.get(INTERVAL_HEADER)
            interval = self.options.stream_interval if asked is None else parse_interval(asked)
        except BadInput as error:
            return self._turn_away(400, f"{INTERVAL_HEADER}: {error}")
        client, task = ClientStream(http, interval if uses_slot else 0), asyncio.current_task()
        assert task
        self._handlers[task] = uses_slot
        try:
            return await self._answer(Request(client, await http.read(), uses_slot, arrived))
        except web.HTTPRequestEntityTooLarge:
            self.stats.turned_away(413)
            return guard.too_large(self.options)
        except ConnectionError:  # the client has left
            return await client.fail(400, "The connection broke.")
        except asyncio.CancelledError:
            if not self._stopping:
                raise
            return await client.fail(503, "The server is stopping.")
        finally:
            del self._handlers[task]

    def _turn_away(self, status: int, message: str, **headers: str) -> web.Response:
        self.stats.turned_away(status)
        return guard.error(status, message, **headers)

    async def _answer(self, request: Request) -> web.StreamResponse:
        if self.toolbox and request.uses_slot:
            chat, dialect = await asyncio.to_thread(self._translate, request)
            if chat and (exchange := await asyncio.to_thread(self.toolbox.begin, chat)):
                request.use_tools(chat, exchange, dialect)
        client = request.client
        silent = request.streams and (client.interval or request.tools)
        async with client.kept_alive() if silent else contextlib.nullcontext():
            if request.uses_slot:
                async with self.caching.slots_for(request) as slots:
                    response = await self._retrying(
                        request, lambda i: self._rounds(i, request, slots)
                    )
            else:
                response = await self._retrying(
                    request, lambda i: forward(self.session, i, request)
                )
            await client.end()  # this may wait, so it comes after the slot is free
        return response

    def _translate(self, request: Request) -> tuple[Document | None, dialects.DialectReply | None]:
        if request.route in dialects.ROUTES:
            return dialects.translate(request.route, request.data) or (None, None)
        return request.body if request.pinned and request.route in CHAT else None, None

    async def _rounds(self, instance: Instance, request: Request, slots: list[int]) -> None:
        while True:
            async with self.caching.prepared(instance, request, slots):
                await forward(self.session, instance, request)
            if not request.next_round():
                return

    async def _retrying(
        self, request: Request, attempt: Callable[[Instance], Awaitable[None]]
    ) -> web.StreamResponse:
        for _ in range(_ATTEMPTS):
            try:
                instance = await self.supervisor.ready()
            except Unavailable as error:
                status, why = 503, str(error)
                break
            request.record.attempts += 1
            with (
                instance.working_on(request.size) if request.uses_slot else contextlib.nullcontext()
            ):
                try:
                    await attempt(instance)
                    assert request.client.response is not None
                    return request.client.response
                except (Broken, EngineError):
                    status, crash = 502, await self.supervisor.explain(instance)
                    why = crash or "The engine dropped the request."
            if not request.repeatable:
                break
            request.start_reply()
        request.record.outcome = "failed"
        return await request.client.fail(status, why)

    async def stop(self, grace: float) -> None:
        """Lets requests finish for `grace` seconds, ends the rest with an error, and saves."""
        self._stopping = self.caching.stopping = True
        if self._handlers and self.supervisor.running:
            await asyncio.wait(self._handlers, timeout=grace)
        for handler in (handlers := list(self._handlers)):
            handler.cancel()
        if handlers:
            await asyncio.wait(handlers, timeout=60)
        await self.caching.save_all()
