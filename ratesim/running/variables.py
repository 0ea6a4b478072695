"""A network's variables as users see them: named, with dimensions and a unit."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ratesim.description.layout import Layout
from ratesim.description.model import Model
from ratesim.description.population import Population
from ratesim.description.signs import Signs, ask_for_effect
from ratesim.description.synapses import SPLITS, Synapses
from ratesim.equations.parser import Kind
from ratesim.errors import RatesimError
from ratesim.plan.program import Plan, Slot
from ratesim.plan.system import System
from ratesim.units import ONE, Unit, unit_label
from ratesim.wiring import Sparse, Wiring

# Sparse values with more pairs than this are listed by synapse, and fixed weights are left out of
# a recording's final state.
LARGEST_MATRIX = 1 << 22


@dataclass(frozen=True, eq=False)
class Variable:
    owner: str
    name: str
    layout: Layout
    unit: Unit = ONE
    wiring: Wiring | None = None  # for a value at each synapse
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return f"{self.owner}.{self.name}"

    @property
    def is_listed(self) -> bool:
        return isinstance(self.wiring, Sparse) and prod(self.layout.shape) > LARGEST_MATRIX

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
        return Variable(name, part, population.layout, site.post.population.units[synapses.target])
    owner, part = model.find(key)
    attrs: dict[str, Any] = {"kind": str(owner.kind(part))}
    wiring = None
    if isinstance(owner, Synapses):
        if owner.tied_to is not None and part == "w":
            raise RatesimError(f"The weights of '{name}' belong to '{owner.tied_to.name}.w'.")
        wiring = owner.connection.wiring if owner.is_per_synapse(part) else None
    elif f"{name}.{part}" in model.summed_into():
        attrs["kind"] = "summed"
    return Variable(name, part, owner.layout_of(part), owner.units[part], wiring, attrs)


def carried_variables(model: Model, system: System) -> list[Variable]:
    """What a step hands to the next, besides the declared states: memories and histories."""
    found = []
    for memory, source in system.memories.items():
        owner, _, name = memory.name.partition(".")
        if owner == source.name.partition(".")[0]:
            original = find_variable(model, source.name)
        else:
            original = find_variable(model, f"{model[owner].tied_to.name}.w")
        found.append(Variable(owner, name, original.layout, original.unit, original.wiring))
    for history in system.histories:
        owner, _, name = history.ring.name.partition(".")
        stem = name.rpartition("(")[2].rstrip(")").removesuffix("_pre")
        unit = model[owner].site.pre.population.units[stem]
        lags = xr.Variable("lag", np.arange(history.depth, 0, -1), {"units": "1"})
        layout = Layout(
            ("lag", "sender"), (history.depth, history.source.space.size), {"lag": lags}
        )
        found.append(Variable(owner, name, layout, unit))
    return found


def twin_variables(variables: Iterable[Variable], plan: Plan) -> dict[Slot, list[Variable]]:
    """For each slot that is also carried in float64, three float32 terms that add up to that."""
    wide = {slot.name: slot for slot in plan.twinned.intersection(plan.carried)}
    return {
        wide[v.key]: [replace(v, name=f"digits{n}({v.name})", attrs={"term": n}) for n in range(3)]
        for v in variables
        if v.key in wide
    }


def float32_term(values: np.ndarray, number: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        for _ in range(number):
            values = values - values.astype(np.float32)
        return values.astype(np.float32)


def _default_names(owner: Population | Synapses, signs: Signs) -> list[str]:
    if isinstance(owner, Population):
        return list(owner.declared)
    # A value at each synapse is as large as the weights, so only state is taken unasked.
    own = [
        name
        for name in owner.declared
        if name != "w" and (owner.kind(name) is Kind.STATE or name in owner.shared)
    ]
    return [*(SPLITS[:2] if owner.target and signs.effect(owner) else ()), *own]


def recorded_variables(
    model: Model, record: Any, signs: Signs, inputs: Iterable[str] = ()
) -> list[Variable]:
    """What `record=` selects. An object stands for its default variables and its driven params."""
    given = [find_variable(model, key) for key in inputs]
    driven = [v for v in given if not v.wiring and v.name in model[v.owner].params]
    is_default = record is None or record is True
    if is_default:
        record = list(model.objects)
    elif isinstance(record, str | Population | Synapses):
        record = [record]
    elif not hasattr(record, "__iter__"):
        raise RatesimError(f"record must list names, as in ['E.r', 'I_to_E'], not {record!r}.")
    keys: list[str] = []
    for entry in record:
        name = entry.name if isinstance(entry, Population | Synapses) else entry
        is_object = isinstance(name, str) and name in model
        keys += [f"{name}.{v}" for v in _default_names(model[name], signs)] if is_object else [name]
        keys += [variable.key for variable in driven if variable.owner == name]
        owner = model[name] if is_object and not is_default else None
        if isinstance(owner, Synapses) and owner.target and not _default_names(owner, signs):
            keys.append(f"{name}.exc")  # which is all that it could be named for
    for key in keys:
        if isinstance(key, str) and "." not in key and not _is_bare_variable(model, key):
            model[key]  # raises, with the nearest object's name
    variables = [find_variable(model, key) for key in keys]
    for variable in variables:
        owner = model[variable.owner]
        if variable.name in SPLITS and isinstance(owner, Synapses) and not signs.effect(owner):
            raise ask_for_effect(owner, f", which '{variable.key}' needs")
    return list({variable.key: variable for variable in variables}.values())


def _is_bare_variable(model: Model, name: str) -> bool:
    return any(name in owner.units for owner in model.objects.values())


def final_variables(model: Model) -> list[Variable]:
    """The variables and parameters that a run's final state holds."""
    keys = []
    for name, population in model.populations.items():
        keys += [f"{name}.{key}" for key in population.units]
    for name, synapses in model.synapses.items():
        small = prod(synapses.connection.wiring.shape) <= LARGEST_MATRIX
        for key in synapses.declared:
            owned = key != "w" or synapses.tied_to is None
            if owned and (small or key in synapses.shared or synapses.kind(key) is Kind.STATE):
                keys.append(f"{name}.{key}")
    return [find_variable(model, key) for key in keys]
