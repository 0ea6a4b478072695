"""Plans, kept from call to call. A plan holds no value of the model, so editing one is safe."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from ratesim.description.admission import check_weights_are_read
from ratesim.description.model import Model
from ratesim.description.signs import Signs
from ratesim.description.synapses import Synapses
from ratesim.description.variables import Variable, find_variable
from ratesim.equations.expression import Call
from ratesim.plan.build import build_plan
from ratesim.plan.lowering import is_settable, lower, unsettable
from ratesim.plan.passes.precision import Precision
from ratesim.plan.program import Plan, Reduce, Slot
from ratesim.plan.system import System, Variant, lesion_name
from ratesim.running.selection import (
    carried_variables,
    final_variables,
    recorded_variables,
    twin_variables,
)
from ratesim.units import split_unit

_MOST_KEPT = 16

Rules = Callable[[System], Iterable[Slot]]  # hashable, and equal if they add the same


@dataclass(frozen=True, eq=False)
class Program:
    system: System
    plan: Plan
    recorded: list[Variable]
    hidden: list[Variable]  # memories and histories
    final: list[Variable]
    more: Any  # what `more_results` gave
    twins: dict[Slot, list[Variable]] = field(default_factory=dict)  # their terms are in `final`
    _made: dict[Any, Any] = field(default_factory=dict)

    def slot(self, variable: Variable) -> Slot:
        return self._twin_slots.get(variable.key) or self.system.slots[variable.key]

    def in_float32(self, values: Mapping[str, Any]) -> "Program":
        """With a wide twin for whatever these values, by name, make too slow for float32."""
        if Precision not in self._made:
            self._made[Precision] = Precision(self.plan)
        if (plan := self._made[Precision].plan_for(values)) not in self._made:
            twins = twin_variables(self.final, plan)
            final = [*self.final, *(term for terms in twins.values() for term in terms)]
            self._made[plan] = replace(self, plan=plan, final=final, twins=twins, _made={})
        return self._made[plan]

    @cached_property
    def _twin_slots(self) -> dict[str, Slot]:
        return {term.key: slot.twin for slot, terms in self.twins.items() for term in terms}


def program_for(
    model: Model,
    signs: Signs,
    variant: Variant,
    given: Collection[str],
    record: Any,
    at_end: Any = None,
    more_results: Rules | None = None,
) -> Program:
    """`at_end` lists what the final state holds beside the variables. With None there is none."""
    check_weights_are_read(model.synapses.values(), given)
    recorded = recorded_variables(model, record, signs, given)
    extra = None if at_end is None else recorded_variables(model, at_end, signs)
    split = {variable.owner for variable in (*recorded, *(extra or ())) if variable.is_split}
    effects = {name: signs.effect(model[name]) for name in sorted(split)}
    key = (
        _structure(model), variant, tuple(given), tuple(effects.items()), signs.dale_factors(),
        tuple(v.key for v in recorded), None if extra is None else tuple(v.key for v in extra),
        more_results,
    )  # fmt: skip
    program = model.programs.pop(key, None)
    if program is None:
        system = lower(model, variant, effects, signs)
        if model.follows_format1:
            _count_lesioned_units(model, system)
        for name in given:
            if not is_settable(system, system.slots[name]):
                raise unsettable(system, system.slots[name])
        hidden = carried_variables(model, system)
        listed = [] if extra is None else [*final_variables(model), *extra, *hidden]
        final = list({variable.key: variable for variable in listed}.values())
        results = [system.slots[variable.key] for variable in final]
        results += (more := more_results(system) if more_results else ())
        plan = build_plan(system, model.method, [system.slots[v.key] for v in recorded], results)
        program = Program(system, plan, recorded, hidden, final, more)
    model.programs[key] = program
    for stale in list(model.programs)[:-_MOST_KEPT]:
        model.programs.pop(stale, None)
    return program


def stored_values(model: Model, program: Program) -> dict[Slot, np.ndarray]:
    """The plan's own constants, and the model's values as they are now."""
    values = dict(program.system.values)
    for slot in program.system.declared:
        values[slot] = find_variable(model, slot.name).stored(model)
        if not is_settable(program.system, slot) and values[slot].any():
            raise unsettable(program.system, slot)
    return values


def _count_lesioned_units(model: Model, system: System) -> None:
    """In `sum`, `mean` and `max`, as the first release did."""
    masks = [lesion_name(name, n) for name, own in model.lesions.items() for n in range(len(own))]
    slots = {system.slots.get(name) for name in masks}
    for source in [rule.operand for rule in system.rules.values() if isinstance(rule, Reduce)]:
        rule = system.rules.get(source)
        while rule and isinstance(term := rule.operand, Call) and term.arguments[0] in slots:
            rule = system.rules[rule.target] = replace(rule, operand=term.arguments[2])


def _structure(model: Model) -> tuple:
    """All that a plan depends on and that can change once a network is made."""
    lesions = tuple((name, len(masks)) for name, masks in model.lesions.items())
    forms = map(_form, model.synapses.values())
    return model.clock, model.method, model.follows_format1, lesions, *forms


def _form(synapses: Synapses) -> tuple:
    delay = split_unit(synapses.delay)[0]
    delay = delay.tocsr().data if scipy.sparse.issparse(delay) else delay
    lags = zlib.crc32(np.ascontiguousarray(delay).data) if np.ndim(delay) else delay
    return synapses.connection.wiring, lags, *map(synapses.is_per_synapse, synapses.units)
