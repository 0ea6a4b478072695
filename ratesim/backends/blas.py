"""Hold BLAS to one thread. The limit is the whole process's, so runs that overlap share it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
_before: list[list[int]] = []  # the threads that each holder found; the last restores the first's


@cache
def _pools() -> Any:
    import scipy.linalg.cython_blas  # noqa: F401  (loads the BLAS that compiled kernels call)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _set_threads(counts: list[int]) -> None:
    for pool, count in zip(_pools().lib_controllers, counts, strict=True):
        pool.set_num_threads(count)
    with _pools().limit():  # until such a block ends, threadpoolctl ignores other threads
        pass


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with _lock:
        _before.append([pool.num_threads for pool in _pools().lib_controllers])
        _set_threads([1] * len(_before[-1]))
    try:
        yield
    finally:
        with _lock:
            _set_threads(_before.pop())
