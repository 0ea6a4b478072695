"""Hand parts to Dask workers: a given client's, or this machine's own."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import uuid
import warnings
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import cloudpickle
import dask
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, LocalCluster, as_completed

from ratesim.errors import RatesimError
from ratesim.storage.version import __version__
from ratesim.sweeping.experiment import Experiment
from ratesim.sweeping.table import Results
from ratesim.sweeping.worker import limits_restored, run_part

_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "NUMBA")
_QUIET: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
_UNKNOWN_CORES = 256  # assumed of a cluster that has no workers yet
_CANNOT_START = 78  # a worker's exit status, after which another would do no better

# A fresh interpreter, where multiprocessing would run the user's script again in every worker.
_WORKER = f"""\
import json, logging, sys, traceback
sys.path[:] = json.loads(sys.argv[1])
try:
    import dask, distributed
    from ratesim.sweeping.worker import serve
    dask.config.set({_QUIET!r})
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    serve(*sys.argv[2:])
except Exception:
    traceback.print_exc()
    sys.exit({_CANNOT_START})
"""


def count_cores(client: Any, workers: int | None) -> int:
    if client is None:
        return workers or CPU_COUNT
    if not isinstance(client, Client):
        raise RatesimError(
            f"client must be a distributed.Client, as in Client(cluster), not {client!r}."
        )
    if client.status != "running" or client.asynchronous:
        raise RatesimError("The client must be open, and not asynchronous.")
    # A queue starts its workers late, so those that were asked for count too.
    threads, planned = list(client.nthreads().values()), len(getattr(client.cluster, "plan", ()))
    return max(sum(threads), planned * max(threads, default=1)) or _UNKNOWN_CORES


class _LocalWorker(threading.Thread):
    """One single-threaded worker process, which is replaced up to `lives` times."""

    def __init__(
        self, client: Client, scheduler: str, folder: str, lives: int, number: int
    ) -> None:
        super().__init__(daemon=True)
        paths = json.dumps([os.path.abspath(path) for path in sys.path])
        self._command = [sys.executable, "-P", "-c", _WORKER, paths, scheduler, folder]
        self._client, self.leave = client, threading.Event()
        self._lives, self._number, self.has_failed = lives, number, False

    def run(self) -> None:
        env = os.environ | {f"{library}_NUM_THREADS": "1" for library in _THREAD_VARIABLES}
        for life in range(self._lives):
            # The scheduler may still know the last one's name.
            command = [*self._command, f"{life}-{self._number}"]
            # In a session of its own, so that Ctrl-C reaches only the caller, which then stops it.
            group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # the same on Windows
            with subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                env=env,
                start_new_session=True,
                creationflags=group,
            ) as process:
                while process.poll() is None and not self.leave.wait(0.1):
                    pass
                process.kill()
            if self.leave.is_set():
                return
            if process.returncode == _CANNOT_START:
                break
        self.has_failed = True
        self._client.close()  # or the sweep would wait for ever


@contextmanager
def _local_client(count: int, parts: int) -> Iterator[Client]:
    with dask.config.set(_QUIET):
        cluster = LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            protocol="tcp",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # or it would take port 8787
            silence_logs=logging.CRITICAL,
        )
    with (
        cluster,
        tempfile.TemporaryDirectory(prefix="ratesim-", ignore_cleanup_errors=True) as folder,
        Client(cluster, set_as_default=False) as client,
    ):
        lives = 4 * parts + 10  # Dask gives a part up when it has been on four workers that died
        workers = [
            _LocalWorker(client, cluster.scheduler_address, folder, lives, n) for n in range(count)
        ]
        try:
            for worker in workers:
                worker.start()
            yield client
        except (Exception, CancelledError) as error:
            if any(worker.has_failed for worker in workers):
                raise RatesimError("A worker could not start, or kept dying. See above.") from error
            raise
        finally:
            for worker in workers:
                worker.leave.set()
            for worker in filter(threading.Thread.is_alive, workers):
                worker.join()


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise RatesimError(
            f"The sweep cannot be sent to workers: {error}. Does reduce= use an open file, a lock "
            "or the client?"
        ) from error


def as_sent(value: Any) -> Any:
    """The copy that a worker would get, so that a sweep acts the same wherever it runs."""
    return cloudpickle.loads(_pickled(value))


def compute(
    experiment: Experiment,
    parts: Sequence[range],
    client: Client | None,
    cores: int,
    receive: Callable[[Results], None],
) -> None:
    """Run the parts, and pass each to `receive` as it finishes."""
    message = _pickled(experiment)
    cluster = nullcontext(client) if client else _local_client(min(cores, len(parts)), len(parts))
    with cluster as active, limits_restored():
        fatal = _gather(active, message, parts, receive)
    if fatal:
        raise RatesimError(
            f"{len(fatal)} of {len(parts)} parts killed every worker that ran them, the first from "
            f"{experiment.grid.describe(min(fatal))} on. If memory is short, lower part_size=."
        )


def _gather(
    client: Client, message: bytes, parts: Sequence[range], receive: Callable[[Results], None]
) -> list[int]:
    """Returns the first point of each part that no worker survived."""
    name, running, fatal = f"sweep-{uuid.uuid4().hex}", {}, []
    # A task and not scattered data, so that the scheduler can make it again if workers die.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        shared = client.submit(cloudpickle.loads, message, key=f"prepare-{name}")
    try:
        for part in parts:
            arguments = shared, part.start, part.stop, __version__
            running[client.submit(run_part, *arguments, key=(name, part.start))] = part
        for future in as_completed(list(running), loop=client.loop):
            try:
                receive(future.result())
            except KilledWorker:
                fatal.append(running[future].start)
            del running[future]
            future.release()
    finally:
        if client.status == "running":
            client.cancel([shared, *running])
    return fatal
