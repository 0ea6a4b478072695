"""Run a scan's workers on the OpenMP threads of the process, where torch has brought some.

They wake within microseconds, and after each of torch's operations they spin on the very cores
that threads of our own would need. This makes a small network's update a third quicker.
"""

import ctypes
import multiprocessing
import os
from collections.abc import Callable
from functools import cache

import numpy as np

from ratesim.backends import IMPORTED_BY
from ratesim.backends.cpu.runtime.cache import callable_at, compile_source, operator_address
from ratesim.backends.cpu.runtime.primitives import RUN_SIZE, THREAD, THREADS
from ratesim.backends.cpu.runtime.table import aligned_zeros

_SOURCE = """\
from ratesim.backends.cpu.operators.scans import work_on_tiles
from ratesim.backends.cpu.runtime.primitives import thread_entry


@thread_entry
def main(jobs):
    work_on_tiles(jobs)
"""


def pool() -> Callable[[np.ndarray, int], None] | None:
    """A function of `work_on_tiles`' table and a thread count. A fork's copy of a pool is dead."""
    return _pool() if os.getpid() == IMPORTED_BY else None


def in_team(
    operator: Callable[..., None], dtype: np.dtype, arguments: np.ndarray, threads: int
) -> Callable[[], None]:
    """A function that runs an operator that has no barriers, in a team if there is a pool."""
    address, runs = (
        operator_address(operator, dtype),
        aligned_zeros((threads + 1, RUN_SIZE), np.int64),
    )
    runs[:-1, THREAD], runs[:, THREADS] = range(threads), 1
    listed = [
        n
        for thread in range(threads)
        for n in (thread, arguments.ctypes.data, runs[thread].ctypes.data)
    ]
    jobs, alone = np.array([0, 0, address, True, 5 + len(listed), *listed]), callable_at(address)

    def call() -> None:
        if threads > 1 and (start := pool()):
            start(jobs, threads)
        else:
            alone(arguments.ctypes.data, runs[-1].ctypes.data)

    return call


@cache
def _pool() -> Callable[[np.ndarray, int], None] | None:
    is_fork = multiprocessing.parent_process() and multiprocessing.get_start_method() == "fork"
    if os.name != "posix" or is_fork or not hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        return None
    start, work = process.GOMP_parallel, compile_source(_SOURCE).address
    start.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    queries = process.omp_get_thread_num, process.omp_get_num_threads
    addresses = [ctypes.cast(query, ctypes.c_void_p).value for query in queries]

    def run(jobs: np.ndarray, threads: int) -> None:
        jobs[:2] = addresses
        start(work, jobs.ctypes.data, threads, 0)

    return run
