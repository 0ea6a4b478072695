"""`sweep`: like `Network.run`, but spread over workers."""

import importlib.util
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any

import xarray as xr

from ratesim.errors import RatesimError
from ratesim.network import Network
from ratesim.running.free_memory import available_memory, check_memory
from ratesim.running.options import Options
from ratesim.running.simulation import progress_bar
from ratesim.storage import StopSignals
from ratesim.storage.files import PathLike
from ratesim.sweeping.experiment import Experiment
from ratesim.sweeping.grid import parts_left
from ratesim.sweeping.here import run_while_short
from ratesim.sweeping.store import SweepStore, stored_files
from ratesim.sweeping.table import Results, ResultTable, labelled

PART_BYTES = 128 << 20  # of recording
PART_POINTS = 1000
GPU_PART_POINTS = 1 << 17  # a GPU needs many at once
SHORT_WORK = 5e9  # values that are computed, which takes a few seconds
FEWEST_PARTS = 32  # so that an interruption loses a small share of the work


def sweep(
    network: Network | Callable[[int], Network],
    duration: Any,
    *,
    inputs: Mapping[str, Any] | None = None,
    trials: int | None = None,
    seeds: int | Iterable[int] | None = None,
    reduce: Callable[[xr.DataTree], Any] | None = None,
    together: str | Iterable[str] = (),
    vectorized: bool = False,
    client: Any = None,
    workers: int | None = None,
    part_size: int | None = None,
    to: PathLike | None = None,
    overwrite: bool = False,
    seed: int | None = None,
    shared_noise: str | Iterable[str] | None = None,
    record: Iterable[str] | None = None,
    every: Any = None,
    average: bool = False,
    backend: str = "numba",
    device: Any = None,
    dtype: Any = "float64",
    compile: bool | None = None,
    plastic: bool = True,
    start: xr.DataTree | None = None,
    progress: bool = True,
) -> Any:
    """Run every point of a batch on Dask workers, and return one labelled result.

    The points are all combinations of the seeds, the trials, and the batch dimensions of `inputs`,
    of `start` and of the network's lesions. Arguments not listed here are those of `Network.run`.

    Parameters
    ----------
    network
        Or a function that builds one for each of `seeds`, so that the wiring varies too.
    seeds
        Adds a dimension `seed`, whose entries are ``run(seed=...)``. A count stands for a range.
    reduce
        Runs on the workers. It takes the recording of one point, and gives a number, an array, a
        dict of these, or an xarray object.
    together
        Batch dimensions that `reduce` is to see whole, such as "trial" to average over trials.
    vectorized
        Whether `reduce` can take many points at once and keep their dimensions. A plain chain of
        xarray's methods does so without it.
    client, workers
        A `distributed.Client`; or else the number of processes here, by default one for each core.
        With neither, a sweep of a few seconds runs in this process. With ``device="cuda"`` there
        is one process for each GPU.
    part_size
        The points in one task. It changes the result only by rounding.
    to, overwrite
        A netCDF4 file for the result. Until it is whole, finished parts are kept in a folder beside
        it, and the same call does only the rest. Anything else there is replaced only if
        `overwrite` is true, which starts afresh unless that very call was interrupted.

    Returns
    -------
    The recording, or what `reduce` gives, with the batch dimensions first. Its coordinate
    `diverged` marks the points whose state reached NaN or infinity. Their reduction is NaN.
    """
    whole = [together] if isinstance(together, str) else list(together)
    _check_kinds(network, inputs, reduce, {"workers": workers, "part_size": part_size})
    _refuse(client is not None and workers, "A client has its own workers. Leave out workers=.")
    _refuse(seeds is not None and seed is not None, "Give seeds= or seed=, not both.")
    _refuse(callable(network) and seeds is None, "A function that builds networks needs seeds=.")
    _refuse(whole and reduce is None, "together= says what reduce= sees, so it needs reduce=.")
    _refuse(seeds is not None and "seed" in whole, "Seeds run apart. Reduce over them afterwards.")
    if importlib.util.find_spec("distributed") is None:
        raise RatesimError("sweep needs Dask. Install it with: pip install 'dask[distributed]'")
    from ratesim.sweeping.cluster import as_sent, compute, count_cores
    from ratesim.sweeping.worker import count_gpus

    options = Options(
        inputs, trials, seed, shared_noise, record, every, start, plastic, backend, device, dtype,
        compile,
        average=bool(average),
    )  # fmt: skip
    experiment = Experiment(
        network, duration, options, seeds=seeds, reduce=reduce, together=whole,
        vectorized=vectorized, stored=() if to is None or overwrite else stored_files(to),
    )  # fmt: skip
    grid, cores = experiment.grid, count_cores(client, workers or count_gpus(options.device))
    point_bytes = experiment.point_bytes
    store = None
    if to is not None:
        store = SweepStore(to, experiment.aspects(), experiment.lags, overwrite)
        if finished := store.finished():
            return _in_form(*finished)
    if reduce is None:
        advice = "Summarise each point with reduce=, select less with record=[...], or thin it "
        check_memory("The sweep", {"recordings": point_bytes * grid.size}, advice + "with every=.")

    table, done = ResultTable(grid, range(grid.size)), []
    for results in store.parts() if store else ():
        table.add(results)
        done.append(results.points)
    even_share = -(-grid.size // max(FEWEST_PARTS, 4 * cores))
    most_points = PART_POINTS
    if str(device).startswith("cuda"):
        even_share, most_points = -(-grid.size // cores), GPU_PART_POINTS
    largest = part_size or max(1, min(most_points, PART_BYTES // max(1, point_bytes)))
    size = part_size or min(even_share, largest)
    if parts := parts_left(grid.size, done, size):
        part_bytes = max(1, point_bytes * max(map(len, parts)))
        if client is None:
            advice = "Lower part_size=, select less with record=[...], or thin it with every=."
            check_memory("One part of the sweep", {"recordings": part_bytes}, advice)
        initial = grid.size - sum(map(len, parts))
        with progress_bar(grid.size, "point", progress, initial=initial) as bar:

            def receive(results: Results) -> None:
                if store:
                    with StopSignals():
                        store.keep(results)
                table.add(results)
                bar.update(len(results.points))

            with StopSignals(hold=False):  # so that SIGTERM calls the workers off too
                if client is None and workers is None and experiment.work < SHORT_WORK:
                    local = experiment.with_functions(as_sent)
                    done = run_while_short(local, done, largest, receive)
                if parts := parts_left(grid.size, done, size):
                    if client is None:  # as many workers as there is memory for
                        cores = max(1, min(cores, available_memory() // part_bytes))
                    compute(experiment, parts, client, cores, receive)
    results = table.results()
    form, tree = results.form or "DataArray", labelled(results, grid, reduce is not None)
    if store:
        store.finish(form, tree)
    if results.diverged.any():
        warnings.warn(
            f"{results.diverged.sum()} of {grid.size} points diverged, the first at "
            f"{grid.describe(int(results.diverged.argmax()))}. The result's `diverged` marks them.",
            RuntimeWarning,
            stacklevel=2,
        )
    return _in_form(form, tree)


def _refuse(is_wrong: Any, message: str) -> None:
    if is_wrong:
        raise RatesimError(message)


def _check_kinds(network: Any, inputs: Any, reduce: Any, counts: Mapping[str, Any]) -> None:
    _refuse(
        not (isinstance(network, Network) or callable(network)),
        "sweep takes a Network first, and then a duration.",
    )
    _refuse(not isinstance(inputs, Mapping | None), "inputs must be a dict, as in {'E.drive': 1}.")
    _refuse(not (reduce is None or callable(reduce)), "reduce must be a function of a recording.")
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) > 0):
            raise RatesimError(f"{name} must be a positive integer, not {count!r}.")


def _in_form(form: str, tree: xr.DataTree) -> xr.DataTree | xr.Dataset | xr.DataArray:
    if form == "DataTree":
        return tree
    dataset = tree.to_dataset()
    return dataset if form == "Dataset" else dataset[next(iter(dataset.data_vars))]
