"""One engine process's life: its environment, its log and its end."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Self

from eke.engine import logs
from eke.engine.tether import Tether
from eke.errors import EngineError, EngineTimeout
from eke.files import data_dir

# These would change a run behind the back of its Settings.
_WITHHELD = ("LLAMA_ARG_", "LLAMA_LOG_", "LLAMA_API_KEY", "GGML_BACKEND_PATH", "EKE_FA_")


class Process:
    """A running program whose whole output goes to a log file of its own."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self.log_path = data_dir("logs") / f"{stamp}.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_WITHHELD)}
        words = [*(f"{key}={value}" for key, value in env.items()), *argv]
        with self.log_path.open("ab", buffering=0) as log:
            self._log_start = log.write(os.fsencode(f"$ {shlex.join(words)}\n"))
            tether = Tether()
            try:
                self._child = tether.start(
                    list(argv),
                    env={**inherited, **env},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            except OSError as error:
                tether.cut()
                raise EngineError(
                    f"Cannot run {argv[0]} ({error.strerror}). Use a build for this system."
                ) from error
        self._tether: Tether | None = tether

    @property
    def pid(self) -> int:
        return self._child.pid

    def log(self) -> str:
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def ended(self, within: float = 0) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(within)
        return self._child.returncode is not None

    def failure(self, doing: str) -> EngineError:
        """The error to raise once the process has ended unasked."""
        return EngineError(
            f"llama.cpp {describe_exit(self._child.returncode)} {doing}: "
            f"{logs.cause(self.log())}. Its log is {self.log_path}"
        )

    def overdue(self, doing: str, seconds: float) -> EngineTimeout:
        """Kills the process, and returns the error to raise."""
        self.stop(grace=0)
        return EngineTimeout(
            f"llama.cpp was stopped after {seconds:.0f} s {doing}. Its log is {self.log_path}"
        )

    def stop(self, grace: float = 5) -> None:
        """Asks, waits, then kills the process and all that it started."""
        tether, self._tether = self._tether, None
        if tether is None:
            return
        try:
            if grace and not self.ended():
                tether.ask_to_stop()
                self.ended(grace)
        finally:
            tether.cut()
            self._child.kill()
            self._child.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        self.stop(grace=0 if failed else 5)


def run(argv: Sequence[str], env: Mapping[str, str], doing: str, limit: float = 120) -> Process:
    """Runs a short command to its end, whatever its exit status."""
    with Process(argv, env) as process:
        if not process.ended(limit):
            raise process.overdue(doing, limit)
    return process


def describe_exit(code: int) -> str:
    if code < 0:
        with contextlib.suppress(ValueError):
            return f"died of {signal.Signals(-code).name}"
    return f"exited with {code:#x}" if code > 0xFFFF else f"exited with status {code}"
