"""Everything that decides a sweep's result, and how any stretch of its points is run."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from ratesim.backends import check_backend, check_dtype
from ratesim.description.model import check_seed
from ratesim.errors import RatesimError, suggest
from ratesim.network import Network
from ratesim.running.batch import Batch
from ratesim.running.in_memory import bytes_per_sample
from ratesim.running.inputs import Signal, read_signal
from ratesim.running.job import Job, lesion_signals, signs_under, unit_dims
from ratesim.running.start import Start, declared_states
from ratesim.running.variables import find_variable, recorded_variables
from ratesim.sweeping.grid import Grid
from ratesim.sweeping.points import Block, Reduce
from ratesim.sweeping.table import Results, Table


def _seed_labels(seeds: Any) -> xr.DataArray:
    listed = range(seeds) if isinstance(seeds, Integral) else seeds
    numbers = np.asarray(list(listed) if isinstance(listed, Iterable) else listed)
    if numbers.ndim != 1 or not 0 < len(set(numbers.tolist())) == len(numbers):
        raise RatesimError(f"seeds must be a count or distinct integers, not {seeds!r}.")
    labels = [check_seed(seed) for seed in numbers.tolist()]
    return xr.DataArray(labels, coords={"seed": labels})


def _built(build: Callable[[int], Network], seed: int) -> Network:
    if not isinstance(network := build(seed), Network):
        raise RatesimError(f"The function must give a Network for a seed, not {network!r:.80}.")
    return network


class Experiment:
    """`options` are those of `Network.run` that are the same for every point."""

    def __init__(
        self,
        network: Network | Callable[[int], Network],
        duration: Any,
        inputs: Mapping[str, Any],
        start: xr.DataTree | None,
        options: dict[str, Any],
        *,
        trials: int | None,
        seed: int | None,
        seeds: Any,
        reduce: Reduce | None,
        together: Iterable[str],
        vectorized: bool,
    ) -> None:
        check_backend(options["backend"], options["device"])
        self.duration, self.reduce, self._vectorized = duration, reduce, vectorized
        self.backend, self._inputs = options["backend"], dict(inputs)
        labels = None if seeds is None else _seed_labels(seeds)
        self._build = None if isinstance(network, Network) else network
        if not isinstance(network, Network):
            assert labels is not None
            network = _built(network, int(labels[0]))
        self.network = network.copy()
        self._seed, self._has_seeds = seed, seeds is not None
        clock, every = network.clock, options["every"]
        self._count = clock.count(duration, "The duration")
        self._interval = 1 if every is None else clock.count(every, "The interval every=")
        origin = None if start is None else Start.read(start)
        self._start = origin.tree.copy() if origin else None
        first = origin.step if origin else 0

        batch = Batch(unit_dims(network))
        if labels is not None:
            batch.add(labels, ["seed"], "seeds=")
        self._signals = self._read(batch, origin, range(first, first + self._count))
        if trials is not None:
            batch.add_trials(trials)
        whole = set(together)
        for dim in whole - set(batch.dims):
            raise RatesimError(f"together= names '{dim}'. {suggest(str(dim), batch.dims)}")
        coords = {name: c for name, c in batch.coords.items() if name != "diverged"}
        self.grid = Grid({d: n for d, n in batch.sizes.items() if d not in whole}, coords)
        self._trials = None
        if "trial" in batch.sizes:
            _, firsts = np.unique(batch.rows(["trial"]), return_index=True)
            self._trials = batch.trial_numbers()[firsts]
        self._single_trial = int(batch.trial_numbers()[0])
        # Judged over all points, since a part alone may show a sign that the whole sweep lacks.
        signs = signs_under(network, self._signals, first)
        self._effects = signs.effects()
        keys = [v.key for v in recorded_variables(network, options["record"], signs, inputs)]
        self._options: dict[str, Any] = {**options, "record": keys}
        self._options["dtype"] = check_dtype(options["dtype"])

    def _read(self, batch: Batch, origin: Start | None, steps: range) -> dict[str, Signal]:
        """Gather the batch dimensions in the order in which a run does."""
        network, signals = self.network, {}
        if origin:
            for variable in declared_states(network):
                origin.signal(variable, batch)
            for node in origin.tree.children.values():  # a discrete model has only memories
                for array in node.to_dataset().data_vars.values():
                    if "kind" not in array.attrs and "lag" not in array.dims:
                        own = {*unit_dims(network), "post", "pre", "synapse"}
                        batch.add(array, [str(d) for d in array.dims if d not in own], "start=")
        for key, value in self._inputs.items():
            network.find(key)
            variable = find_variable(network, key)
            what = f"The input '{variable.key}'"
            value = self._inputs[key] = variable.layout.labelled(value, what)
            signals[variable.key] = read_signal(value, variable, batch, network.clock, steps, what)
        lesion_signals(network, batch, steps)
        return signals

    def aspects(self) -> dict[str, Any]:
        """Each thing that the result depends on. The backend changes only rounding."""
        options = self._options
        return {
            "network": (self.network, self._build),
            "duration": self._count,
            "inputs": [(k, s.dims, s.data, s.starts) for k, s in sorted(self._signals.items())],
            "points": (self.grid.sizes, self.grid.coords, self._single_trial),
            "seed": (self._seed, self._has_seeds),
            "start": self._start,
            "record": (sorted(options["record"]), self._interval),
            "dtype": options["dtype"].name,
            "plastic": bool(options["plastic"]),
            "reduce": self.reduce,
        }

    def first_job(self) -> Job:
        """The job of one point. Whatever `run` would refuse is refused here."""
        network, arguments = self._arguments(next(self.grid.blocks(range(1), 1))[1])
        return Job(
            network, self._count, self._options["dtype"], plastic=self._options["plastic"],
            record=self._options["record"], **arguments,
        )  # fmt: skip

    def bytes_per_point(self, job: Job) -> int:
        """The size of one point's recording. A constant takes memory only once it is gathered."""
        varying, rewired = job.plan.varying, self._build is not None
        varies = [v for v in job.final if rewired or not v.wiring or job.slot(v) in varying]
        final = job.batch.size * sum(prod(v.stored_shape) for v in varies) * job.dtype.itemsize
        samples = self._count // self._interval + 1
        return final + samples * sum(bytes_per_sample(job, self.reduce is None).values())

    def run(self, points: range) -> Results:
        grid, table = self.grid, Table(self.grid, points)
        per_seed = grid.size // grid.sizes["seed"] if self._has_seeds else grid.size
        for covered, box in grid.blocks(points, per_seed):
            network, arguments = self._arguments(box)
            recording = network.run(
                self.duration, **arguments, **self._options, strict=False, progress=False
            )
            sizes = {dim: part.stop - part.start for dim, part in box.items()}
            nodes = {
                path: self._relabelled(node, box, sizes)
                for path, node in recording.to_dict().items()
            }
            block = Block(grid, covered, sizes, self._described(nodes))
            if self.reduce is None:
                table.add(block.whole())
            else:
                apply = block.reduced_at_once if self._vectorized else block.reduced
                for results in apply(self.reduce):
                    table.add(results)
        return table.results()

    def _arguments(self, box: Mapping[str, slice]) -> tuple[Network, dict[str, Any]]:
        """The network and the arguments of the run that covers a rectangle of points."""

        def cut(value: Any) -> Any:
            if not isinstance(value, xr.DataArray | xr.Dataset):
                return value
            value = value.isel(box, missing_dims="ignore")
            # A trial's noise follows its number in the whole sweep, which trials= passes on.
            stale = ["diverged", *(["trial"] if "trial" in value.dims else [])]
            if isinstance(value, xr.DataArray) and "trial" in value.indexes:
                value = value.reset_index("trial")
            return value.drop_vars([n for n in stale if n in value.coords], errors="ignore")

        network, seed = self.network, self._seed
        if self._has_seeds:
            seed = int(self.grid.coords["seed"].values[box["seed"].start])
            network = _built(self._build, seed) if self._build else network
        network = copy.copy(network)
        network.fixed_effects = self._effects if not self._build else {}
        network.lesions = {n: tuple(map(cut, masks)) for n, masks in network.lesions.items()}
        start = None
        if self._start is not None:
            start = xr.DataTree.from_dict({p: cut(n) for p, n in self._start.to_dict().items()})
        trials = None if self._trials is None else self._trials[box.get("trial", slice(None))]
        inputs = {key: cut(value) for key, value in self._inputs.items()}
        return network, {"inputs": inputs, "start": start, "seed": seed, "trials": trials}

    def _relabelled(
        self, node: xr.Dataset, box: Mapping[str, slice], sizes: Mapping[str, int]
    ) -> xr.Dataset:
        """A run's dataset with the sweep's own labels, and with `seed` as a dimension."""
        if not node.data_vars:
            return node
        if self._has_seeds and "seed" not in node.dims:
            if "seed" in node.variables:
                raise RatesimError("seeds= adds a dimension 'seed', so rename what has that name.")
            batched = set(self.grid.coords) & set(node.dims)
            node = node.assign(
                {
                    name: array.variable.set_dims(("seed", *array.dims))
                    for name, array in node.data_vars.items()
                    if batched <= set(array.dims)
                }
            )
        labels = self.grid.coords.items()
        return node.assign_coords({n: c.isel(box, missing_dims="ignore") for n, c in labels})

    def _described(self, nodes: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
        """Attributes that describe the whole sweep, and not the one value that a part has."""
        swept = [key.split(".", 1) for key, signal in self._signals.items() if signal.dims]
        parameters = json.loads(nodes["/"].attrs["parameters"])
        for owner, name in swept:
            if name in parameters[owner]:
                parameters[owner][name]["value"] = "array"
        for path, node in nodes.items():
            if "parameters" in node.attrs:
                own = parameters if path == "/" else parameters[path.rpartition("/")[2]]
                node.attrs["parameters"] = json.dumps(own)
            for name in {"seed", "network_seed"} & set(node.attrs) if self._has_seeds else ():
                node.attrs[name] = self.network.seed
        return nodes
