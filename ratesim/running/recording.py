"""Label a run's arrays as an xarray tree."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ratesim.description.population import Population
from ratesim.description.synapses import Synapses
from ratesim.plan.program import Slot
from ratesim.running.job import Job
from ratesim.running.variables import Variable, float32_term
from ratesim.units import unit_label
from ratesim.version import FORMAT_VERSION

Reader = Callable[[Slot], np.ndarray]


@cache
def _versions() -> str:
    libraries = {name: version(name) for name in ("ratesim", "numpy", "numba", "torch", "xarray")}
    return json.dumps({**libraries, "python": sys.version.split()[0]})


def free_name(name: str, taken: Iterable[str]) -> str:
    """`x_` for a variable `x` on a (y, x) sheet, which xarray would take for a coordinate."""
    used = set(taken)
    while name in used:
        name += "_"
    return name


class Labeller:
    def __init__(self, job: Job, backend: str) -> None:
        self.job, self.backend = job, backend

    def times(self, steps: range) -> xr.Variable:
        clock = self.job.model.clock
        index = pd.Index(clock.times(steps), copy=False)  # one for all datasets
        return xr.Variable("time", index, {"units": unit_label(clock.unit)})

    def samples(
        self, arrays: Mapping[Slot, np.ndarray], read: Reader, steps: range
    ) -> dict[str, np.ndarray]:
        """Each recorded variable as (batch dims..., time, unit dims...).

        A constant takes no memory: it is a read-only view that repeats one sample.
        """
        samples = {}
        for variable in self.job.recorded:
            slot = self.job.slot(variable)
            flat = arrays[slot][:, : len(steps)] if slot in arrays else read(slot)[:, None].copy()
            samples[variable.key] = self._unflatten(variable, flat, (len(steps),))
        return samples

    def final_values(
        self, read: Reader, step: int, variables: Iterable[Variable] | None = None
    ) -> dict[str, np.ndarray]:
        """The results keep the arrays that `read` gives."""
        histories = {history.ring: history for history in self.job.plan.histories}
        values, varying = {}, self.job.plan.varying
        for variable in self.job.final if variables is None else variables:
            slot = self.job.slot(variable)
            flat = float32_term(read(slot), variable.attrs["term"]) if slot.wide else read(slot)
            if history := histories.get(slot):  # oldest first
                flat = np.roll(flat, -(step % history.depth) * history.source.space.size, axis=1)
            if variable.wiring and slot not in varying and len(flat) == 1:
                values[variable.key] = variable.shaped(flat[0])  # the same for the whole batch
            else:
                values[variable.key] = self._unflatten(variable, flat, ())
        return values

    def tree(
        self,
        samples: Mapping[str, np.ndarray],
        steps: range,
        final: Mapping[str, np.ndarray],
        end: int,
    ) -> xr.DataTree:
        """The recording of a run that has reached the step `end`."""
        attrs = self.attrs() | {"complete": int(end == self.job.steps.stop)}
        nodes = {"/": xr.Dataset(attrs=attrs)}
        nodes |= self.datasets(self.job.recorded, samples, {"time": self.times(steps)})
        nodes["final"] = xr.Dataset(attrs=self.clock_attrs(end))
        nodes |= {f"final/{name}": node for name, node in self.final_datasets(final, {}).items()}
        return xr.DataTree.from_dict(nodes)

    def final_datasets(
        self, values: Mapping[str, np.ndarray], coords: Mapping[str, xr.Variable]
    ) -> dict[str, xr.Dataset]:
        """One for every object, even if it has no values: its attributes describe the network."""
        filled = self.datasets(self.job.final, values, coords)
        return {
            name: filled[name] if name in filled else xr.Dataset(attrs=self._object_attrs(owner))
            for name, owner in self.job.model.objects.items()
        }

    def datasets(
        self,
        variables: Iterable[Variable],
        values: Mapping[str, np.ndarray],
        coords: Mapping[str, xr.Variable],
    ) -> dict[str, xr.Dataset]:
        """One dataset for each object that has any of the variables."""
        batch, by_owner = self.job.batch, dict[str, list[Variable]]()
        for variable in sorted(variables, key=lambda v: v.name.endswith("_sent")):  # renamed last
            by_owner.setdefault(variable.owner, []).append(variable)
        leading = (*batch.dims, "time") if "time" in coords else batch.dims
        datasets = {}
        for owner, members in by_owner.items():
            labels, arrays = {**batch.coords, **coords}, {}
            dims = {member.name: _add_labels(member, labels) for member in members}
            taken = {"time", *labels}
            for member in members:
                others = (taken | set(dims)) - {member.name} if member.name in taken else ()
                name = free_name(member.name, taken.union(others))
                own, array = dims[member.name], values[member.key]
                all_dims = own if array.ndim == len(own) else (*leading, *own)
                arrays[name] = all_dims, array, member.described()
            datasets[owner] = xr.Dataset(arrays, labels, self._object_attrs(self.job.model[owner]))
        return datasets

    def clock_attrs(self, step: int) -> dict[str, Any]:
        clock = self.job.model.clock
        return {
            "step": step,
            "dt": clock.dt,
            "time_units": unit_label(clock.unit),
            "seed": self.job.seed,
        }

    def attrs(self) -> dict[str, Any]:
        job, model = self.job, self.job.model
        return {
            "format": "ratesim recording",
            "format_version": FORMAT_VERSION,
            "versions": _versions(),
            "equations": json.dumps({name: item.equations for name, item in model.objects.items()}),
            "parameters": json.dumps(
                {name: self._params(item) for name, item in model.objects.items()}
            ),
            "inputs": json.dumps(job.given),
            "lesioned": json.dumps(list(model.lesions)),
            "dt": model.clock.dt,
            "time_units": unit_label(model.clock.unit),
            "method": model.method,
            "seed": job.seed,
            "network_seed": model.seed,
            "plastic": int(job.plastic),
            "backend": self.backend,
            "precision": job.dtype.name,
        }

    def _unflatten(
        self, variable: Variable, flat: np.ndarray, middle: tuple[int, ...]
    ) -> np.ndarray:
        batch, shaped = self.job.batch, variable.shaped(flat)
        leading = batch.shape if len(flat) == batch.size else (1,) * len(batch.shape)
        shaped = shaped.reshape((*leading, *shaped.shape[1:]))
        full = (*batch.shape, *middle, *variable.stored_shape)
        return shaped if shaped.shape == full else np.broadcast_to(shaped, full)

    def _params(self, owner: Population | Synapses) -> dict[str, Any]:
        described = {}
        for name in owner.units:
            if name in owner.declared:
                continue
            key, value = f"{owner.name}.{name}", owner.stored[name]
            if key in self.job.given:
                signal = self.job.signals[key]
                value = signal.data.reshape(()) if signal.data.size == 1 else signal.data
            shown = float(value) if value.ndim == 0 else "array"
            described[name] = {"value": shown, "units": unit_label(owner.units[name])}
        return described

    def _object_attrs(self, owner: Population | Synapses) -> dict[str, Any]:
        attrs = {"equations": owner.equations, "parameters": json.dumps(self._params(owner))}
        if isinstance(owner, Population):
            sent = " ".join(self.job.signs.outputs(owner.name))
            return attrs | {"dims": " ".join(owner.dims), "sends": sent}
        ends = {"pre": owner.pre.name, "post": owner.post.name, "target": owner.target or ""}
        effect = self.job.signs.effect(owner)
        return attrs | ends | ({"effect": effect} if effect else {})


def _add_labels(variable: Variable, labels: dict[str, xr.Variable]) -> tuple[str, ...]:
    """Add a variable's coordinates, and return its dims.

    Where the sending units' dimension clashes with the receiving units', it becomes `pre_<dim>`.
    """
    layout = variable.stored_layout
    coords = layout.coords
    renamed = {}
    if any(name in labels and not _are_equal(labels[name], c) for name, c in coords.items()):
        renamed = {name: f"pre_{name}" for name in coords}
    for name, coordinate in coords.items():
        dims = [renamed.get(str(dim), dim) for dim in coordinate.dims]
        labels[renamed.get(name, name)] = xr.Variable(dims, coordinate.values, coordinate.attrs)
    return tuple(renamed.get(dim, dim) for dim in layout.dims)


def _are_equal(one: xr.Variable, other: xr.Variable) -> bool:
    """xarray's own comparison, which takes care of NaN, is too slow for the usual case."""
    return (one.dims == other.dims and np.array_equal(one.values, other.values)) or one.equals(
        other
    )
