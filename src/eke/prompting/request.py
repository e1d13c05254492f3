"""Reads a request that a user has saved."""

import json
from pathlib import Path

from eke.chats import Document, function_of
from eke.engine.client.prompts import CHAT, can_be_cached
from eke.errors import BadInput
from eke.texts import read_text

MAX_PARTS = 5000  # messages and tools


def read_request(source: Path | str) -> Document:
    """Reads the body of a chat completion request, or just its list of messages."""
    try:
        body = json.loads(read_text(source))
    except json.JSONDecodeError as error:
        where = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise BadInput(f"{source} is not JSON ({where}). Save the request's body alone.") from error
    except (RecursionError, ValueError) as error:
        raise BadInput(f"{source} nests too deeply, or has a huge number. Check it.") from error
    body = {"messages": body} if isinstance(body, list) else body
    messages = body.get("messages") if isinstance(body, dict) else None
    if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise BadInput(f"{source} has no messages with roles. Give a body for {CHAT[1]}.")
    tools = body.get("tools") or []
    if "system" in body or not (isinstance(tools, list) and all(map(function_of, tools))):
        raise BadInput(f"{source} has another API's system or tools. Give a body for {CHAT[1]}.")
    if not can_be_cached(CHAT[0], {"messages": messages}):
        raise BadInput(f"{source} has parts that are not text, such as images. Remove them.")
    if len(messages) + len(tools) > MAX_PARTS:
        raise BadInput(f"{source} has over {MAX_PARTS} messages and tools, the limit. Shorten it.")
    return dict(body)


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)
