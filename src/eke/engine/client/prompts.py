"""Finds the tokens of the prompt in a client's request, and where its messages end."""

import functools
import json
from array import array
from collections.abc import Sequence
from typing import Any

from eke.engine.client.server import NO_LIMIT, Server

CHAT = ("/chat/completions", "/v1/chat/completions")
TEXT = ("/completion", "/completions", "/v1/completions")
# A text's last tokens may merge with what is later added to it.
_LOOSE_END = 8
SHAPING = (
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "response_format",
    "reasoning_effort",
    "add_generation_prompt",
)


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    """Counts the tokens, or characters, that both sequences begin with."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def takes_one_slot(route: str, body: object) -> bool:
    """Tells whether the request keeps to the slot that `id_slot` names."""
    if not isinstance(body, dict) or any(body.get(key) not in (None, 1) for key in ("n", "n_cmpl")):
        return False
    return route in CHAT or (route in TEXT and _is_plain(body.get("prompt")))


def _is_plain(prompt: object) -> bool:
    numbers = isinstance(prompt, list) and all(type(t) is int and 0 <= t < 1 << 31 for t in prompt)
    return isinstance(prompt, str) or numbers


def can_be_cached(route: str, body: dict[str, Any]) -> bool:
    """The request must take one slot. It is not cached if it has media or adapters of its own."""
    if body.get("cache_prompt") is False or body.get("lora"):
        return False
    if route in TEXT:
        return bool(body["prompt"])
    messages = body.get("messages")
    return isinstance(messages, list) and bool(messages) and all(map(_is_text, messages))


def _is_text(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    parts = content if isinstance(content := message.get("content"), list) else []
    return all(isinstance(part, dict) and part.get("type") == "text" for part in parts)


class Prompt:
    """Asks `server` only for what is needed, and only once. That may raise Refused."""

    server: Server

    def __init__(self, route: str, body: dict[str, Any], server: Server | None = None) -> None:
        if server:
            self.server = server
        self._body, self._chat = body, route in CHAT
        self._parts = body["messages" if self._chat else "prompt"]

    @property
    def body(self) -> dict[str, Any]:
        return self._body

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A completion's text counts as one message, and its tokens as none."""
        if self._chat:
            return list(self._parts)
        return [{"role": "user", "content": self._parts}] if isinstance(self._parts, str) else []

    def changed(self, **fields: object) -> "Prompt":
        return Prompt(CHAT[0] if self._chat else TEXT[0], self._body | fields, self.server)

    def added_to(self, earlier: "Prompt | None") -> int | None:
        """Estimates the bytes that it adds to the earlier prompt, if it begins with all of that."""
        if not earlier or self._parts[: len(earlier._parts)] != earlier._parts:
            return None
        if any(self._body.get(key) != earlier._body.get(key) for key in SHAPING):
            return None
        return len(json.dumps(self._parts[len(earlier._parts) :]))

    def has_reasoning(self) -> bool:
        """Tells whether an earlier reply has reasoning, which templates tend to drop."""
        replies = (m for m in self._parts if m.get("role") == "assistant") if self._chat else ()
        return any(m.get("reasoning_content") or "think>" in str(m.get("content")) for m in replies)

    @functools.cached_property
    def text(self) -> str | None:
        """Returns the rendered prompt, or None if the client sent tokens."""
        if self._chat:
            return self._rendered(self._parts)
        return self._parts if isinstance(self._parts, str) else None

    @functools.cached_property
    def tokens(self) -> "array[int]":
        return array("i", self._parts) if self.text is None else self._tokenised(self.text)

    @property
    def known_length(self) -> int | None:
        return len(self.tokens) if "tokens" in vars(self) else None

    def system_end(self) -> int:
        """Counts the tokens that all conversations with this system prompt and tools share."""
        if not self._chat:
            return 0
        roles = [message.get("role") for message in self._parts]
        first = next((i for i, role in enumerate(roles) if role not in ("system", "developer")), 0)
        return self._shared_with([*self._parts[:first], {"role": "user", "content": "\u2603"}])

    def last_reply_start(self) -> int:
        replies = [
            i for i, m in enumerate(self._parts) if self._chat and m.get("role") == "assistant"
        ]
        return self._shared_with(self._parts[: replies[-1]]) if replies and replies[-1] else 0

    def last_message_end(self) -> int:
        """Counts the tokens up to the last message's end, but never the whole prompt."""
        end = self._shared_with(self._parts) if self._chat else len(self.tokens)
        return end if end < len(self.tokens) else end - _LOOSE_END

    def _shared_with(self, messages: list[Any]) -> int:
        text = self._rendered(messages, add_generation_prompt=False)
        return common_prefix(self._tokenised(text), self.tokens)

    def _rendered(self, messages: list[Any], **more: object) -> str:
        body = self._body | {"messages": messages, **more}
        return str(self.server.post("/apply-template", body, NO_LIMIT)["prompt"])

    def _tokenised(self, text: str) -> "array[int]":
        return array("i", self.server.tokenize(text, first=True))
