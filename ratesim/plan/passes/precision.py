"""Decide which states float32 cannot hold.

Each step rounds a state by up to 6e-8 of its size. A leak forgets those errors, so they add up to
6e-8 over the share that leaks in a step. Where that share is small, the state must be wide.
"""

import operator
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from ratesim.equations.expression import UNITY, ZERO, Call, Expression, Number, call
from ratesim.equations.linearity import linear_coefficient
from ratesim.equations.numeric import evaluate
from ratesim.plan.ordering import needed
from ratesim.plan.passes.widen import widened
from ratesim.plan.program import Assign, At, Gather, Load, Plan, Slot, StepSize, Window

LEAST_LEAK = 2.0**-11
# Wide weights take three times the memory. So a rule that leaks with activity, as Oja's does, is
# judged at an activity of 1, and may leak less.
LEAST_ACTIVE_LEAK = 2.0**-14

# The arguments that a limit or a choice may pass on.
_PASSES = {"where": (1, 2), "minimum": (0, 1), "maximum": (0, 1), "clip": (0, 0), "mod": (0, 0)}


class Precision:
    """Adapts one plan to each run's values. What it makes is kept for the next."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._leaks, self._widened = plan, _leaks(plan), cache(partial(widened, plan))
        self._rules = {op.target: op for op in (*plan.setup, *plan.step)}

    def plan_for(self, values: Mapping[str, Any]) -> Plan:
        """`values` are by name. No state is read, so joined runs agree."""
        # An input could be anything, so a leak that depends on one does not count.
        idle, active = (partial(self._value, values, level, np.nan, {}) for level in (0.0, 1.0))
        slow = set()
        with np.errstate(all="ignore"):
            for state, leak in self._leaks:
                low, high, least = idle(leak), active(leak), LEAST_LEAK
                if state.space.wiring and (low < high).any():
                    low, least = high, LEAST_ACTIVE_LEAK
                if not ((np.minimum(low, high) >= least) & (low < np.inf)).all():
                    slow.add(state)
            for memory, source in self._plan.memories.items():  # may creep through a nonlinearity
                step = np.abs(self._value(values, 1.0, 1.0, {}, source) - 1)
                if ((step > 0) & (step < LEAST_LEAK)).any():
                    slow.add(memory)
        return self._widened(frozenset(slow))

    def _value(
        self, values: Mapping[str, Any], level: float, loads: float, known: dict, node: Expression
    ) -> Any:
        """With the time and all states and sums at `level`, and inputs and noise at `loads`."""
        inner = partial(self._value, values, level, loads, known)
        if node not in known:
            rule = self._rules.get(node, node) if isinstance(node, Slot) else node
            match rule:
                case Call() | Number():
                    value = evaluate(rule, inner, operator.call)
                case Assign(target, operand) if target not in self._plan.carried:
                    value = inner(operand)
                case (
                    At(slot) | Window(_, slot) | Gather(_, slot)
                ):  # the weakest unit stands for all
                    value = np.ravel(inner(slot))[np.argmin(np.abs(inner(slot)))]
                case Slot(name):
                    value = values[name]
                case StepSize():
                    value = self._plan.clock.dt
                case _:
                    value = loads if isinstance(rule, Load) else level
            known[node] = np.asarray(value, np.float64)
        return known[node]


def _leaks(plan: Plan) -> set[tuple[Slot, Expression]]:
    """The share of each state and memory that a step takes away, on either side of any choice."""
    found: set[tuple[Slot, Expression]] = set()
    for state, result in {**plan.rates, **plan.memories}.items():
        rules = needed(plan.evaluate + plan.derive, [result])
        for side in (0, 1):
            known: dict[Expression, Expression | None] = {state: UNITY}
            for rule in rules:
                if isinstance(rule, Assign):
                    known[rule.target] = linear_coefficient(_on_side(rule.operand, side), known.get)
            slope = known.get(result) or ZERO
            if state in plan.rates:
                found.add((state, call("neg", call("mul", slope, StepSize()))))
            else:
                found.add((state, call("abs", call("sub", UNITY, slope))))
    return found


def _on_side(node: Expression, side: int) -> Expression:
    if not isinstance(node, Call):
        return node
    if node.function in _PASSES:
        return _on_side(node.arguments[_PASSES[node.function][side]], side)
    return call(node.function, *(_on_side(argument, side) for argument in node.arguments))
