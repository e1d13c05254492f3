"""The gateway's translate step, which lets lazy tools serve the Messages and Responses routes."""

import contextlib
import json

from eke.chats import Document
from eke.serve.proxy.dialects import messages, responses
from eke.serve.proxy.dialects.reply import DialectReply

__all__ = ["ROUTES", "DialectReply", "translate"]

ROUTES = {
    "/v1/messages": (messages.as_chat, messages.MessagesReply),
    "/v1/responses": (responses.as_chat, responses.ResponsesReply),
    "/responses": (responses.as_chat, responses.ResponsesReply),
}


def translate(route: str, data: bytes) -> tuple[Document, DialectReply] | None:
    """Returns None if eke does not understand the request, which then goes on unchanged."""
    as_chat, reply = ROUTES[route]
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        body = json.loads(data)
        chat = as_chat(body) | body.get("extra_params", {})
        if chat.get("stream"):
            chat["stream_options"] = {"include_usage": True}
        return chat, reply()
    return None
