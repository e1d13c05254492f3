"""Times one reply, so that speculation gains nothing from text that no person would get."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from eke.engine.client.server import Completion

LOOP = 8  # tokens that must recur in a row


@dataclass(frozen=True)
class Work:
    prompted: int
    prompt_seconds: float
    steps: int  # the decode steps that count
    step_seconds: float
    drafted: int
    accepted: int


def looped_tokens(prompt: Sequence[int], reply: Sequence[int]) -> int:
    """Counts the tokens in passages that the reply has more than once and more than the prompt."""

    def runs(tokens: Sequence[int]) -> list[tuple[int, ...]]:
        return [tuple(tokens[i : i + LOOP]) for i in range(len(tokens) - LOOP + 1)]

    in_prompt, in_reply = Counter(runs(prompt)), Counter[tuple[int, ...]]()
    looped: set[int] = set()
    for start, run in enumerate(runs(reply)):
        in_reply[run] += 1
        if in_reply[run] > max(1, in_prompt[run]):
            looped.update(range(start, start + LOOP))
    return len(looped)


def work_of(prompt: Sequence[int], cached: int, reply: Completion) -> Work:
    """Leaves accepted drafts inside a loop out of the count of steps, but keeps their time."""
    timings, steps = reply.document["timings"], reply.generated - 1
    drafted, accepted = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
    looped = min(accepted, looped_tokens(prompt, reply.document["tokens"])) if accepted else 0
    return Work(
        len(prompt) - cached,
        reply.prompt_seconds,
        max(1, steps - looped),
        reply.generate_seconds,
        drafted - looped,
        accepted - looped,
    )
