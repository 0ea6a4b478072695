"""Take up a network's state from where a recording ended."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ratesim.description.connection import Connection
from ratesim.description.model import Model
from ratesim.description.synapses import Synapses
from ratesim.equations.parser import Kind
from ratesim.errors import RatesimError
from ratesim.plan.lowering import lower
from ratesim.plan.system import Variant
from ratesim.running.batch import Batch
from ratesim.running.inputs import Signal
from ratesim.running.variables import Variable, find_variable
from ratesim.storage.netcdf import check_format
from ratesim.units import conversion, magnitude_in, parse_unit, with_unit
from ratesim.wiring import Sparse

_SAME_STRUCTURE = "It must come from a network with the same objects, sizes and variables."


@dataclass(frozen=True)
class Start:
    """A recording's final state: `rec["final"]`, or the result of `settle`."""

    tree: xr.DataTree
    step: int
    seed: int

    @classmethod
    def read(cls, recording: Any) -> "Start":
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
        return cls(tree, int(tree.attrs["step"]), int(tree.attrs["seed"]))

    def check_clock(self, model: Model) -> None:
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
        return variable.name in self.tree.children[variable.owner].data_vars

    def _find(self, variable: Variable) -> xr.DataArray:
        if variable.owner in self.tree.children:
            for array in self.tree.children[variable.owner].to_dataset().data_vars.values():
                if array.attrs.get("variable") == variable.name:
                    return array
        raise RatesimError(f"The recording has no final '{variable.key}'. {_SAME_STRUCTURE}")


def declared_states(model: Model) -> list[Variable]:
    return [
        find_variable(model, f"{name}.{key}")
        for name, owner in model.objects.items()
        for key in owner.declared
        if owner.kind(key) is Kind.STATE
    ]


def take_state(model: Model, recording: Any) -> None:
    """Make a recording's final state and plastic weights the model's initial values."""
    start, batch = Start.read(recording), Batch()
    sources = [find_variable(model, s.name) for s in lower(model, Variant()).memories.values()]
    computed = [v for v in sources if v.attrs["kind"] in ("definition", "summed")]
    for variable in declared_states(model) + computed:
        flat, owner = start.signal(variable, batch).data[0, 0], model[variable.owner]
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
