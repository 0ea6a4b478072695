"""The table of a network's variables: each with its owner, role, unit and dimensions."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ratesim.description.connection import per_synapse
from ratesim.description.layout import Layout
from ratesim.description.model import Model
from ratesim.description.synapse_lines import SPLITS
from ratesim.description.synapses import Synapses
from ratesim.description.wiring import AnyWiring, Dense, Sparse
from ratesim.equations.parser import Kind
from ratesim.errors import RatesimError
from ratesim.units import ONE, Unit, unit_label

# Sparse values with more pairs than this are listed by synapse, and fixed weights are left out of
# a recording's final state.
LARGEST_MATRIX = 1 << 22


@dataclass(frozen=True, eq=False)
class Variable:
    owner: str
    name: str
    layout: Layout
    unit: Unit = ONE
    wiring: AnyWiring | None = None  # for a value at each synapse
    attrs: dict[str, Any] = field(default_factory=dict)
    is_split: bool = False  # a projection's excitation or inhibition

    @property
    def key(self) -> str:
        return f"{self.owner}.{self.name}"

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.wiring, Sparse)

    @property
    def is_listed(self) -> bool:
        return self.is_sparse and prod(self.layout.shape) > LARGEST_MATRIX

    @property
    def stored_layout(self) -> Layout:
        """The dimensions that it has in a recording."""
        if not (self.is_listed and isinstance(self.wiring, Sparse)):
            return self.layout
        ends = {"post": self.wiring.row_of, "pre": self.wiring.column_of}
        labels = {
            dim: xr.Variable("synapse", self.layout.coords[dim].values[units])
            for dim, units in ends.items()
        }
        return Layout(("synapse",), (self.wiring.size,), labels)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.wiring.size,) if self.wiring and self.is_listed else self.layout.shape

    def shaped(self, flat: np.ndarray) -> np.ndarray:
        """(..., size or 1) as (..., *stored_shape). An absent synapse reads 0."""
        size = self.wiring.size if self.wiring else prod(self.layout.shape)
        if flat.shape[-1] != size:
            flat = np.broadcast_to(flat, (*flat.shape[:-1], size))
        if self.wiring and not self.is_listed:
            return self.wiring.expand(flat)
        return flat.reshape((*flat.shape[:-1], *self.stored_shape))

    def flat(self, values: np.ndarray) -> np.ndarray:
        """(..., *layout.shape) as (..., size). Dimensions of length 1 stand for all."""
        split = values.ndim - len(self.layout.shape)
        leading = values.shape[:split]
        if prod(values.shape[split:]) == 1:
            return values.reshape(*leading, 1)
        values = np.broadcast_to(values, (*leading, *self.layout.shape))
        return self.wiring.flatten(values) if self.wiring else values.reshape(*leading, -1)

    def stored(self, model: Model) -> np.ndarray:
        """The model's own value, as (1, size or 1)."""
        owner = model[self.owner]
        if self.wiring and self.name == "w":
            return owner.connection.weights[None]
        value = owner.stored.get(self.name, np.zeros(()))
        flat = per_synapse(value, self.wiring) if self.wiring else value
        return np.asarray(flat, np.float64).reshape(1, -1)

    def described(self) -> dict[str, Any]:
        return {"units": unit_label(self.unit), "variable": self.name, **self.attrs}


def find_variable(model: Model, key: str) -> Variable:
    """What "object.variable" names, the E/I parts of synapses included."""
    name, _, part = str(key).partition(".")
    if part in SPLITS and name in model and isinstance(synapses := model[name], Synapses):
        if synapses.target is None:
            raise RatesimError(f"'{name}' has no (summed) line, so it has no '{part}'.")
        site = synapses.site
        population = (site.pre if part.endswith("_sent") else site.post).population
        unit = site.post.population.units[synapses.target]
        return Variable(name, part, population.layout, unit, is_split=True)
    if _is_delay(model, key):
        raise RatesimError(
            f"'{key}' is no variable: it is fixed for a whole run, and has no gradient. Give it as "
            "delay=, or in the inputs of run, simulator, settle or sweep."
        )
    owner, part = model.find(key)
    attrs: dict[str, Any] = {"kind": str(owner.kind(part))}
    wiring = None
    if isinstance(owner, Synapses):
        if owner.tied_to is not None and part == "w":
            raise RatesimError(f"The weights of '{name}' belong to '{owner.tied_to.name}.w'.")
        wiring = owner.connection.wiring if owner.is_per_synapse(part) else None
    elif f"{name}.{part}" in model.summed:
        attrs["kind"] = "summed"
    return Variable(name, part, owner.layout_of(part), owner.units[part], wiring, attrs)


def _is_delay(model: Model, key: str) -> bool:
    name, _, part = str(key).partition(".")
    owner = model[name] if part == "delay" and name in model else None
    return isinstance(owner, Synapses) and part not in owner.units


def find_input(model: Model, key: str) -> Variable:
    """What a key of `inputs` names: a variable, or a projection's delay."""
    if not _is_delay(model, key):
        return find_variable(model, key)
    name, _, part = key.partition(".")
    synapses = model[name]
    attrs, wiring = {"kind": "delay"}, synapses.connection.wiring
    if synapses.tied_to or not isinstance(wiring, Dense | Sparse):
        return Variable(name, part, Layout(), model.clock.unit, None, attrs)
    return Variable(name, part, synapses.layout_of("w"), model.clock.unit, wiring, attrs)


def check_can_be_given(model: Model, variable: Variable, is_timed: bool) -> None:
    owner, key = model[variable.owner], variable.key
    if variable.is_split:
        raise RatesimError(f"'{key}' follows from the weights, so it can be recorded but not set.")
    if isinstance(owner, Synapses) and variable.name == "w" and owner.normalize:
        raise RatesimError(
            f"'{owner.name}' is normalised, so its weights can only be set on the synapses, before "
            "a run."
        )
    if is_timed and variable.attrs["kind"] == "delay":
        raise RatesimError(f"'{key}' can differ over a batch, but cannot vary in time.")
    if is_timed and owner.kind(variable.name) is Kind.STATE:
        raise RatesimError(
            f"'{key}' is a state, so an input sets its initial value and has no time. To drive "
            "it, add a parameter to its equation."
        )
    if is_timed and owner.has_flag(variable.name, "constant"):
        raise RatesimError(f"'{key}' is flagged (constant), so it cannot vary in time.")
    if is_timed and variable.name in owner._links:
        raise RatesimError(f"'{key}' is linked to {owner._links[variable.name]!r}. Drive that.")
    if is_timed and variable.attrs["kind"] in ("definition", "summed"):
        source = "its synapses" if variable.attrs["kind"] == "summed" else "its definition"
        raise RatesimError(
            f"'{key}' is set by {source} at every step, so an input would be lost. Declare "
            "another parameter for the input, and add it in the equations."
        )
