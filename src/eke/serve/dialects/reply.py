"""Follows a chat completion as a series of parts, for another API to word."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from eke.chats import Document, calls_of
from eke.serve.deltas import Event

THOUGHT, TEXT, CALL = "reasoning_content", "content", "call"
Events = Iterator[Document]


@dataclass
class Part:
    index: int
    kind: str
    text: str = ""  # of a call, its arguments
    id: str = ""
    name: str = ""


class Reply(ABC):
    """It takes what `Rounds` gives, in which each call is whole."""

    def __init__(self) -> None:
        self.heading: Document = {}
        self.parts: list[Part] = []
        self.finish: str | None = None
        self.prompted = self.cached = self.generated = 0

    def whole(self, completion: Document) -> Document:
        list(self._take(completion))
        return self.document()

    def events(self, chunks: bytes) -> bytes:
        made = []
        for event in Event.parse(chunks):
            if event.raw == b"data: [DONE]":
                said = (
                    [*self._close_last(), *self.ending()] if self.finish else []
                )  # else it failed
            elif not event.document:
                made.append(event)
                continue
            elif "choices" in event.document:
                said = list(self._take(event.document))
            else:
                said = [event.document | {"type": "error"}]
            made += [Event(None, f"event: {one['type']}\n".encode(), one) for one in said]
        return b"".join(event.encode() for event in made)

    def _take(self, chunk: Document) -> Events:
        if not self.heading:
            self.heading = chunk
            yield from self.beginning()
        if usage := chunk.get("usage"):
            self.prompted, self.generated = usage["prompt_tokens"], usage["completion_tokens"]
        self.cached = (chunk.get("timings") or {}).get("cache_n", self.cached)
        for choice in chunk["choices"]:
            self.finish = choice.get("finish_reason") or self.finish
            new = choice.get("delta") or choice.get("message") or {}
            for kind in (THOUGHT, TEXT):
                if new.get(kind):
                    yield from self._add(kind, new[kind])
            for call in calls_of(new):
                name, arguments = call["function"]["name"], call["function"].get("arguments", "")
                yield from self._add(CALL, arguments, call.get("id", ""), name)

    def _add(self, kind: str, text: str, identifier: str = "", name: str = "") -> Events:
        if kind == CALL or not self.parts or self.parts[-1].kind != kind:
            yield from self._close_last()
            self.parts.append(Part(len(self.parts), kind, "", identifier, name))
            yield from self.opened(self.parts[-1])
        self.parts[-1].text += text
        yield self.grown(self.parts[-1], text)

    def _close_last(self) -> Events:
        if self.parts:
            yield from self.closed(self.parts[-1])

    @abstractmethod
    def document(self) -> Document:
        """The reply as it stands."""

    @abstractmethod
    def beginning(self) -> Events: ...

    @abstractmethod
    def opened(self, part: Part) -> Events: ...

    @abstractmethod
    def grown(self, part: Part, text: str) -> Document: ...

    @abstractmethod
    def closed(self, part: Part) -> Events: ...

    @abstractmethod
    def ending(self) -> Events: ...
