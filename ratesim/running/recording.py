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

from ratesim.backends.buffers import allocate
from ratesim.description.population import Population
from ratesim.description.synapses import Synapses
from ratesim.description.variables import Variable
from ratesim.plan.program import Slot
from ratesim.running.bind import Binding
from ratesim.running.selection import float32_term
from ratesim.running.trees import as_dataset, as_tree
from ratesim.storage.version import FORMAT_VERSION
from ratesim.units import unit_label

_AT_ONCE = 8192  # times, which stay in the cache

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
    def __init__(self, binding: Binding, final: list[Variable] | None = None) -> None:
        self.binding, self.final = binding, binding.program.final if final is None else final

    def times(self, steps: range) -> xr.Variable:
        clock = self.binding.model.clock
        times = allocate((len(steps),), np.float64)
        for done in range(0, len(steps), _AT_ONCE):
            part = steps[done : done + _AT_ONCE]
            numbers = np.arange(part.start, part.stop, part.step, dtype=np.float64)
            times[done : done + _AT_ONCE] = clock.time(numbers)
        index = pd.Index(times, copy=False)  # one for all datasets
        return xr.Variable("time", index, {"units": unit_label(clock.unit)})

    def samples(
        self,
        arrays: Mapping[Slot, np.ndarray],
        read: Reader,
        steps: range,
        variables: Iterable[Variable] = (),
    ) -> dict[str, np.ndarray]:
        """Each recorded variable as (batch dims..., time, unit dims...).

        A constant takes no memory: it is a read-only view that repeats one sample.
        """
        samples = {}
        for variable in variables or self.binding.program.recorded:
            slot = self.binding.slot(variable)
            flat = arrays[slot][:, : len(steps)] if slot in arrays else read(slot)[:, None].copy()
            samples[variable.key] = self._unflatten(variable, flat, (len(steps),))
        return samples

    def final_values(
        self, read: Reader, step: int, variables: Iterable[Variable] | None = None
    ) -> dict[str, np.ndarray]:
        """The results keep the arrays that `read` gives."""
        histories = {history.ring: history for history in self.binding.plan.histories}
        values, varying = {}, self.binding.plan.varying
        for variable in self.final if variables is None else variables:
            slot = self.binding.slot(variable)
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
        attrs = self.attrs() | {"complete": int(end == self.binding.steps.stop)}
        sampled = self.datasets(self.binding.program.recorded, samples, {"time": self.times(steps)})
        at_end = as_tree(self.clock_attrs(end), self.final_datasets(final, {}))
        return as_tree(attrs, sampled | {"final": at_end})

    def final_datasets(
        self, values: Mapping[str, np.ndarray], coords: Mapping[str, xr.Variable]
    ) -> dict[str, xr.Dataset]:
        """One for every object, even if it has no values: its attributes describe the network."""
        filled = self.datasets(self.final, values, coords)
        return {
            name: filled[name] if name in filled else as_dataset({}, {}, self._object_attrs(owner))
            for name, owner in self.binding.model.objects.items()
        }

    def datasets(
        self,
        variables: Iterable[Variable],
        values: Mapping[str, np.ndarray],
        coords: Mapping[str, xr.Variable],
    ) -> dict[str, xr.Dataset]:
        """One dataset for each object that has any of the variables."""
        batch, by_owner = self.binding.batch, dict[str, list[Variable]]()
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
                arrays[name] = xr.Variable(
                    all_dims, array, member.described(), fastpath=array.ndim > 0
                )
            datasets[owner] = as_dataset(
                arrays, labels, self._object_attrs(self.binding.model[owner])
            )
        return datasets

    def clock_attrs(self, step: int) -> dict[str, Any]:
        """What a run needs, beside the state, to go on from this one."""
        binding, clock = self.binding, self.binding.model.clock
        return {
            "stimuli": binding.stimuli(),
            "noise_dims": json.dumps(binding.noise_dims),
            "shared_noise": json.dumps(binding.shared_noise),
            "step": step,
            "dt": clock.dt,
            "time_units": unit_label(clock.unit),
            "seed": self.binding.seed,
        }

    def attrs(self) -> dict[str, Any]:
        binding, model = self.binding, self.binding.model
        more: dict[str, Any] = {"clamped": json.dumps(list(model.clamps))} if model.clamps else {}
        more |= {"average": 1} if binding.options.average else {}
        return (
            {
                "format": "ratesim recording",
                "format_version": FORMAT_VERSION,
                "versions": _versions(),
                "equations": json.dumps(
                    {name: item.equations for name, item in model.objects.items()}
                ),
                "parameters": json.dumps(
                    {name: self._params(item) for name, item in model.objects.items()}
                ),
                "inputs": json.dumps(list(binding.given)),
                "lesioned": json.dumps(list(model.lesions)),
                "dt": model.clock.dt,
                "time_units": unit_label(model.clock.unit),
                "method": model.method,
                "seed": binding.seed,
                "network_seed": model.seed,
                "plastic": int(binding.options.plastic),
                "backend": binding.options.backend,
                "precision": binding.dtype.name,
            }
            | ({"kernels": kernels} if (kernels := binding.kernels()) else {})
            | more
        )

    def _unflatten(
        self, variable: Variable, flat: np.ndarray, middle: tuple[int, ...]
    ) -> np.ndarray:
        batch, shaped = self.binding.batch, variable.shaped(flat)
        leading = batch.shape if len(flat) == batch.size else (1,) * len(batch.shape)
        shaped = shaped.reshape((*leading, *shaped.shape[1:]))
        full = (*batch.shape, *middle, *variable.stored_shape)
        return shaped if shaped.shape == full else np.broadcast_to(shaped, full)

    def _params(self, owner: Population | Synapses) -> dict[str, Any]:
        described: dict[str, Any] = {}
        for name in owner.units:
            if name in owner._links:
                link, units = repr(owner._links[name]), unit_label(owner.units[name])
                described[name] = {"value": "array", "units": units, "link": link}
            if name in owner.declared:
                continue
            key, value = f"{owner.name}.{name}", owner.stored[name]
            if key in self.binding.given:
                signal = self.binding.signals[key]
                is_one = signal.data.size == 1 and signal.starts is None
                value = signal.data.reshape(()) if is_one else signal.data
            shown = float(value) if value.ndim == 0 else "array"
            described[name] = {"value": shown, "units": unit_label(owner.units[name])}
        return described

    def _object_attrs(self, owner: Population | Synapses) -> dict[str, Any]:
        attrs = {"equations": owner.equations, "parameters": json.dumps(self._params(owner))}
        if isinstance(owner, Population):
            if event := owner._event:
                attrs |= {"threshold": event.threshold, "reset": event.reset}
            if owner._limits:
                attrs["bounds"] = json.dumps(owner._limits)
            sent = " ".join(self.binding.signs.outputs(owner.name))
            return attrs | {"dims": " ".join(owner.dims), "sends": sent}
        ends = {"pre": owner.pre.name, "post": owner.post.name, "target": owner.target or ""}
        effect = self.binding.signs.effect(owner)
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
        if renamed:
            coordinate = xr.Variable(dims, coordinate.values, coordinate.attrs)
        labels[renamed.get(name, name)] = coordinate
    return tuple(renamed.get(dim, dim) for dim in layout.dims)


def _are_equal(one: xr.Variable, other: xr.Variable) -> bool:
    """xarray's own comparison, which takes care of NaN, is too slow for the usual case."""
    return (
        one is other
        or (one.dims == other.dims and np.array_equal(one.values, other.values))
        or one.equals(other)
    )
