"""Defines a workload, its measurement and a trial."""

from dataclasses import dataclass
from typing import Literal

from eke.hardware.telemetry import State
from eke.settings import Settings, check_range

MAX_TOKENS = 1 << 24


@dataclass(frozen=True)
class Workload:
    """A turn is `prompt` new tokens after `depth` cached ones, then `generate` decode steps."""

    depth: int = 4096
    prompt: int = 512
    generate: int = 128
    kind: str = "chat"  # which text and requests fill it: a key of WORKLOADS, or "prompts"
    cold: float = 0  # the share of turns that find nothing in the cache

    def __post_init__(self) -> None:
        check_range("depth", self.depth, 0, MAX_TOKENS)
        check_range("prompt tokens", self.prompt, 1, MAX_TOKENS)
        check_range("generated tokens", self.generate, 1, MAX_TOKENS)
        check_range("the share of cold turns", self.cold, 0, 1)

    @property
    def cells(self) -> int:
        """Returns the context that it needs. llama-server stops two tokens short of a full one."""
        return self.depth + self.prompt + self.generate + 2


WORKLOADS = {
    "chat": Workload(4096, 64, 256),
    "agent": Workload(16384, 1024, 128, "agent", cold=0.05),
    "document": Workload(8192, 1024, 256, "document", cold=1),
    "edit": Workload(4096, 512, 384, "edit"),
}


@dataclass(frozen=True)
class Measurement:
    """Holds the seconds that llama-server reports, for token counts that eke has checked."""

    workload: Workload
    t_pp: float
    t_tg: float
    empty_pp: float | None = None  # tokens a second with an empty cache, where that was timed too
    empty_tg: float | None = None
    drafted: int = 0  # by speculation, outside any loop in the reply
    accepted: int = 0

    @property
    def speed_pp(self) -> float:
        return self.workload.prompt / self.t_pp

    @property
    def speed_tg(self) -> float:
        return self.workload.generate / self.t_tg

    @property
    def turn_seconds(self) -> float:
        return self.t_pp + self.t_tg

    @property
    def cold_seconds(self) -> float | None:
        """Estimates the first token's time with no cache, if a token's cost grows linearly."""
        if not self.workload.depth:
            return self.t_pp
        if self.empty_pp is None:
            return None
        return self.t_pp + self.workload.depth * (1 / self.empty_pp + 1 / self.speed_pp) / 2

    @property
    def wait_seconds(self) -> float:
        """This is the score: the mean wait for a whole reply, over warm and cold turns."""
        missed = (self.cold_seconds or self.t_pp) - self.t_pp
        return self.turn_seconds + self.workload.cold * missed

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None


@dataclass(frozen=True)
class Trial:
    """A trial is one attempt at a turn. Only the status "ok" has a measurement."""

    settings: Settings
    status: Literal["ok", "too slow", "failed", "out of time"]
    measurement: Measurement | None = None
    detail: str = ""
    log: str | None = None  # the path of the engine's log
    out_of_memory: bool = False
    fill: tuple[tuple[int, float], ...] = ()  # if it prefilled the depth: each step's end and time
    state: State | None = None

    @property
    def fill_seconds(self) -> float:
        return sum(seconds for _, seconds in self.fill)

    @property
    def turn_seconds(self) -> float:
        assert self.measurement
        return self.measurement.turn_seconds
