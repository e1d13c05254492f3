"""A request that needs the engine's slots, and the record that it leaves."""

import contextlib
import json
import time
from dataclasses import replace
from typing import Any

from aiohttp import web

from eke.engine import prompts
from eke.engine.prompts import Prompt
from eke.lazytools import Toolbox
from eke.serve import dialects
from eke.serve.relay import Relay
from eke.serve.rounds import Rounds
from eke.serve.stats import Record, now


class Job:
    def __init__(self, request: web.BaseRequest, data: bytes, relay: Relay, arrived: float) -> None:
        self.data, self.relay, self.arrived = data, relay, arrived
        self.record, self.body = Record(now(), request.path[:80], len(data)), None
        self.fell_back: str | None = None  # why this round has the full list of tools
        self.streams, self.source = False, ""  # of the cache in its first round
        with contextlib.suppress(ValueError, RecursionError, AttributeError):
            if (known := request.path in prompts.CHAT + prompts.TEXT) or relay.outlet.interval:
                body = json.loads(data)
                self.body, self.streams = body if known else None, body.get("stream") is True
        self.pinned = prompts.takes_one_slot(request.path, self.body)
        self._take_stock()

    def _take_stock(self) -> None:
        """Of the request as its client has it, without hidden turns."""
        self._find_prompt()
        chat = self.prompt.messages if self.prompt and self.relay.route in prompts.CHAT else []
        self.opening = bool(chat) and all(message.get("role") != "assistant" for message in chat)

    def defer_tools(self, toolbox: Toolbox) -> None:
        """If that suits it. It blocks, to read the hidden turns."""
        relay, route = self.relay, self.relay.route
        body, dialect = self.body if self.pinned and route in prompts.CHAT else None, None
        if route in dialects.ROUTES:
            body, dialect = dialects.translate(route, self.data) or (None, None)
        if body and (exchange := toolbox.begin(body)):
            relay.rounds, relay.dialect = Rounds(exchange), dialect
            self.body, self.pinned, self.streams = body, True, body.get("stream") is True
            self._take_stock()
            self.next_round()

    def _find_prompt(self) -> None:
        route = self.relay.route
        cached = self.pinned and self.body and prompts.can_be_cached(route, self.body)
        self.prompt = Prompt(route, self.body) if cached and self.body else None

    def next_round(self) -> bool:
        """Readies what the engine gets next, if lazy tools call for more."""
        if not (rounds := self.relay.rounds) or rounds.done:
            return False
        self.body, self.fell_back = rounds.exchange.body(), rounds.exchange.fell_back
        self.data = json.dumps(self.body).encode()
        self._find_prompt()
        self.relay.begin()
        return True

    def size(self) -> dict[str, Any]:
        """For a crash record. Its tokens are null unless they have been counted."""
        return {
            "route": self.record.route,
            "bytes": len(self.data),
            "tokens": self.prompt and self.prompt.known_length,
            "seconds": round(time.monotonic() - self.arrived, 1),
        }

    def count(self, source: str) -> None:
        """Once the engine has answered. `source` is where any cached tokens came from."""
        relay = self.relay
        if relay.status >= 400 or relay.spoke_at is None:
            self.record.outcome = "refused"
            return
        counts: dict[str, Any] = dict(relay.usage)
        first = relay.spoke_at - self.arrived if relay.streamed else None
        if rounds := relay.rounds:
            exchange = rounds.exchange
            self.record.lookups, self.record.corrections = exchange.lookups, exchange.corrections
            self.record.fell_back = bool(exchange.fell_back)
        if timings := rounds.timings if rounds else relay.timings:
            decoding, steps = timings["predicted_ms"] / 1000, timings["predicted_n"] - 1
            first = first or relay.spoke_at - self.arrived - decoding
            counts = {
                "cached": timings.get("cache_n", 0),
                "recomputed": timings["prompt_n"],
                "generated": timings["predicted_n"],
                "speed_pp": timings.get("prompt_per_second"),
                "speed_tg": steps / decoding if steps > 0 and decoding else None,
            }
        source = source if counts.get("cached") else "none"
        self.record = replace(
            self.record, outcome="ok", source=source, first_token_seconds=first, **counts
        )
