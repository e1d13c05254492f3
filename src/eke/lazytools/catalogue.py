"""A request's tools, and the two that stand in for those that are deferred.

llama-server lets a model call only the tools that it was sent, and templates put those first in the
prompt. So that list never changes: one tool looks schemas up, and the other calls any tool by name.
"""

import fnmatch
import json
import re
from collections.abc import Sequence
from typing import Self

from eke.chats import Document, decoded, function_of, tool_call

MAX_TOOLS = 2000
_INDEX_CHARACTERS = 4400  # beyond which the summaries are cut shorter, and in the end left out
_LEAST_SAVING = 4000  # characters of schemas; fewer cost less than a lookup's round does
_SUMMARY_WORDS = 10
_TRAILING_WORDS = (
    r"(\W+(an?|and|as|at|by|for|from|in|into|its|of|on|or|such|that|the|to|with))*\W*$"
)


class Catalogue:
    def __init__(self, tools: Sequence[Document], deferred: Sequence[str]) -> None:
        self.functions = {function_of(tool)["name"]: _plain(function_of(tool)) for tool in tools}
        self.deferred = sorted(deferred)
        self.finder, self.caller = self._unused("find_tools"), self._unused("call_tool")
        pinned = sorted(self.functions.keys() - set(deferred))
        shown = [*(self.functions[name] for name in pinned), self._finder(), self._caller()]
        self.shown = [{"type": "function", "function": function} for function in shown]

    @classmethod
    def of(cls, tools: object, pins: Sequence[str] = ()) -> Self | None:
        """Returns None if the tools are malformed, or too small for an index to save tokens.

        If a client marks any tool with `defer_loading: true`, only the marked ones are deferred.
        """
        if not (isinstance(tools, list) and len(tools) <= MAX_TOOLS):
            return None
        marks = {
            function["name"]: tool.get("defer_loading", function.get("defer_loading"))
            for tool in tools
            if (function := function_of(tool))
        }
        chosen = True in marks.values()
        deferred = [
            name
            for name, mark in marks.items()
            if (mark is True or (mark is None and not chosen))
            and not any(fnmatch.fnmatchcase(name, pin) for pin in pins)
        ]
        if len(marks) < len(tools) or not deferred:
            return None
        made = cls(tools, deferred)
        spared = sum(len(made.schema(name)) for name in deferred)
        pays = spared > max(_LEAST_SAVING, 2 * len(json.dumps(made.shown[-2:])))
        return made if chosen or pays else None

    def schema(self, name: str) -> str:
        return json.dumps(self.functions[name], ensure_ascii=False, separators=(",", ":"))

    def wrapped(self, call: Document) -> Document:
        """Returns a client's call as the model would have made it."""
        function = call["function"]
        if function["name"] not in self.deferred:
            return call
        inner = {"name": function["name"], "arguments": decoded(function.get("arguments"))}
        return tool_call(call.get("id", ""), self.caller, inner)

    def unwrapped(self, call: Document) -> tuple[object, object]:
        """Returns the name and arguments that the model meant."""
        name, arguments = call["function"]["name"], decoded(call["function"].get("arguments"))
        if name != self.caller:
            return name, arguments
        if not isinstance(arguments, dict):
            return None, arguments
        beside = {key: value for key, value in arguments.items() if key != "name"}
        return arguments.get("name"), decoded(arguments.get("arguments", beside))

    def _unused(self, name: str) -> str:
        return self._unused(f"eke_{name}") if name in self.functions else name

    def _finder(self) -> Document:
        names = {"type": "array", "items": {"type": "string"}, "description": "From the index."}
        query = {"type": "string", "description": "What you need to do, if no name clearly fits."}
        about = "Get the parameters of tools, before their first use. Index of tools: "
        return {
            "name": self.finder,
            "description": about + self._index(),
            "parameters": {"type": "object", "properties": {"names": names, "query": query}},
        }

    def _caller(self) -> Document:
        arguments = {"type": "object", "additionalProperties": True}
        return {
            "name": self.caller,
            "description": f"Run a tool of the index, with the parameters that {self.finder} gave.",
            "parameters": {
                "type": "object",
                "properties": {"name": {"type": "string"}, "arguments": arguments},
                "required": ["name", "arguments"],
            },
        }

    def _index(self) -> str:
        descriptions = {n: str(self.functions[n].get("description") or "") for n in self.deferred}
        for words in range(_SUMMARY_WORDS, 2, -1):
            entries = (f"{name}: {_summary(text, words)}" for name, text in descriptions.items())
            if len(index := "; ".join(e.rstrip(": ") for e in entries)) <= _INDEX_CHARACTERS:
                return index
        return ", ".join(self.deferred)


def _plain(function: Document) -> Document:
    return {key: function[key] for key in ("name", "description", "parameters") if key in function}


def _summary(description: str, words: int) -> str:
    clause = re.split(r"[.;:](?:\s|$)|\n| \(|。", description.strip()[:200], maxsplit=1)[0]
    return re.sub(_TRAILING_WORDS, "", " ".join(clause.split()[:words])[: 10 * words])
