"""What runs on a Dask worker."""

import asyncio
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ratesim.backends import thread_limit
from ratesim.backends.blas import one_blas_thread
from ratesim.errors import RatesimError
from ratesim.storage.version import __version__
from ratesim.sweeping.experiment import Experiment
from ratesim.sweeping.table import Results


def run_part(experiment: Experiment, start: int, stop: int, version: str) -> Results:
    """Dask runs one task for each core, so each gets one thread."""
    if version != __version__:
        raise RatesimError(f"A worker has ratesim {__version__}, but this process has {version}.")
    if experiment.backend == "torch" or "torch" in sys.modules:
        import torch

        torch.set_num_threads(1)  # for good, since the worker's other tasks share it
    if gpus := count_gpus(experiment.device):
        from distributed import get_worker

        torch.cuda.set_device(own_gpu(get_worker().name, gpus))
    token = thread_limit.set(1)
    try:
        with one_blas_thread():
            return experiment.run(range(start, stop))
    finally:
        thread_limit.reset(token)


def count_gpus(device: Any) -> int:
    """Those that workers divide among themselves. "cuda:1" names one for all."""
    if str(device) != "cuda":
        return 0
    import torch

    return torch.cuda.device_count()


def own_gpu(worker: Any, gpus: int) -> int:
    """Dask's clusters end a worker's name with its number."""
    return int((re.findall(r"\d+", str(worker)) or [0])[-1]) % gpus


@contextmanager
def limits_restored() -> Iterator[None]:
    """For the caller, whose own process may hold the workers."""
    with one_blas_thread(), ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield


def serve(scheduler: str, folder: str, name: str) -> None:
    """Be a worker of this machine's own cluster, until the process that started it is gone."""
    from distributed import Worker

    # On Windows, loading a library hangs while a thread waits on standard input itself.
    parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def leave_with_parent() -> None:
        os.read(parent, 1)
        os._exit(0)

    async def work() -> None:
        options = {"nthreads": 1, "memory_limit": 0, "local_directory": folder, "name": name}
        async with Worker(scheduler, host="127.0.0.1", dashboard=False, **options) as worker:  # type: ignore[arg-type]
            await worker.finished()

    threading.Thread(target=leave_with_parent, daemon=True).start()
    asyncio.run(work())
