"""Let Ctrl-C and a scheduler's SIGTERM stop a training only where its state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


def _terminate(number: int, frame: Any) -> None:
    raise SystemExit(128 + number)  # by default the process would end with nothing saved


class Signals:
    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._waiting: list[int] | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A signal that arrives in this block acts at its end."""
        waiting = self._waiting = []
        try:
            yield
        finally:
            self._waiting = None
        for number in waiting:
            self._receive(number, None)

    def _receive(self, number: int, frame: Any) -> None:
        if self._waiting is not None:
            self._waiting.append(number)
        else:
            handler = self._previous[number]
            (handler if callable(handler) else _terminate)(number, frame)
