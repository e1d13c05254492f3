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

from eke.engine.timings import Prefill, include, usage_counts
from eke.serve import guard
from eke.serve.gather import Gatherer
from eke.serve.life import Life

_ONE_HOP = {"connection", "keep-alive", "transfer-encoding", "content-length", "upgrade", "te"}
_NOT_ONWARD = {"authorization", "x-api-key", "content-encoding", "expect", "proxy-authorization"}
_COUNTS = re.compile(rb'"(timings|usage|prompt_progress)"')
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
        self, request: web.BaseRequest, session: aiohttp.ClientSession, counts: bool
    ) -> None:
        self.request, self.session, self.counts = request, session, counts
        self.response: web.StreamResponse | None = None  # once its headers are out
        self.spoke_at: float | None = None  # when the client got something that cannot be repeated
        self.streamed = self.complete = False  # a client may leave as soon as it is complete
        self.timings: dict[str, Any] | None = None
        self.usage: dict[str, int] = {}
        self._prefill: Prefill | None = None

    def _onward(self, life: Life) -> tuple[URL, CIMultiDict[str]]:
        headers = _passed(self.request.headers, _ONE_HOP | _NOT_ONWARD)
        headers.update(life.server.headers)
        if self.counts:
            headers["Accept-Encoding"] = "identity"
        return URL(life.server.url + self.request.rel_url.raw_path_qs, encoded=True), headers

    async def carry(self, life: Life, body: bytes, prefill: Prefill | None = None) -> None:
        (url, headers), self._prefill = self._onward(life), prefill
        with _as_broken():
            reply = await self.session.request(
                self.request.method, url, data=body or None, headers=headers, allow_redirects=False
            )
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
        if self.response is not None:  # an earlier attempt began a stream
            await self._end_with(data)
            return
        self.spoke_at, self.complete = time.monotonic(), True
        body = self._counted(data) if self.counts else data
        headers = _passed(reply.headers, _ONE_HOP)
        self.response = web.Response(body=body, status=reply.status, headers=headers)
        await self.response.prepare(self.request)
        await self.response.write_eof()

    async def _stream(self, life: Life, reply: aiohttp.ClientResponse) -> None:
        """Only whole events go on, so that an error event can follow any of them."""
        self.streamed, rest, gatherer = True, b"", Gatherer(reply)
        while True:
            with _as_broken():
                data = await gatherer.read()
            events, end, rest = (rest + data).rpartition(b"\n\n") if data else (rest, b"", b"")
            if events:
                if b"data:" in events or b"error:" in events:  # else only comments
                    life.watchdog.progressed()
                    self.spoke_at = self.spoke_at or time.monotonic()
                    self.complete = self.complete or bool(_LAST.search(events))
                if self.counts and _COUNTS.search(events):
                    events = b"\n".join(map(self._counted_line, events.split(b"\n")))
                await self._write(reply, events + end)
            if not data:
                break
        # An engine that is asked to stop ends its streams as if all were well.
        if self.request.path.endswith(("completion", "completions")) and not self.complete:
            raise Broken
        self.complete = True
        await self._write(reply, b"")
        assert self.response is not None
        await self.response.write_eof()

    async def _write(self, reply: aiohttp.ClientResponse, data: bytes) -> None:
        if self.response is None:
            headers = _passed(reply.headers, _ONE_HOP)
            self.response = web.StreamResponse(status=reply.status, headers=headers)
            await self.response.prepare(self.request)
        await self.response.write(data)

    def _counted_line(self, line: bytes) -> bytes:
        return b"data: " + self._counted(line[6:]) if line.startswith(b"data: {") else line

    def _counted(self, data: bytes) -> bytes:
        with contextlib.suppress(ValueError, AttributeError, LookupError, TypeError):
            document = json.loads(data)
            if self._prefill:
                include(document, self._prefill)
                data = json.dumps(document, separators=(",", ":")).encode()
            if "predicted_n" in (timings := document.get("timings") or {}):
                self.timings = timings
            self.usage |= usage_counts(document)
        return data

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        """An error reply, or the last event of a stream that has begun."""
        if self.response is None:
            return guard.error(status, message)
        await self._end_with(
            json.dumps({"type": "error"} | guard.error_body(status, message)).encode()
        )
        return self.response

    async def _end_with(self, document: bytes) -> None:
        assert self.response is not None
        named = b"event: error\n" * self.request.path.endswith(("messages", "responses"))
        with contextlib.suppress(ConnectionError, RuntimeError):
            await self.response.write_eof(named + b"data: " + document + b"\n\n")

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
            self.response = guard.error(refused.status, "The engine refused the WebSocket.")
            self.complete = True
            return
        self.response = near = web.WebSocketResponse(protocols=asked, max_msg_size=max_bytes)
        async with far:
            await near.prepare(self.request)
            self.spoke_at, self.complete = time.monotonic(), True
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
