"""Makes a workload's tokens: an opening that stays in the cache, and the turns that follow it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from eke.engine.client.prompts import common_prefix
from eke.engine.client.server import Refused, Server
from eke.errors import BadInput
from eke.measure import corpus
from eke.measure.cases import Case
from eke.measure.requests import gather_tokens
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


def text_tokens(server: Server, kind: str, count: int, start: float = 0) -> list[int]:
    """Returns `count` tokens of this kind's text, from the fraction `start` of the way in."""
    blocks = corpus.code() if kind in ("agent", "edit") else corpus.prose()
    source = itertools.chain(blocks[int(start * len(blocks)) :], _more_text())

    def passage(missing: int) -> str:
        return "\n\n".join(itertools.islice(source, min(1 + missing // 50, 500))) + "\n\n"

    return gather_tokens(server, count, passage)


def _more_text() -> Iterator[str]:
    yield from itertools.cycle(reversed(corpus.code()))


def _templated(server: Server, request: dict[str, Any]) -> str:
    return str(server.post("/apply-template", request)["prompt"])


def _shared_start(wholes: Sequence[list[int]], *others: list[int]) -> int:
    """Counts the tokens that they all begin with, leaving each of `wholes` at least one more."""
    shared = min(common_prefix(wholes[0], prompt) for prompt in (*wholes, *others))
    return min(shared, min(map(len, wholes)) - 1)


class BuiltInText:
    """Sends one long message of real text. Each round ends it with a new passage and request."""

    def __init__(self, server: Server, workload: Workload) -> None:
        self.workload = workload
        try:
            framed = _templated(server, {"messages": [{"role": "user", "content": _MARK}]})
        except Refused:
            framed = _MARK
        head, _, self._tail = framed.partition(_MARK)
        start = server.tokenize(head, first=True)
        text = text_tokens(server, workload.kind, workload.depth)
        self.opening = (start + text)[: workload.depth]
        self._rest_of_start = start[workload.depth :]

    def turns(self, server: Server, number: int) -> list[list[int]]:
        """Returns what follows the opening in each request of this round."""
        kind, size = self.workload.kind, self.workload.prompt
        requests = _REQUESTS.get(kind, _REQUESTS["chat"])
        end = server.tokenize(f"\n\n{requests[number % len(requests)]}{self._tail}")
        # Steps of the golden ratio keep passages apart, in the half that the opening reaches last.
        start = 0.5 + 0.45 * (number * 0.6180339887 % 1)
        room = max(0, size - len(end) - len(self._rest_of_start))
        return [(self._rest_of_start + text_tokens(server, kind, room, start) + end)[-size:]]

    def repeats(self, number: int, earlier: Sequence[int]) -> bool:
        """Tells whether a server that has had the `earlier` rounds would know this one's text."""
        return number in earlier


class UserPrompts:
    """Sends all of the user's prompts in every round. What they share is the opening.

    Text goes in front of the first message until the opening is `depth` long.
    """

    def __init__(self, server: Server, cases: Sequence[Case], asked: Workload) -> None:
        try:
            wholes = [self._tokens(server, case, "", []) for case in cases]
            # The opening ends before the text of a last message, even if there is only one.
            *before, last = (request := cases[0].request())["messages"]
            other = request | {"messages": [*before, last | {"content": _MARK}]}
            shared = _shared_start(wholes, server.tokenize(_templated(server, other), first=True))
            if asked.depth > shared:
                padding = text_tokens(server, "chat", asked.depth - shared)
                wholes = [self._tokens(server, case, _MARK, padding) for case in cases]
                shared = min(asked.depth, _shared_start(wholes))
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

    def turns(self, server: Server, number: int) -> list[list[int]]:
        return self._turns

    def repeats(self, number: int, earlier: Sequence[int]) -> bool:
        return bool(earlier)
