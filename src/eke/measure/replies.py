"""Times one reply, so that speculation gains nothing from text that no person would get."""

from collections.abc import Sequence
from dataclasses import dataclass

from eke.engine.client.server import Completion

LOOP = 8  # tokens that must recur in a row


@dataclass(frozen=True)
class Work:
    prompted: int
    prompt_seconds: float
    steps: int  # that count
    step_seconds: float
    drafted: int
    accepted: int


def looped_tokens(prompt: Sequence[int], reply: Sequence[int]) -> int:
    """Those that the reply says a second time. Copying from the prompt is work, as often as the
    prompt has the passage."""

    def runs(tokens: Sequence[int]) -> list[tuple[int, ...]]:
        return [tuple(tokens[i : i + LOOP]) for i in range(len(tokens) - LOOP + 1)]

    allowed = dict.fromkeys(runs(reply), 0)
    for run in runs(prompt):
        if run in allowed:
            allowed[run] += 1
    allowed = {run: max(1, count) for run, count in allowed.items()}
    looped: set[int] = set()
    for start, run in enumerate(runs(reply)):
        allowed[run] -= 1
        if allowed[run] < 0:
            looped.update(range(start, start + LOOP))
    return len(looped)


def work_of(prompt: Sequence[int], cached: int, reply: Completion) -> Work:
    """Accepted drafts count for nothing as far as the reply loops, though their time stays in."""
    timings, steps = reply.document["timings"], reply.generated - 1
    drafted, accepted = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
    void = min(accepted, looped_tokens(prompt, reply.document["tokens"])) if accepted else 0
    return Work(
        len(prompt) - cached,
        reply.prompt_seconds,
        max(1, steps - void),
        reply.generate_seconds,
        drafted - void,
        accepted - void,
    )
