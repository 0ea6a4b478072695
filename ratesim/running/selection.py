"""Which variables a run records, carries from step to step, and keeps at its end."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ratesim.backends.buffers import allocate
from ratesim.description.layout import Layout
from ratesim.description.low_rank import MOST_SPLIT_UNASKED, LowRank
from ratesim.description.model import Model
from ratesim.description.population import Population
from ratesim.description.signs import Signs, ask_for_effect
from ratesim.description.synapse_lines import SPLITS
from ratesim.description.synapses import Synapses
from ratesim.description.variables import LARGEST_MATRIX, Variable, find_input, find_variable
from ratesim.equations.parser import Kind
from ratesim.errors import RatesimError
from ratesim.plan.program import Plan, Slot
from ratesim.plan.system import System

_CACHED = 1 << 14  # values that are worked on at once


def _lasts(owner: Population | Synapses, name: str) -> bool:
    is_learned = isinstance(owner, Synapses) and name == "w" and owner.is_plastic
    return is_learned or owner.kind(name) is Kind.STATE


def declared_states(model: Model) -> list[Variable]:
    return [
        find_variable(model, f"{name}.{key}")
        for name, owner in model.objects.items()
        for key in owner.declared
        if _lasts(owner, key)
    ]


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
    flat, term = values.reshape(-1), allocate((values.size,), np.float32)
    with np.errstate(all="ignore"):
        for first in range(0, values.size, _CACHED):
            rest = flat[first : first + _CACHED]
            for _ in range(number):
                rest = rest - rest.astype(np.float32)
            term[first : first + _CACHED] = rest
    return term.reshape(values.shape)


def _default_names(owner: Population | Synapses, signs: Signs) -> list[str]:
    if isinstance(owner, Population):
        return list(owner.declared)
    # A value at each synapse is as large as the weights, so only state is taken unasked.
    own = [
        name
        for name in owner.declared
        if name != "w" and (owner.kind(name) is Kind.STATE or name in owner.shared)
    ]
    wiring = owner.connection.wiring
    is_costly = isinstance(wiring, LowRank) and wiring.synapse_count > MOST_SPLIT_UNASKED
    return [*(SPLITS[:2] if owner.target and not is_costly and signs.effect(owner) else ()), *own]


def recorded_variables(
    model: Model, record: Any, signs: Signs, inputs: Iterable[str] = ()
) -> list[Variable]:
    """What `record=` selects. An object stands for its default variables and its driven params."""
    given = [find_input(model, key) for key in inputs]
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
        if variable.is_split and not signs.effect(model[variable.owner]):
            raise ask_for_effect(model[variable.owner], f", which '{variable.key}' needs")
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
            if owned and (small or key in synapses.shared or _lasts(synapses, key)):
                keys.append(f"{name}.{key}")
    return [find_variable(model, key) for key in keys]
