"""Lets Ctrl-C through only where it cannot leave the search's records half written."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Self


class InterruptGate:
    """Inside its `with` block, Ctrl-C is held until the next `opened`, or else dropped."""

    def __init__(self) -> None:
        self._open = self._waiting = self._installed = False

    def __enter__(self) -> Self:
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._installed = usual and threading.current_thread() is threading.main_thread()
        if self._installed:
            signal.signal(signal.SIGINT, self._interrupted)
        return self

    def __exit__(self, *_: object) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._open = True
        try:
            if self._waiting:
                raise KeyboardInterrupt
            yield
        finally:
            self._open = self._waiting = False

    def _interrupted(self, *_: object) -> None:
        self._waiting = True
        if self._open:
            raise KeyboardInterrupt
