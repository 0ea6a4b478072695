"""Keep in float64 what float32 would lose: the time, and states that gather small increments.

Such an array gets a wide twin. The ordinary one stays, for products, reductions and recordings.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from ratesim.equations.expression import Call, Expression, Number, call
from ratesim.equations.functions import COMPARISONS
from ratesim.plan import program as ops
from ratesim.plan.ordering import needed
from ratesim.plan.program import At, Delayed, Exact, Operation, Plan, Slot, StepSize, Time

# Functions that depend on a large argument's last digits, and those whose result is large too.
_BOTH = ("add", "sub", "mod", "floor", "ceil", "int")
_NEED_DIGITS = {*_BOTH, *COMPARISONS, "sin", "cos", "tan"}
_KEEP_SIZE = {*_BOTH, "mul", "neg", "abs", "relu", "minimum", "maximum", "clip", "pow", "sqrt"}

_PARTS = ("prime", "setup", "evaluate", "observe", "close", "derive", "advance")


def widened(plan: Plan, slow: Collection[Slot]) -> Plan:
    """The plan for a run in float32, in which the `slow` states and memories are wide."""
    widener = _Widener(plan, slow)
    both = {
        name: tuple(new for op in getattr(plan, name) for new in widener.versions(op))
        for name in _PARTS
    }
    # Nearly every array now has both versions. Only those that something reads are kept.
    wanted, count = {*plan.carried, *plan.recorded, *plan.results}, -1
    while len(wanted) > count:
        count = len(wanted)
        kept: dict[str, Any] = {name: needed(part, wanted) for name, part in both.items()}
        wanted.update(slot for part in kept.values() for op in part for slot in op.reads())
    histories = [twin for twin in widener.histories.values() if twin.ring in wanted]
    twinned = frozenset(slot for slot in (*plan.values, *plan.carried) if slot.twin in wanted)
    return replace(plan, **kept, histories=(*plan.histories, *histories), twinned=twinned)


def _is_copy(op: Operation) -> bool:
    is_picked = isinstance(op, ops.Gather) and op.is_local and op.by is None
    return is_picked or isinstance(op, ops.Window | ops.Push | ops.Recall)


class _Widener:
    def __init__(self, plan: Plan, slow: Collection[Slot]) -> None:
        operations = (*plan.prime, *plan.setup, *plan.step)
        self._states = {*plan.rates, *plan.memories}
        self._narrow = {
            op.target for op in operations if not (isinstance(op, ops.Assign) or _is_copy(op))
        }
        self._large, count = set(slow), -1  # what can grow far beyond the changes that matter
        ordinary = {*self._narrow, *plan.rates, *plan.rates.values()}
        while len(self._large) > count:
            count = len(self._large)
            self._large |= {op.target for op in operations if self._is_large(op.operand)} - ordinary
        self._narrow |= set(plan.carried) - self._large
        for op in operations:
            if _is_copy(op) and op.operand in self._narrow:
                self._narrow.add(op.target)
        self.histories = {
            h: replace(h, ring=h.ring.twin, source=h.source.twin) for h in plan.histories
        }

    def versions(self, op: Any) -> Iterator[Operation]:
        """The operation for its target's twin, if there is one, and then that for the target."""
        if op.target not in self._narrow:
            wide = replace(op, target=op.target.twin, operand=self._in_float64(op.operand))
            has_ring = isinstance(op, ops.Push | ops.Recall)
            yield replace(wide, history=self.histories[op.history]) if has_ring else wide
        if op.target in self._states and op.target not in self._narrow:
            yield replace(op, operand=call("float32", op.target.twin))
        else:
            yield replace(op, operand=self._in_float32(op.operand))

    def _is_large(self, node: Expression | None) -> bool:
        match node:
            case Call("div", (numerator, divisor)):
                return self._is_large(numerator) and not self._is_large(divisor)
            case Call("where", (_, *choices)):
                return any(map(self._is_large, choices))
            case Call(function, arguments):
                return function in _KEEP_SIZE and any(map(self._is_large, arguments))
            case At(slot) | Delayed(ops.History(slot)):
                return slot in self._large
        return isinstance(node, Time) or node in self._large

    def _in_float32(self, node: Expression) -> Expression:
        if not isinstance(node, Call):
            return node
        if node.function in _NEED_DIGITS and any(map(self._is_large, node.arguments)):
            return call("float32", self._in_float64(node))
        return call(node.function, *map(self._in_float32, node.arguments))

    def _in_float64(self, node: Expression) -> Expression:
        match node:
            case Call("pow", (base, Number(exponent))) if exponent in range(-8, 9):
                return call("pow", self._in_float64(base), Number(exponent))
            case Call(function, arguments):
                wide = call(function, *map(self._in_float64, arguments))
                return call("float64", wide) if function in COMPARISONS else wide
            case Number() | Time() | StepSize():
                return Exact(node)
            case At(slot, side) if slot not in self._narrow:
                return At(slot.twin, side)
            case Delayed(history) if history.ring not in self._narrow:
                return Delayed(self.histories[history])
            case Slot() if node not in self._narrow:
                return node.twin
        return call("float64", node)
