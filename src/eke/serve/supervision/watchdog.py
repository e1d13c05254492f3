"""Tells a hang from a long prefill. The engine's /health cannot, since it answers during both."""

import time
from collections.abc import Callable
from typing import Any

from eke.engine.client.server import TIME_LIMIT

_BUSY = 0.03  # of one core
_MOVING = 100_000  # bytes a second, as when it writes a snapshot or pages weights in
_SLOWER = 10  # a deep context alone can make a batch this many times slower than any before


class Watchdog:
    """`batch` is how many tokens the engine computes between two signs of progress.

    With `on_cpu` the engine cannot be waiting for a GPU, so an idle CPU alone means a hang.
    """

    def __init__(
        self, after: float, batch: int, on_cpu: bool, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.hang_after, self.batch, self.on_cpu, self._clock = after, batch, on_cpu, clock
        self._progressed = self._worked = self._looked = clock()
        self._activity, self._token_seconds, self._longest = (0.0, 0), 0.0, 0.0
        self._slots: object = None
        self.blind = False  # whether the engine shows no progress before a reply

    @property
    def silence(self) -> float:
        return self._clock() - self._progressed

    def progressed(self) -> None:
        self._longest = max(self._longest, self.silence)
        self.reset()

    def reset(self) -> None:
        """Counts silence from now on. Time in which the engine had no request is not a hang."""
        self._progressed = self._worked = self._clock()

    def saw_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= 16:
            self._token_seconds = max(self._token_seconds, seconds / tokens)

    def saw_slots(self, slots: list[dict[str, Any]]) -> None:
        """Older builds answer /slots only between batches. Newer ones answer during one, and count
        the tokens done."""
        busy = [slot for slot in slots if slot.get("is_processing")]
        counts = [(s.get("id_task"), s.get("n_prompt_tokens"), s.get("next_token")) for s in busy]
        if counts != self._slots or not any("n_prompt_tokens" in slot for slot in busy):
            self.progressed()
        self._slots = counts

    def verdict(self, seconds: float, moved: int) -> str | None:
        """Says why the engine counts as hung, or returns None. It takes the process's activity."""
        now = self._clock()
        if seconds - self._activity[0] > _BUSY * (now - self._looked):
            self._worked = now
        if moved - self._activity[1] > _MOVING * (now - self._looked):
            self.progressed()
        self._activity, self._looked = (seconds, moved), now
        if self.on_cpu and now - self._worked > self.hang_after:
            return f"it had a request and did no work for {now - self._worked:.0f} s"
        usual = _SLOWER * self.batch * self._token_seconds or TIME_LIMIT
        if self.silence > max(5 * self.hang_after, usual, 4 * self._longest) and not self.blind:
            return f"it finished no batch in {self.silence:.0f} s"
        return None
