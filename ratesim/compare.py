"""Run one network on every backend, to see that they agree and how fast each is."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ratesim.backends import BACKENDS
from ratesim.errors import RatesimError
from ratesim.network import Network


def compare_backends(
    network: Network,
    duration: Any,
    *,
    backends: Sequence[str] = BACKENDS,
    device: Any = None,
    **options: Any,
) -> xr.Dataset:
    """A dataset over `backend` of `max_error`, `compile_time` and `run_time`.

    `max_error` is the largest absolute difference from the numpy backend in anything recorded.
    Each backend runs twice: `run_time` is the second run, and `compile_time` is what the first took
    beyond that. `device` applies to torch, and other options go to `Network.run`.
    """
    if "backend" in options or "to" in options:
        raise RatesimError("compare_backends runs in memory, on the backends listed in backends=.")
    reference, rows = None, {}
    for backend in dict.fromkeys(["numpy", *backends]):
        seconds = []
        for _ in range(2):
            started = time.perf_counter()
            where = device if backend == "torch" else None
            recording = network.run(duration, backend=backend, device=where, **options)
            seconds.append(time.perf_counter() - started)
        reference = recording if reference is None else reference
        error = _largest_difference(recording, reference)
        rows[backend] = error, max(0.0, seconds[0] - seconds[1]), seconds[1]
    errors, compiling, running = np.array([rows[backend] for backend in backends]).T
    return xr.Dataset(
        {
            "max_error": ("backend", errors),
            "compile_time": ("backend", compiling, {"units": "s"}),
            "run_time": ("backend", running, {"units": "s"}),
        },
        {"backend": list(backends)},
    )


def _largest_difference(recording: xr.DataTree, reference: xr.DataTree) -> float:
    largest = np.float64(0)
    for path, node in reference.subtree_with_keys:
        for name, expected in node.data_vars.items():
            left, right = np.asarray(recording[f"{path}/{name}"]), expected.values
            differs = (left != right) & ~(np.isnan(left) & np.isnan(right))
            largest = np.maximum(largest, np.abs(left[differs] - right[differs]).max(initial=0))
    return float(largest)
