"""The tokens of a workload: one opening for the cache, and new turns to follow it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from eke.engine.client.server import Refused, Server
from eke.errors import BadInput, EngineError
from eke.measure import corpus
from eke.measure.cases import Case
from eke.measure.values import Workload

_MARK = "EKEMARKEKE"
_REQUESTS = {
    "chat": (
        "Explain that last part to someone who has never programmed, with an everyday example.",
        "What could go wrong here in practice? Tell me at length, in your own words.",
        "I did not follow this. Go through it slowly, and then suggest three exercises.",
        "Why might the designers have chosen this? Weigh it against the alternatives.",
    ),
    "agent": (
        "That was the tool's output. Say what you have learned, and plan your next five steps.",
        "Find the likeliest bug in that output, explain it, and write a test that shows it.",
        "Decide which file to open next, give your reasons, and list the commands to run.",
    ),
    "document": (
        "Summarise the text above in several paragraphs.",
        "List the main rules that the text above lays down, with the reason for each.",
        "Write a review of the text above: what it covers, and what it leaves unclear.",
    ),
    "edit": (
        "Write the last block of code again in full, adding a comment to each function.",
        "Write the last block of code again in full, with type hints added.",
        "Write the last block of code again in full, renaming one badly named variable.",
    ),
}


class Script(Protocol):
    workload: Workload
    opening: list[int]

    def turns(self, server: Server, number: int) -> list[list[int]]:
        """What follows the opening in each request of this round."""

    def repeats(self, number: int, earlier: Sequence[int]) -> bool:
        """Whether a server that has had the `earlier` rounds would know this one's text."""


def text_tokens(server: Server, kind: str, count: int, start: float = 0) -> list[int]:
    """`count` tokens of the kind's text, from the share `start` of the way through it."""
    blocks = corpus.code() if kind in ("agent", "edit") else corpus.prose()
    first = int(start * len(blocks))
    source = itertools.chain(blocks[first:], _more_text())
    tokens: list[int] = []
    while len(tokens) < count:
        wanted = min(1 + (count - len(tokens)) // 50, 500)
        more = server.tokenize("\n\n".join(itertools.islice(source, wanted)) + "\n\n")
        if not more:
            raise EngineError("This model's tokenizer gives no tokens. Use a text model.")
        tokens += more
    return tokens[:count]


def _more_text() -> Iterator[str]:
    yield from itertools.cycle(reversed(corpus.code()))


def _templated(server: Server, request: dict[str, Any]) -> str:
    return str(server.post("/apply-template", request)["prompt"])


def _common(prompts: Sequence[Sequence[int]]) -> int:
    """How many tokens they all begin with."""
    columns = zip(*prompts, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


class BuiltIn:
    """A long message of real text. Each round ends it with another passage and another request."""

    def __init__(self, server: Server, workload: Workload) -> None:
        self.workload = workload
        try:
            framed = _templated(server, {"messages": [{"role": "user", "content": _MARK}]})
        except Refused:
            framed = _MARK
        head, _, self._tail = framed.partition(_MARK)
        start = server.tokenize(head, first=True)
        self.opening = (start + text_tokens(server, workload.kind, workload.depth))[
            : workload.depth
        ]
        self._rest_of_start = start[workload.depth :]

    def turns(self, server: Server, number: int) -> list[list[int]]:
        kind, size = self.workload.kind, self.workload.prompt
        requests = _REQUESTS.get(kind, _REQUESTS["chat"])
        end = server.tokenize(f"\n\n{requests[number % len(requests)]}{self._tail}")
        # Steps of the golden ratio keep passages apart, in the half that the opening reaches last.
        start = 0.5 + 0.45 * (number * 0.6180339887 % 1)
        room = max(0, size - len(end) - len(self._rest_of_start))
        return [(self._rest_of_start + text_tokens(server, kind, room, start) + end)[-size:]]

    def repeats(self, number: int, earlier: Sequence[int]) -> bool:
        return number in earlier


class Own:
    """The user's prompts, all of them in every round. What they share is the opening.

    Text goes in front of the first message until the opening is `depth` long.
    """

    def __init__(self, server: Server, cases: Sequence[Case], asked: Workload) -> None:
        try:
            wholes = [self._tokens(server, case, "", []) for case in cases]
            shared = self._shared(server, cases, wholes)
            if asked.depth > shared:
                padding = text_tokens(server, "chat", asked.depth - shared)
                wholes = [self._tokens(server, case, _MARK, padding) for case in cases]
                shared = min(asked.depth, _common(wholes), min(map(len, wholes)) - 1)
        except Refused as error:
            raise BadInput(f"The chat template refuses your prompts: {error}") from error
        self.opening = wholes[0][:shared]
        self._turns = [whole[shared:] for whole in wholes]
        mean = round(sum(map(len, self._turns)) / len(wholes))
        self.workload = Workload(shared, mean, asked.generate, "prompts", asked.cold)
        self.longest = max(map(len, wholes))

    @staticmethod
    def _tokens(server: Server, case: Case, mark: str, padding: list[int]) -> list[int]:
        request = case.request()
        first, *others = request["messages"]
        if mark:
            marked = first | {"content": mark + str(first.get("content") or "")}
            request |= {"messages": [marked, *others]}
        head, _, rest = _templated(server, request).partition(_MARK)
        return server.tokenize(head, first=True) + padding + server.tokenize(rest)

    def _shared(self, server: Server, cases: Sequence[Case], wholes: list[list[int]]) -> int:
        """The tokens that they all begin with, up to where a last message's own words start."""
        request = cases[0].request()
        *before, last = request["messages"]
        other = request | {"messages": [*before, last | {"content": _MARK}]}
        unlike = server.tokenize(_templated(server, other), first=True)
        return min(_common([*wholes, unlike]), min(map(len, wholes)) - 1)

    def turns(self, server: Server, number: int) -> list[list[int]]:
        return self._turns

    def repeats(self, number: int, earlier: Sequence[int]) -> bool:
        return bool(earlier)
