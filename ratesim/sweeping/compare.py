"""Run one network in several ways, to see that they agree: on each backend, or at half the step."""

import time
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr

from ratesim.backends import BACKENDS
from ratesim.errors import RatesimError
from ratesim.network import Network
from ratesim.running.bind import Binding, labelled_inputs
from ratesim.running.inputs import with_times
from ratesim.running.options import Options
from ratesim.running.tape import run_in_memory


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


def check_step(network: Network, duration: Any, **options: Any) -> xr.Dataset:
    """A dataset whose `error` is each recorded variable's relative change at half the step.

    That is its largest change over the run, divided by its largest size. Both runs follow the same
    path of the noise. Other options are those of `Network.run`.
    """
    for option in set(options) - {field.name for field in fields(Options)} | {"start"} & set(
        options
    ):
        hint = " To begin from a recording, check net.with_state(rec)." * (option == "start")
        raise RatesimError(f"check_step does not take {option}=.{hint}")
    clock, count = network.clock, network.clock.count(duration, "The duration")
    options = {"record": None, "progress": True, **options}
    coarse = Binding(network.copy(method=network.method), count, Options(**options))
    for memory in coarse.program.system.memories:
        raise RatesimError(f"'{memory.name}' counts steps, so half the step is another model.")
    given = labelled_inputs(network, options.get("inputs") or {})
    inputs = {key: with_times(value, clock) for key, value in given.items()}
    options |= {"inputs": inputs, "every": coarse.every * network.dt}
    halved = network.copy(dt=network.dt / 2, method=network.method)
    fine = Binding(halved, 2 * count, Options(**options))
    fine.noise.is_halved = True
    one, other = run_in_memory(coarse), run_in_memory(fine)
    errors = {}
    for owner, node in other.children.items():
        for name, exact in node.data_vars.items():
            size, change = (
                abs(exact.values).max(),
                abs(one[f"{owner}/{name}"].values - exact.values).max(),
            )
            errors[f"{owner}.{exact.attrs['variable']}"] = change / size if size else change
    attrs = {key: one.attrs[key] for key in ("dt", "time_units", "method")}
    return xr.Dataset(
        {"error": ("variable", list(errors.values()))}, {"variable": list(errors)}, attrs
    )


def _largest_difference(recording: xr.DataTree, reference: xr.DataTree) -> float:
    largest = np.float64(0)
    for path, node in reference.subtree_with_keys:
        for name, expected in node.data_vars.items():
            left, right = np.asarray(recording[f"{path}/{name}"]), expected.values
            differs = (left != right) & ~(np.isnan(left) & np.isnan(right))
            largest = np.maximum(largest, np.abs(left[differs] - right[differs]).max(initial=0))
    return float(largest)
