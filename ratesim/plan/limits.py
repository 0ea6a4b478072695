"""What overrides a population's equations: links, bounds, resets and clamps."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ratesim.description.component import Bounds
from ratesim.equations.dimensions import rescale
from ratesim.equations.expression import UNITY, ZERO, Expression, Number, call
from ratesim.equations.functions import names_outside_reductions
from ratesim.equations.parser import Equation
from ratesim.errors import RatesimError
from ratesim.plan.program import (
    SCALAR,
    Assign,
    Gather,
    Load,
    Picks,
    Reduce,
    Slot,
    Space,
    StepSize,
    Window,
)
from ratesim.plan.scope import PopulationScope, Scope, silenced
from ratesim.plan.system import System, clamp_name
from ratesim.units import conversion


def lower_links(scope: Scope, populations: Mapping[str, PopulationScope]) -> None:
    for name, link in scope.owner._links.items():
        sender, slot = populations[link.source.name], scope.variables[name]
        value: Expression = sender.variables[link.variable]
        if link.variable not in sender.owner.shared:
            value = _sent(scope, sender, name, value)
        elif sender.lesions:  # a shared value is sent while any unit is intact
            value = call("where", _sent(scope, sender, name, UNITY), value, ZERO)
        factor = conversion(link.unit, scope.owner.units[name]) or 1
        scope.system.add(Assign(slot, rescale(value, factor), line=scope.owner.declared[name].line))


def _sent(scope: Scope, sender: PopulationScope, name: str, value: Expression) -> Slot:
    """A value of a link's intact units, in the space of its reader. For one number, the largest."""
    system, link, space = scope.system, scope.owner._links[name], scope.variables[name].space
    whole = system.array(scope.key(f"({name} sent)"), sender.space, silenced(value, sender.lesions))
    own = Space(scope.key(f"({name} source)"), link.source.size) if link.is_one else space
    part, span = system.slot(scope.key(f"({name} part)"), own), link.source.span
    if isinstance(span, slice):
        system.add(Window(part, whole, span.start))
    else:
        system.add(Gather(part, whole, Picks.single(span)))
    if not link.is_one:
        return part
    return system.add(Reduce(system.slot(scope.key(f"({name} for all)"), SCALAR), part, "max"))


def lower_limits(scope: PopulationScope, clamps: Mapping[str, int]) -> None:
    """After a step come the bounds, then the reset within those bounds, and last the clamps."""
    system = scope.system
    for name, bounds in scope.owner._limits.items():
        slot = scope.variables[name]
        if slot in system.derivatives:
            system.after_step.append(Assign(slot, _within(slot, bounds)))
            system.bounds[slot] = bounds
        else:
            rule = system.rules[slot]
            assert isinstance(rule, Assign)
            system.add(replace(rule, operand=_within(rule.operand, bounds)))
    if event := scope.owner._event:
        reads = names_outside_reductions(event.condition.expression)
        space = scope.space if any(map(scope.differs_by_unit, reads)) else SCALAR
        met = system.slot(scope.key("(threshold)"), space)
        test = scope.guarded(event.condition, scope.lowered, event.condition)
        system.after_step.append(Assign(met, test, line=event.condition.line))
        for statement in event.statements:
            scope.guarded(statement, _reset, scope, statement, met)
    for name, slot in scope.variables.items():
        for position in range(clamps.get(slot.name, 0)):
            _clamp(system, slot, position, scope.is_integrated(name))


def as_flow(system: System) -> System:
    """With bounds and clamps in the rates of change, so that their fixed points are the run's."""
    derivatives = dict(system.derivatives)

    def rate_to(target: Expression, state: Slot) -> Expression:
        return call("div", call("sub", target, state), StepSize())

    for state, bounds in system.bounds.items():
        rate = derivatives[state].operand
        for function, bound in zip(("maximum", "minimum"), bounds, strict=True):
            if np.isfinite(bound):
                rate = call(function, rate, rate_to(Number(bound), state))
        derivatives[state] = replace(derivatives[state], operand=rate)
    for state, mask, value in system.clamped:
        rate = call("where", mask, rate_to(value, state), derivatives[state].operand)
        derivatives[state] = replace(derivatives[state], operand=rate)
    return replace(system, derivatives=derivatives)


def _within(value: Expression, bounds: Bounds) -> Expression:
    low, high = bounds
    value = call("maximum", value, Number(low)) if low > -np.inf else value
    return call("minimum", value, Number(high)) if high < np.inf else value


def _reset(scope: PopulationScope, statement: Equation, met: Slot) -> None:
    slot, value = scope.variables[statement.name], scope.lowered(statement)
    if slot.space is SCALAR and met.space is not SCALAR:
        raise RatesimError(
            f"'{statement.name}' is (shared), but the threshold is tested for each unit. Test the "
            "whole population, as in 'max(r) > 1'."
        )
    if statement.name in scope.owner._limits:
        value = _within(value, scope.owner._limits[statement.name])
    scope.system.after_step.append(Assign(slot, call("where", met, value, slot), line=scope.line))


def _clamp(system: System, slot: Slot, position: int, is_state: bool) -> None:
    """A state is set as the step before ends, from signals that run one step ahead."""

    def signal(part: str) -> Slot:
        own = system.constant(clamp_name(slot.name, position, part), slot.space, 0.0)
        return system.add(Load(own)) if own.name in system.variant.timed else own

    mask, value = signal("units"), signal("value")
    system.clamp_masks.add(mask)
    if not is_state:
        rule = system.rules[slot]
        assert isinstance(rule, Assign)
        system.add(replace(rule, operand=call("where", mask, value, rule.operand)))
        return
    rate = system.derivatives[slot]
    system.derivatives[slot] = replace(rate, operand=call("where", mask, ZERO, rate.operand))
    ahead = signal("next units"), signal("next value")
    system.after_step.append(Assign(slot, call("where", *ahead, slot)))
    system.clamped.append((slot, mask, value))
