"""What is measured, and what comes of it."""

from dataclasses import dataclass
from typing import Literal

from eke.settings import Settings, check_range

MAX_TOKENS = 1 << 24


@dataclass(frozen=True)
class Workload:
    """One turn: `prompt` new tokens after `depth` cached ones, then `generate` decode steps."""

    depth: int = 4096
    prompt: int = 512
    generate: int = 128

    def __post_init__(self) -> None:
        check_range("depth", self.depth, 0, MAX_TOKENS)
        check_range("prompt tokens", self.prompt, 1, MAX_TOKENS)
        check_range("generated tokens", self.generate, 1, MAX_TOKENS)

    @property
    def cells(self) -> int:
        """The context that it needs. llama-server stops two tokens short of a full one."""
        return self.depth + self.prompt + self.generate + 2


@dataclass(frozen=True)
class Measurement:
    """Times in seconds as llama-server reports them, for token counts that eke has checked."""

    workload: Workload
    t_pp: float
    t_tg: float

    @property
    def speed_pp(self) -> float:
        return self.workload.prompt / self.t_pp

    @property
    def speed_tg(self) -> float:
        return self.workload.generate / self.t_tg

    @property
    def turn_seconds(self) -> float:
        return self.t_pp + self.t_tg


@dataclass(frozen=True)
class Trial:
    """One attempt at a turn. Only the status "ok" has a measurement."""

    settings: Settings
    status: Literal["ok", "too slow", "failed", "out of time"]
    measurement: Measurement | None = None
    detail: str = ""
    log: str | None = None  # the path of the engine's log

    @property
    def turn_seconds(self) -> float:
        assert self.measurement
        return self.measurement.turn_seconds
