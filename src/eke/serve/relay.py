"""Carries one request to the engine and its reply back, over as many attempts as it is given."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from eke.engine.prompts import CHAT
from eke.engine.timings import Prefill, include, usage_counts
from eke.serve import guard
from eke.serve.deltas import Event, compact
from eke.serve.dialects import Reply
from eke.serve.gather import Gatherer
from eke.serve.life import Life
from eke.serve.outlet import Outlet
from eke.serve.rounds import Rounds

_ONE_HOP = {"connection", "keep-alive", "transfer-encoding", "content-length", "upgrade", "te"}
_NOT_ONWARD = {"authorization", "x-api-key", "content-encoding", "expect", "proxy-authorization"}
_COUNTS = re.compile(rb'"(timings|usage|prompt_progress)"')
_THOUGHT = re.compile(rb'"reasoning_content": ?"[^"]')
_LAST = re.compile(
    rb'^(data: (\[DONE\]|{"error")|error:|event: (message_stop|response.completed))|"stop": ?true',
    re.MULTILINE,
)


class Broken(Exception):
    """The connection to the engine ended before the reply did."""


def _passed(headers: Mapping[str, str], dropped: set[str]) -> CIMultiDict[str]:
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in dropped)


class Relay:
    """With `counts` it reads the reply's timings, and adds an earlier prefill to them."""

    def __init__(
        self,
        request: web.BaseRequest,
        session: aiohttp.ClientSession,
        counts: bool,
        interval: float = 0,
    ) -> None:
        self.request, self.session, self.counts = request, session, counts
        self.outlet = Outlet(request, interval)
        self.rounds: Rounds | None = None
        self.dialect: Reply | None = None  # words the rounds' reply, for a client of another API
        self.spoke_at: float | None = None  # when the engine first said something
        self.streamed = False
        self.usage: dict[str, int] = {}
        self.begin()

    def begin(self) -> None:
        """Each reply of the engine's. With lazy tools a request has several."""
        self.repeatable = True  # until the client gets something of it
        self.complete = False  # a client may leave as soon as it is
        self.thought = False  # whether it had reasoning
        self.status = 0
        self.timings: dict[str, Any] | None = None
        self._prefill: Prefill | None = None
        if self.rounds:
            self.rounds.begin()

    @property
    def response(self) -> web.StreamResponse | None:
        """Once its headers are out."""
        return self.outlet.response

    @property
    def route(self) -> str:
        """The engine's."""
        return CHAT[1] if self.dialect else self.request.path

    def _onward(self, life: Life) -> tuple[URL, CIMultiDict[str]]:
        headers = _passed(self.request.headers, _ONE_HOP | _NOT_ONWARD)
        headers.update(life.server.headers)
        if self.counts:
            headers["Accept-Encoding"] = "identity"
        target = self.route if self.dialect else self.request.rel_url.raw_path_qs
        return URL(life.server.url + target, encoded=True), headers

    async def carry(self, life: Life, body: bytes, prefill: Prefill | None = None) -> None:
        (url, headers), self._prefill = self._onward(life), prefill
        with _as_broken():
            reply = await self.session.request(
                self.request.method, url, data=body or None, headers=headers, allow_redirects=False
            )
        self.status = reply.status
        try:
            if reply.content_type == "text/event-stream":
                await self._stream(life, reply)
            else:
                await self._whole(reply)
        finally:
            reply.close()  # which is how the engine learns that a client has left

    async def _whole(self, reply: aiohttp.ClientResponse) -> None:
        with _as_broken():
            data = await reply.read()
        self.spoke_at, self.complete = self.spoke_at or time.monotonic(), True
        self.repeatable, self.thought = False, bool(_THOUGHT.search(data))
        body = self._counted(data) if self.counts else data
        if self.rounds and reply.status == 200:
            if not (document := await self.rounds.whole(json.loads(body))):
                return
            body = compact(self.dialect.whole(document) if self.dialect else document)
        elif self.rounds:
            self.rounds.done = True
        await self.outlet.whole(reply.status, _passed(reply.headers, _ONE_HOP), body)

    async def _stream(self, life: Life, reply: aiohttp.ClientResponse) -> None:
        """Only whole events go on, so that an error event can follow any of them."""
        self.streamed, rest, gatherer = True, b"", Gatherer(reply)
        while True:
            with _as_broken():
                data = await gatherer.read()
            events, end, rest = (rest + data).rpartition(b"\n\n") if data else (rest, b"", b"")
            if events:
                await self._write(reply, self._read(life, events) + end)
            if not data:
                break
        # An engine that is asked to stop ends its streams as if all were well.
        if self.route.endswith(("completion", "completions")) and not self.complete:
            raise Broken
        self.complete = True
        await self._write(reply, b"")
        if self.rounds:
            await self._send(await self.rounds.rest())

    def _read(self, life: Life, events: bytes) -> bytes:
        if b"data:" in events or b"error:" in events:  # else only comments
            life.watchdog.progressed()
            self.spoke_at, self.repeatable = self.spoke_at or time.monotonic(), False
            self.complete = self.complete or bool(_LAST.search(events))
            self.thought = self.thought or bool(_THOUGHT.search(events))
        if self.counts and _COUNTS.search(events):
            return b"\n".join(map(self._counted_line, events.split(b"\n")))
        return events

    async def _write(self, reply: aiohttp.ClientResponse, events: bytes) -> None:
        if self.response is None:
            await self.outlet.begin(reply.status, _passed(reply.headers, _ONE_HOP))
        if self.rounds:
            events = b"".join(map(self.rounds.sift, Event.parse(events)))
            self.repeatable = not (self.rounds.spoke or self.rounds.done)
        await self._send(events)

    async def _send(self, events: bytes) -> None:
        if events := self.dialect.events(events) if self.dialect else events:
            await self.outlet.send(events)

    def _counted_line(self, line: bytes) -> bytes:
        return b"data: " + self._counted(line[6:]) if line.startswith(b"data: {") else line

    def _counted(self, data: bytes) -> bytes:
        with contextlib.suppress(ValueError, AttributeError, LookupError, TypeError):
            document = json.loads(data)
            if self._prefill:
                include(document, self._prefill)
                data = compact(document)
            if "predicted_n" in (timings := document.get("timings") or {}):
                self.timings = timings
            self.usage |= usage_counts(document)
        return data

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        """An error reply, or the last event of a stream that has begun."""
        return await self.outlet.fail(status, message)

    async def carry_socket(self, life: Life, max_bytes: int) -> None:
        url, headers = self._onward(life)
        asked = [p.strip() for p in headers.get("Sec-WebSocket-Protocol", "").split(",") if p]
        own = {key.lower() for key in headers if key.lower().startswith("sec-websocket")}
        try:
            with _as_broken(aiohttp.WSServerHandshakeError):
                far = await self.session.ws_connect(
                    url, headers=_passed(headers, own | _ONE_HOP), protocols=asked
                )
        except aiohttp.WSServerHandshakeError as refused:
            self.outlet.response = guard.error(refused.status, "The engine refused the WebSocket.")
            self.status, self.complete = refused.status, True
            return
        self.outlet.response = near = web.WebSocketResponse(protocols=asked, max_msg_size=max_bytes)
        async with far:
            await near.prepare(self.request)
            self.spoke_at, self.complete, self.repeatable = time.monotonic(), True, False
            await asyncio.gather(_pour(near, far), _pour(far, near))


async def _pour(source: Any, sink: Any) -> None:
    with contextlib.suppress(ConnectionError):
        async for message in source:
            if message.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
                text = isinstance(message.data, str)
                await (sink.send_str if text else sink.send_bytes)(message.data)
    await sink.close()


@contextlib.contextmanager
def _as_broken(*but: type[Exception]) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        if isinstance(error, but):
            raise
        raise Broken from error
