"""Let Ctrl-C and a scheduler's SIGTERM stop work only where its state is whole."""

import signal
import threading
from typing import Any, Self

# Windows has Ctrl-Break, and cannot catch another process's SIGTERM.
_STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)
]


class StopSignals:
    """A block in which Ctrl-C and SIGTERM wait, so that the work can be saved first.

    They are listed in `waiting`, and act at `deliver()` or at the end of the block. A second Ctrl-C
    acts at once, and so does any signal if `hold` is false. A signal that would have ended the
    process raises `SystemExit`, so that ``finally`` runs.
    """

    def __init__(self, hold: bool = True) -> None:
        self.waiting: list[int] = []
        self._hold = hold
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _STOPS:
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._previous[number] = handler
                    signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self.deliver()

    def deliver(self) -> None:
        """Pass the waiting signals on. If their handlers return, the work goes on."""
        waiting, self.waiting = self.waiting, []
        for number in dict.fromkeys(waiting):
            if not callable(handler := self._previous[number]):
                raise SystemExit(128 + number)
            handler(number, None)

    def _receive(self, number: int, frame: Any) -> None:
        self.waiting.append(number)
        if not self._hold or self.waiting.count(signal.SIGINT) > 1:
            self.deliver()
