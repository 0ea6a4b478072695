"""Take up a network's state from where a recording ended."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any
from zlib import crc32

import numpy as np
import xarray as xr

from ratesim.description.connection import Connection
from ratesim.description.model import Model, derived_seed
from ratesim.description.synapses import Synapses
from ratesim.description.variables import Variable, find_variable
from ratesim.description.wiring import Sparse
from ratesim.errors import RatesimError
from ratesim.plan.system import Variant
from ratesim.running.batch import Batch
from ratesim.running.inputs import Signal
from ratesim.running.noise import label_numbers
from ratesim.running.programs import program_for
from ratesim.running.selection import declared_states
from ratesim.storage.netcdf import check_format
from ratesim.units import conversion, magnitude_in, parse_unit, with_unit

_SAME_STRUCTURE = "It must come from a network with the same objects, sizes and variables."


@dataclass(frozen=True)
class Start:
    """A recording's final state: `rec["final"]`, or the result of `settle`."""

    tree: xr.DataTree
    step: int
    seed: int
    inputs: list[str]

    @classmethod
    def read(cls, recording: Any, model: Model | None = None) -> "Start":
        """With a `model` that is to go on from it, their steps must be the same."""
        if not isinstance(recording, xr.DataTree):
            raise RatesimError(
                f"A recording from run() or settle() is needed, not {type(recording).__name__}. "
                "Open a saved one with rs.open_recording(path)."
            )
        tree = recording.children.get("final", recording)
        if "step" not in tree.attrs:
            raise RatesimError("The recording has no final state. Pass the whole of it.")
        if "format_version" in recording.attrs:
            check_format(recording.attrs, "recording", "The recording")
        inputs = json.loads(recording.attrs.get("inputs", "[]"))
        start = cls(tree, int(tree.attrs["step"]), int(tree.attrs["seed"]), inputs)
        if model:
            start._check_clock(model)
        return start

    def attr(self, name: str) -> Any:
        """One of the lists that a recording keeps for the next run. None if it has none."""
        return json.loads(self.tree.attrs.get(name, "null"))

    def selected(self) -> dict[str, xr.Variable]:
        """The labels of the batch elements that were picked out of it."""
        coords = (item for node in self.tree.subtree for item in node.coords.items())
        return {str(name): label.variable for name, label in coords if not label.dims}

    def batch_dims(self) -> set[str]:
        return {str(dim) for node in self.tree.subtree for dim in node.dims}

    def check_stimuli(self, given: Mapping[str, Signal], batch: Batch) -> None:
        """Refuse a new stimulus that is over before the run begins."""
        for key, signal in given.items():
            if signal.starts is None or signal.starts[0] >= self.step:
                continue
            changes = signal.starts[1:][
                (signal.data[:, 1:] != signal.data[:, :-1]).any(axis=(0, 2))
            ]
            is_back = np.array_equal(signal.data[:, 0], signal.data[:, -1])
            is_over = len(changes) > 0 and changes[-1] < self.step + is_back
            if is_over and not self._had(key, signal, batch):
                raise RatesimError(
                    f"The input '{key}' changes only before the start of this run, and the run of "
                    "start= did not have it. Its times count from t = 0, so add the time at which "
                    "that run ended, or use net.with_state(rec), whose clock starts afresh."
                )

    def _had(self, key: str, signal: Signal, batch: Batch) -> bool:
        """Whether each batch element had its own row of this input."""
        if (stimuli := self.attr("stimuli")) is None:  # the first release kept only the names
            return key in self.inputs
        if key not in stimuli:
            return False
        dims, marks = stimuli[key]
        labels = self.selected() | batch.coords
        own = stimulus_marks(signal, dims, labels, batch)
        if all(dim in labels for dim in dims):
            return set(own) <= set(marks.split())
        return {mark[:8] for mark in own} <= {mark[:8] for mark in marks.split()}

    def _check_clock(self, model: Model) -> None:
        attrs, clock = self.tree.attrs, model.clock
        factor = conversion(parse_unit(attrs["time_units"]), clock.unit)
        if factor is None or not np.isclose(attrs["dt"] * factor, clock.dt, rtol=1e-12, atol=0):
            raise RatesimError(
                f"start= was recorded with dt = {attrs['dt']} {attrs['time_units']}, but this "
                f"network has {clock.describe(clock.dt)}. To take over the state alone, use "
                "net.with_state(rec)."
            )

    def signal(self, variable: Variable, batch: Batch) -> Signal:
        array, layout = self._find(variable), variable.stored_layout
        if "lag" in layout.dims and array.sizes.get("lag", 0) > layout.shape[0]:
            array = array.isel(lag=slice(-layout.shape[0], None))
        found = tuple(array.sizes.get(dim) for dim in layout.dims)
        if found != layout.shape:
            raise RatesimError(
                f"In the recording, '{variable.key}' has the shape {dict(array.sizes)}, but this "
                f"network needs {dict(zip(layout.dims, layout.shape, strict=True))}. "
                + _SAME_STRUCTURE
            )
        what = f"The recorded '{variable.key}'"
        array = layout.arrange(array, what)
        dims = tuple(str(dim) for dim in array.dims if dim not in layout.dims)
        batch.add(array, dims, what)
        values = magnitude_in(array, variable.unit, what)
        flat = values if variable.is_listed else variable.flat(values)
        if isinstance(variable.wiring, Sparse) and np.count_nonzero(flat) < np.count_nonzero(
            values
        ):
            raise RatesimError(
                f"{what} has values at synapses that this network lacks. Was it wired with "
                "another seed?"
            )
        return Signal(dims, flat.reshape(prod(flat.shape[:-1]), 1, flat.shape[-1]))

    def has(self, variable: Variable) -> bool:
        node = self.tree.children.get(variable.owner)
        return node is not None and variable.name in node.data_vars

    def _find(self, variable: Variable) -> xr.DataArray:
        if variable.owner in self.tree.children:
            for array in self.tree.children[variable.owner].to_dataset().data_vars.values():
                if array.attrs.get("variable") == variable.name:
                    return array
        raise RatesimError(f"The recording has no final '{variable.key}'. {_SAME_STRUCTURE}")


