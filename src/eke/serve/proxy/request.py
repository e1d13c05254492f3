"""One client request on its way through the gateway, and the record that it leaves."""

import contextlib
import json
import time
from dataclasses import dataclass, field, replace
from typing import Any

from eke.chats import Document
from eke.engine.client import prompts
from eke.engine.client.timings import Prefill
from eke.lazytools import Exchange
from eke.serve.metrics import RequestRecord, now
from eke.serve.proxy.client_stream import ClientStream, Sink
from eke.serve.proxy.dialects import DialectReply
from eke.serve.proxy.tool_rounds import ToolRounds


@dataclass
class EngineReply:
    """A request gets one of these for each attempt, and with lazy tools for each round."""

    slot: int | None = None  # which the engine must use
    prefill: Prefill | None = None  # what the cache step computed, to add to the timings
    status: int = 0
    streamed: bool = False
    began_at: float | None = None  # when the engine first sent more than a comment
    complete: bool = False  # a client may leave as soon as it is
    thought: bool = False  # whether it had reasoning
    timings: dict[str, Any] | None = None
    usage: dict[str, int] = field(default_factory=dict)


class Request:
    def __init__(self, client: ClientStream, data: bytes, uses_slot: bool, arrived: float) -> None:
        self.client, self.data, self.uses_slot, self.arrived = client, data, uses_slot, arrived
        self.http, self.route = client.request, client.request.path  # the route is the engine's
        self.record = RequestRecord(now(), self.route[:80], len(data))
        self.sink: Sink = client  # where the engine's reply goes first
        self.tools: ToolRounds | None = None
        self.fell_back: str | None = None  # why this round has the full list of tools
        self._replies, self._source = [EngineReply()], ""
        body, self.streams = None, False
        with contextlib.suppress(ValueError, RecursionError, AttributeError):
            known = self.route in prompts.CHAT + prompts.TEXT
            if uses_slot and (known or client.interval):
                parsed = json.loads(data)
                body, self.streams = parsed if known else None, parsed.get("stream") is True
        self.pinned = prompts.takes_one_slot(self.route, body)
        self._set_body(body, from_client=True)

    def _set_body(self, body: Document | None, from_client: bool = False) -> None:
        cached = self.pinned and body and prompts.can_be_cached(self.route, body)
        self.body, self.prompt = body, prompts.Prompt(self.route, body) if cached and body else None
        if from_client:  # later bodies may have hidden turns
            chat = self.prompt.messages if self.prompt and self.route in prompts.CHAT else []
            self.opening = bool(chat) and all(m.get("role") != "assistant" for m in chat)

    def use_tools(self, chat: Document, exchange: Exchange, dialect: DialectReply | None) -> None:
        """From here on the engine gets the exchange's chat completions, not the client's body."""
        if dialect:
            self.route, dialect.sink = prompts.CHAT[1], self.sink
        self.sink = self.tools = ToolRounds(exchange, dialect or self.sink)
        self.pinned, self.streams = True, chat.get("stream") is True
        self._set_body(chat, from_client=True)
        self.next_round()

    def next_round(self) -> bool:
        """Readies what the engine gets next, if lazy tools call for more."""
        if not self.tools or self.tools.done:
            return False
        self._set_body(self.tools.exchange.body())
        self.data, self.fell_back = json.dumps(self.body).encode(), self.tools.exchange.fell_back
        self.start_reply()
        return True

    def start_reply(self) -> None:
        self._replies.append(EngineReply())
        if self.tools:
            self.tools.start_round()

    @property
    def reply(self) -> EngineReply:
        return self._replies[-1]

    @property
    def repeatable(self) -> bool:
        """Whether the client has had nothing of this reply, so that another can take its place."""
        return not self.tools.passed_on if self.tools else self.reply.began_at is None

    def size(self) -> dict[str, Any]:
        """Describes it for a crash record. Its tokens are null unless they have been counted."""
        tokens, seconds = self.prompt and self.prompt.known_length, time.monotonic() - self.arrived
        size = {"bytes": len(self.data), "tokens": tokens, "seconds": round(seconds, 1)}
        return {"route": self.record.route, **size}

    def count(self, source: str) -> None:
        """Call it after each whole reply, with where its cached tokens came from."""
        self._source, tools = self._source or source, self.tools
        if tools and not tools.done:
            return
        began = next((reply.began_at for reply in self._replies if reply.began_at), None)
        if self.reply.status >= 400 or began is None:
            self.record.outcome = "refused"
            return
        counts: dict[str, Any] = dict(self.reply.usage)
        first = began - self.arrived if self.reply.streamed else None
        if tools:
            exchange = tools.exchange
            self.record.lookups, self.record.corrections = exchange.lookups, exchange.corrections
            self.record.fell_back = bool(exchange.fell_back)
        if timings := tools.timings if tools else self.reply.timings:
            decoding, steps = timings["predicted_ms"] / 1000, timings["predicted_n"] - 1
            first = first or began - self.arrived - decoding
            counts = {
                "cached": timings.get("cache_n", 0),
                "recomputed": timings["prompt_n"],
                "generated": timings["predicted_n"],
                "speed_pp": timings.get("prompt_per_second"),
                "speed_tg": steps / decoding if steps > 0 and decoding else None,
            }
        source = self._source if counts.get("cached") else "none"
        self.record = replace(
            self.record, outcome="ok", source=source, first_token_seconds=first, **counts
        )
