"""Decides which requests have their tools deferred."""

from collections.abc import Sequence

from eke.chats import Document
from eke.lazytools.catalogue import Catalogue
from eke.lazytools.exchange import Exchange, read_choice
from eke.lazytools.hidden import HiddenTurns


class Toolbox:
    """`pins` are the names, or shell patterns, of tools that are always shown whole."""

    def __init__(self, pins: Sequence[str] = (), store: HiddenTurns | None = None) -> None:
        self.pins, self.store = pins, store or HiddenTurns()

    def begin(self, request: Document) -> Exchange | None:
        """Returns None if the request must go to the engine unchanged. It blocks on the store."""
        messages, catalogue = request.get("messages"), Catalogue.of(request.get("tools"), self.pins)
        if not (catalogue and isinstance(messages, list) and messages):
            return None
        if not all(isinstance(message, dict) for message in messages):
            return None
        continues = messages[-1].get("role") == "assistant"  # no hidden turn can follow that
        allowed = read_choice(request.get("tool_choice"))[1] or ()
        several = any(request.get(key) not in (None, 1) for key in ("n", "n_cmpl"))
        if continues or several or not all(name in catalogue.functions for name in allowed):
            return None
        return Exchange(request, catalogue, self.store)
