"""Reads and builds the parts of an OpenAI chat request, in any form that clients send."""

import contextlib
import json
from typing import Any

Document = dict[str, Any]
SYSTEM_ROLES = ("system", "developer")


def text_of(message: Document) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def reasoning_of(message: Document) -> str:
    """Returns reasoning_content, the only such field that llama-server reads."""
    return found if isinstance(found := message.get("reasoning_content"), str) else ""


def calls_of(message: Document) -> list[Document]:
    calls = message.get("tool_calls")
    return [call for call in calls if function_of(call)] if isinstance(calls, list) else []


def function_of(item: object) -> Document:
    """Returns the `function` of a tool, a call or a tool choice, or {} if it has no name."""
    function = item.get("function") if isinstance(item, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else {}


def decoded(arguments: object) -> object:
    """Parses a call's arguments. Text that is not JSON stays text."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(arguments or "{}", parse_constant=_refuse)
    return {} if arguments is None else arguments


def _refuse(word: str) -> object:
    raise ValueError(word)


def tool_call(identifier: str, name: str, arguments: object) -> Document:
    spelled = json.dumps(arguments, ensure_ascii=False)
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": spelled}}


def tool_result(identifier: str, text: str) -> Document:
    return {"role": "tool", "tool_call_id": identifier, "content": text}


def system_count(messages: list[Document]) -> int:
    """Counts the system messages at the start."""
    roles = (message.get("role") for message in messages)
    return next((i for i, role in enumerate(roles) if role not in SYSTEM_ROLES), len(messages))
