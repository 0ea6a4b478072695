"""One writer at a time, on any file system."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ratesim.errors import RatesimError

BEAT_SECONDS = 0.5
_MISSED_BEATS = 20  # after which a holder is taken for dead


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keep other runs from writing the same file. The lock of a killed one does not last."""
    lock = path.with_name(f"{path.name}.lock")
    try:
        with ExitStack() as attempt:
            _acquire(lock, attempt)
            held = attempt.pop_all()
    except BlockingIOError:
        raise RatesimError(
            f"Another run is writing '{path}'. Wait for it, or choose another path."
        ) from None
    except OSError as error:
        raise RatesimError(f"Cannot write beside '{path}': {error}.") from error
    try:
        with held:
            yield
    finally:
        with suppress(OSError):
            lock.unlink()


def _acquire(lock: Path, held: ExitStack) -> None:
    try:
        file, is_new = held.enter_context(lock.open("xb")), True
    except FileExistsError:
        file, is_new = held.enter_context(lock.open("ab")), False
    try:
        import fcntl

        return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        if isinstance(error, BlockingIOError):
            raise
    # NFS and Lustre may have no locks. There a holder keeps changing the file, to show it is alive.
    seen, released = lock.read_bytes(), threading.Event()
    for _ in range(0 if is_new else _MISSED_BEATS):
        time.sleep(BEAT_SECONDS)
        if lock.read_bytes() != seen:
            raise BlockingIOError

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            with suppress(OSError):
                lock.write_text(str(time.time()))

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    held.callback(heart.join)
    held.callback(released.set)
