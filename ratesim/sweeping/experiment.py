"""Everything that decides a sweep's result, and how any stretch of its points is run."""

import copy
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf, prod
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ratesim.description.model import check_seed
from ratesim.errors import RatesimError, suggest
from ratesim.network import Network
from ratesim.running.batch import Batch
from ratesim.running.bind import Binding
from ratesim.running.footprint import bytes_per_sample
from ratesim.running.options import Options
from ratesim.running.tape import run_in_memory
from ratesim.running.trees import as_dataset
from ratesim.storage.format1 import as_begun, as_released, unended
from ratesim.sweeping.grid import Grid
from ratesim.sweeping.points import Block, Reduce
from ratesim.sweeping.table import Results, ResultTable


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
    """`stored` are the files that the sweep may go on from."""

    def __init__(
        self,
        network: Network | Callable[[int], Network],
        duration: Any,
        options: Options,
        *,
        seeds: Any,
        reduce: Reduce | None,
        together: Iterable[str],
        vectorized: bool,
        stored: Sequence[Path] = (),
    ) -> None:
        self.reduce, self._vectorized, self.backend = reduce, vectorized, options.backend
        self.device = options.device
        labels = None if seeds is None else _seed_labels(seeds)
        self._build = None if isinstance(network, Network) else network
        if not isinstance(network, Network):
            assert labels is not None
            network = _built(network, int(labels[0]))
        self.network = network = as_begun(network.copy(), *stored)
        self._has_seeds, self._count = (
            seeds is not None,
            network.clock.count(duration, "The duration"),
        )
        batch = Batch(network.unit_dims)
        if labels is not None:
            batch.add(labels, ["seed"], "seeds=")
        binding = Binding(network, self._count, options, batch=batch)
        for dim in set(together) - set(batch.dims):
            raise RatesimError(f"together= names '{dim}'. {suggest(str(dim), batch.dims)}")
        coords = {name: c for name, c in batch.coords.items() if name != "diverged"}
        self.grid = Grid({d: n for d, n in batch.sizes.items() if d not in together}, coords)
        self.per_run = self.grid.size // (1 if labels is None else len(labels))  # the most points
        self._trials = None
        if "trial" in batch.sizes:
            _, firsts = np.unique(batch.rows(["trial"]), return_index=True)
            self._trials = batch.trial_numbers()[firsts]
        self._single_trial = int(batch.trial_numbers()[0])
        self._signals, self._interval = binding.given, binding.every
        # Judged over all points, since a part alone may show a sign that the whole sweep lacks.
        self._effects = binding.signs.effects()
        keys = {dim: k for dim, k in binding.noise_keys().items() if dim != "seed"}
        shared = options.shared_noise and [dim for dim in binding.shared_noise if dim != "seed"]
        inputs = dict(zip(binding.given, binding.inputs.values(), strict=True))
        self._start = binding.origin.tree.copy() if binding.origin else None
        self._options = replace(
            options, record=[variable.key for variable in binding.program.recorded], start=None,
            shared_noise=shared, noise_keys=keys, inputs=inputs,
            strict=False, progress=False,
            depths={name: rows[0].depth for name, rows in binding.lags.items()},
        )  # fmt: skip
        self._stimuli = binding.stimuli()
        self.work = binding.plan.work * self._count * batch.size
        self.point_bytes = self._point_bytes(binding)
        self.lags = [history.depth for history in binding.plan.histories]
        for key in unended("sweep", self.aspects(), *stored) if network.follows_format1 else ():
            self._signals[key] = self._signals[key].unended()
            self._options.inputs[key] = self._options.inputs[key].isel(time=slice(-1))

    def aspects(self) -> dict[str, Any]:
        """Each thing that the result depends on. The backend changes only rounding."""
        options = self._options
        return {
            "network": (self.network, self._build),
            "duration": self._count,
            "inputs": [(k, s.dims, s.data, s.starts) for k, s in sorted(self._signals.items())],
            "points": (self.grid.sizes, self.grid.coords, self._single_trial),
            "seed": (options.seed, self._has_seeds),
            "start": self._start,
            "record": (sorted(options.record), self._interval, *["average"] * options.average),
            "dtype": options.dtype.name,
            "plastic": bool(options.plastic),
            "reduce": self.reduce,
        } | ({} if options.shared_noise is None else {"shared_noise": sorted(options.shared_noise)})

    def _point_bytes(self, binding: Binding) -> int:
        """The size of one point's recording. A constant takes memory only once it is gathered."""
        varying, rewired = binding.plan.varying, self._build is not None
        varies = [
            v
            for v in binding.program.final
            if rewired or not v.wiring or binding.slot(v) in varying
        ]
        final = (
            binding.batch.size * sum(prod(v.stored_shape) for v in varies) * binding.dtype.itemsize
        )
        samples = self._count // self._interval + 1
        sampled = samples * sum(bytes_per_sample(binding, self.reduce is None).values())
        return (final + sampled) // self.grid.size

    def with_functions(self, change: Callable[[Any], Any]) -> "Experiment":
        """The same, with the user's functions changed together."""
        twin = copy.copy(self)
        twin.reduce, twin._build = change((self.reduce, self._build))
        return twin

    def run(self, points: range, patience: float = inf) -> Results:
        """It ends early once a reduction of single points has taken `patience` seconds."""
        grid, table = self.grid, ResultTable(self.grid, points)
        for covered, box in grid.blocks(points, self.per_run):
            recording = run_in_memory(self._binding(box))
            sizes = {dim: part.stop - part.start for dim, part in box.items()}
            labels = {name: c.isel(box, missing_dims="ignore") for name, c in grid.coords.items()}
            nodes = {path: self._relabelled(n, labels) for path, n in recording.to_dict().items()}
            block = Block(grid, covered, sizes, self._described(nodes))
            if self.reduce is None:
                table.add(block.whole())
                continue
            deadline = time.perf_counter() + patience
            for results in block.reduced(self.reduce, self._vectorized):
                table.add(results)
                if time.perf_counter() > deadline:
                    return table.results(results.points.stop)
            patience = deadline - time.perf_counter()
        return table.results()

    def _binding(self, box: Mapping[str, slice]) -> Binding:
        """The run that covers a rectangle of points."""

        def cut(value: Any) -> Any:
            if not isinstance(value, xr.DataArray | xr.Dataset):
                return value
            value = value.isel(box, missing_dims="ignore")
            # A trial's noise follows its number in the whole sweep, which trials= passes on.
            stale = ["diverged", *(["trial"] if "trial" in value.dims else [])]
            if isinstance(value, xr.DataArray) and "trial" in value.indexes:
                value = value.reset_index("trial")
            return value.drop_vars([n for n in stale if n in value.coords], errors="ignore")

        network, options, seed = self.network, self._options, self._options.seed
        if self._has_seeds:
            seed = int(self.grid.coords["seed"].values[box["seed"].start])
            network = _built(self._build, seed) if self._build else network
        network = copy.copy(network)
        if not self._build:
            network.fixed_effects = self._effects
        elif self.network.follows_format1:
            network = as_released(network, {n: {"effect": e} for n, e in self._effects.items()})
        network._map_interventions(cut)
        start = None
        if self._start is not None:
            start = xr.DataTree.from_dict({p: cut(n) for p, n in self._start.to_dict().items()})
        trials = None if self._trials is None else self._trials[box.get("trial", slice(None))]
        inputs = {key: cut(value) for key, value in (options.inputs or {}).items()}
        keys = {dim: k[box.get(dim, slice(None))] for dim, k in options.noise_keys.items()}
        changed: dict[str, Any] = {"inputs": inputs, "start": start, "seed": seed, "trials": trials}
        binding = Binding(network, self._count, replace(options, **changed, noise_keys=keys))
        binding.known_stimuli = lambda: self._stimuli  # of the whole sweep
        return binding

    def _relabelled(self, node: xr.Dataset, labels: dict[str, xr.Variable]) -> xr.Dataset:
        """A run's dataset with the sweep's own labels, and with `seed` as a dimension."""
        if not node.data_vars:
            return node
        arrays = {name: node.variables[name] for name in node.data_vars}
        if self._has_seeds and "seed" not in node.dims:
            if "seed" in node.variables:
                raise RatesimError("seeds= adds a dimension 'seed', so rename what has that name.")
            batched = set(labels) & set(node.dims)
            for name, array in arrays.items():
                if batched <= set(array.dims):
                    arrays[name] = array.set_dims(("seed", *array.dims))
        return as_dataset(arrays, {**node.coords.variables, **labels}, node.attrs)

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