def stimulus_marks(
    signal: Signal, dims: Sequence[str], labels: Mapping[str, xr.Variable], batch: Batch
) -> list[str]:
    """Eight hexadecimal digits for a time course, and eight for where along `dims` it is given."""
    times = crc32(np.ascontiguousarray(signal.starts, np.int64).data)
    courses = [crc32(np.ascontiguousarray(row, np.float64).data, times) for row in signal.data]
    sizes = {dim: batch.sizes[dim] for dim in (*signal.dims, *dims) if dim in batch.sizes}
    rows = xr.Variable(signal.dims, np.reshape(courses, [sizes[dim] for dim in signal.dims]))
    columns = [rows, *(labels[dim].to_base_variable() for dim in dims if dim in labels)]
    table = zip(
        *(column.set_dims(sizes).values.ravel().tolist() for column in columns), strict=True
    )
    return [f"{course:08x}{crc32(repr(place).encode()):08x}" for course, *place in table]


def take_state(model: Model, recording: Any) -> None:
    """Make a recording's final state and plastic weights the model's initial values."""
    start, batch = Start.read(recording), Batch()
    program = program_for(model, model.signs(), Variant(), (), ())
    recorded = {variable.key: variable for variable in declared_states(model)}
    for memory in program.hidden:
        source = program.system.memories.get(program.slot(memory))
        variable = source and find_variable(model, source.name)
        if variable and variable.attrs["kind"] in ("definition", "summed"):
            recorded[variable.key] = memory if start.has(memory) else variable
    for key, kept in recorded.items():
        variable = find_variable(model, key)
        flat, owner = start.signal(kept, batch).data[0, 0], model[variable.owner]
        if batch.size > 1:
            raise RatesimError(
                f"The recording holds {batch.size} final states, along {batch.dims}. Pick one, as "
                f"in rec.isel({batch.dims[0]}=0), or go on from all with run(start=rec)."
            )
        value: Any = flat.astype(np.float64)
        if isinstance(owner, Synapses) and variable.name == "w":
            limits = model.signs().constraint(owner)  # float32 can round a weight past its bound
            owner.set(
                "w", Connection(owner.connection.wiring, np.clip(value, limits.low, limits.high))
            )
            continue
        if variable.wiring is None:
            value = variable.shaped(value)
        else:
            value = Connection(variable.wiring, value).as_given()
        owner.set(variable.name, with_unit(value, variable.unit))
    labels, dims = start.selected() | batch.coords, start.attr("noise_dims") or ["trial"]
    places = (label_numbers(dim, np.ravel(labels[dim]))[0] for dim in dims if dim in labels)
    model.noise_seed = derived_seed(start.seed, start.step, *map(int, places))
