"""Reads a user's own prompts, and what their replies must show."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from eke.errors import BadInput, first_line
from eke.texts import read_text

MAX_CASES = 64
_STRUCTURED = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class ExpectedCall(_Strict):
    name: str
    arguments: dict[str, Any] = {}  # the call may have others too
    result: Any = "ok"  # what the tool is said to answer

    def __repr_name__(self) -> str:
        return "Call"  # the released name, which is part of a hash in the history


class Case(_Strict):
    name: str = ""
    prompt: str = ""
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    expect: list[str] = []  # patterns that the reply must have
    reject: list[str] = []
    tool_calls: list[ExpectedCall] = []  # in this order
    max_tokens: int = Field(512, ge=1, le=1 << 16)

    @field_validator("expect", "reject", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return value if isinstance(value, list) else [value]

    @field_validator("expect", "reject")
    @classmethod
    def _compiled(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            if not pattern:
                raise ValueError("an empty pattern matches every reply")
            try:
                re.compile(pattern)
            except (re.error, OverflowError) as error:
                raise ValueError(f"{pattern!r} is not a regular expression ({error})") from error
        return patterns

    @field_validator("tool_calls", mode="before")
    @classmethod
    def _named(cls, value: object) -> object:
        calls = value if isinstance(value, list) else [value]
        return [{"name": call} if isinstance(call, str) else call for call in calls]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.prompt.strip() and not self.messages:
            raise ValueError("it has no prompt or messages")
        if not all(isinstance(message.get("role"), str) for message in self.messages):
            raise ValueError("a message has no role")
        offered = {_tool_name(tool) for tool in self.tools}
        if missing := [call.name for call in self.tool_calls if call.name not in offered]:
            raise ValueError(f"{missing[0]!r} is not among its tools")
        return self

    @property
    def conversation(self) -> list[dict[str, Any]]:
        last = [{"role": "user", "content": self.prompt}] if self.prompt else []
        return [*self.messages, *last]

    def request(self) -> dict[str, Any]:
        return {"messages": self.conversation} | ({"tools": self.tools} if self.tools else {})


def _tool_name(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool is not like {"type": "function", "function": {"name": ...}}')
    return str(function["name"])


def read_prompts(path: Path | str) -> tuple[Case, ...]:
    """Reads a file of cases, or any other text file as one prompt."""
    text = read_text(path)
    structured = Path(path).suffix.lower() in _STRUCTURED
    return _cases(path, _entries(path, text) if structured else [text])


def read_checks(path: Path | str) -> tuple[Case, ...]:
    cases = _cases(path, _entries(path, read_text(path)))
    for number, case in enumerate(cases, 1):
        if not (case.expect or case.reject or case.tool_calls):
            raise BadInput(f"{path}, case {number}, checks nothing. Give expect or tool_calls.")
    return cases


class _Loader(yaml.SafeLoader):
    """Keeps `yes`, `no`, dates and times as the text that they are, and expands no aliases."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        node = super().compose_node(parent, index)
        self.sizes = getattr(self, "sizes", {})
        parts = node.value if node and isinstance(node.value, list) else []
        flat = [p for part in parts for p in (part if isinstance(part, tuple) else [part])]
        self.sizes[id(node)] = 1 + sum(self.sizes.get(id(part), 1 << 20) for part in flat)
        if self.sizes[id(node)] > 1 << 18:
            raise yaml.YAMLError("its aliases make it too large")
        if isinstance(node, yaml.ScalarNode) and not _LITERAL.fullmatch(node.value):
            node.tag = node.tag if node.value == "<<" else "tag:yaml.org,2002:str"
        return node


_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d{0,17})(\.\d*[1-9])?")


def _entries(path: Path | str, text: str) -> list[Any]:
    """Parses JSON, JSON lines or YAML."""
    try:
        if text.lstrip()[:1] in ("[", "{") and Path(path).suffix.lower() not in (".yaml", ".yml"):
            documents = list(_json_values(text))
        else:
            documents = [found for found in yaml.load_all(text, _Loader) if found]
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno},"
        raise BadInput(f"{place} is not JSON ({error.msg}). Fix it.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}," if mark else str(path)
        problem = getattr(error, "problem", None) or first_line(error)
        raise BadInput(f"{place} is not YAML or JSON ({problem}). Fix it.") from error
    return [entry for d in documents for entry in (d if isinstance(d, list) else [d])]


def _json_values(text: str) -> Iterator[Any]:
    decoder, start = json.JSONDecoder(), 0
    while found := re.compile(r"\S").search(text, start):
        value, start = decoder.raw_decode(text, found.start())
        yield value


def _cases(path: Path | str, entries: list[Any]) -> tuple[Case, ...]:
    if not 1 <= len(entries) <= MAX_CASES:
        raise BadInput(f"{path} holds {len(entries)} cases. Give 1 to {MAX_CASES}.")
    cases = []
    for number, entry in enumerate(entries, 1):
        fields = {"prompt": entry} if isinstance(entry, str) else entry
        try:
            cases.append(Case.model_validate(fields))
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            said = problem["msg"].removeprefix("Value error, ")
            advice = f"A case takes {', '.join(Case.model_fields)}."
            raise BadInput(f"{path}, case {number}: {where}{said}. {advice}") from error
    return tuple(cases)
