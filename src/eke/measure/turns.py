"""Times turns at depth under changing settings, with one server at a time."""

import contextlib
import time
from pathlib import Path
from typing import Literal

from eke.engine import Engine, Server, snapshots
from eke.engine.server import TIME_LIMIT, Refused
from eke.errors import EkeError, EngineError, EngineTimeout
from eke.measure.requests import WARM_UP_TOKENS, extend, filler, warm_up
from eke.measure.values import Measurement, Trial, Workload
from eke.model import Model
from eke.settings import Settings

_FILL_STEP = 512


class TurnTimer:
    """Prefills the depth once for each cache layout, and restores that snapshot for every trial.

    Rivals never run side by side: one model may fill the card, and --fit would shrink the second.
    `deadline` is a time.monotonic() after which nothing runs.
    """

    def __init__(
        self, engine: Engine, model: Model, workload: Workload, folder: Path, deadline: float
    ) -> None:
        self.engine, self.model, self.workload = engine, model, workload
        self.folder, self.deadline = folder, deadline
        self._server: Server | None = None
        self._tokens: list[int] = []
        self._snapshots: dict[tuple[str, str], list[str]] = {}

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def serve(self, settings: Settings) -> Server:
        """A warm server with these settings: the running one, if it has them."""
        if self._server and self._server.settings == settings:
            return self._server
        self.close()
        self._server = server = Server(
            self.engine, self.model, settings, snapshots=self.folder, limit=self._limit()
        )
        if not self._tokens:
            count = max(self.workload.depth + self.workload.prompt, WARM_UP_TOKENS)
            self._tokens = filler(server, count)
        warm_up(server, self._tokens, self._limit())
        report = server.kernel_report()
        if settings.attention == "eke" and not report.ran:
            raise EngineError(report.why_idle)
        return server

    def trial(self, settings: Settings, patience: float | None = None) -> Trial:
        """One turn, given up as too slow after `patience` seconds. Failures are results."""
        depth, timed = self.workload.depth, False
        try:
            server = self.serve(settings)
            timed = patience is not None
            self._reach_depth(server, patience)
            prompt = self._tokens[: depth + self.workload.prompt]
            reply = extend(server, prompt, depth, self.workload.generate, self._limit(patience))
        except EkeError as error:
            log = str(self._server.process.log_path) if self._server else None
            status: Literal["too slow", "failed", "out of time"] = "failed"
            detail = str(error)
            if isinstance(error, EngineTimeout) and self.remaining() < 0.1:
                status, detail = "out of time", "the budget ran out"
            elif isinstance(error, EngineTimeout) and timed:
                status, detail = "too slow", f"its turn would take over {patience:.1f} s"
            self.close()
            return Trial(settings, status, None, detail, log)
        taken = Measurement(self.workload, reply.prompt_seconds, reply.generate_seconds)
        return Trial(settings, "ok", taken, log=str(server.process.log_path))

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()

    def _limit(self, patience: float | None = None) -> float:
        return min(patience or TIME_LIMIT, self.remaining())

    def _reach_depth(self, server: Server, patience: float | None) -> None:
        if not self.workload.depth:
            return
        types = (server.settings.cache_k or "f16", server.settings.cache_v or "f16")
        names = self._snapshots.setdefault(types, [])
        for name in names:
            # Flash attention changes the layout too, and only the engine knows what "auto" became.
            with contextlib.suppress(Refused):
                return snapshots.restore(server, name, self._tokens[0], self._limit())
        self._fill(server, patience)
        name = f"{'-'.join(types)}-{len(names)}"
        with contextlib.suppress(Refused):  # as on a full disk; the next trial prefills again
            snapshots.save(server, name, self._limit())
            names.append(name)
            # So that this trial starts just as the later ones do.
            snapshots.restore(server, name, self._tokens[0], self._limit())

    def _fill(self, server: Server, patience: float | None) -> None:
        """Prefill only slows with depth, so one step that is too slow already loses the turn."""
        depth, prompt = self.workload.depth, self.workload.prompt
        step = max(prompt, _FILL_STEP)
        for done in range(0, depth, step):
            limit = self._limit(patience and patience * step / prompt)
            extend(server, self._tokens[: min(done + step, depth)], done, 0, limit)
