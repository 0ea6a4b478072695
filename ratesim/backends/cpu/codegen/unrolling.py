"""Write out a circuit of a few units, so that its whole step is one loop over the batch.

Calling a stage would take longer than the few terms of its sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from ratesim.description.wiring import Dense
from ratesim.equations.expression import ZERO, Call, Expression, Number, call, map_leaves, total
from ratesim.plan.program import (
    Assign,
    At,
    Operation,
    Operations,
    Plan,
    Product,
    Push,
    Recall,
    Reduce,
    Slot,
    Space,
    SynapseSum,
    Window,
)

MOST_UNITS = 2  # in a population. With more, a batch is quicker as arrays of units.
_MOST_VALUES = 256  # that a step computes, since each takes its time to compile


@dataclass(frozen=True)
class Entry(At):
    """One value of an array. Of one that `is_shared`, every batch element reads the first row."""

    index: int = 0
    is_shared: bool = False


@dataclass(frozen=True)
class Unrolled(Assign):
    """The operand's arguments are the target's values, one by one."""

    operand: Call


def is_tiny(plan: Plan) -> bool:
    """Without any sum, the ordinary loops are as quick."""
    mixing = [op for op in plan.evaluate if isinstance(op, Product | SynapseSum | Reduce)]
    written = [op for op in plan.step if not isinstance(op, Recall | Push)]
    rings = {history.ring for history in plan.histories}
    slots = {slot for op in written for slot in (op.target, *op.reads())}
    return (
        bool(mixing)
        and rings.isdisjoint(slots)
        and all(_is_short(slot.space) for slot in slots)
        and sum(op.target.space.size for op in written) <= _MOST_VALUES
    )


def _is_short(space: Space) -> bool:
    if space.wiring is None:
        return space.size <= MOST_UNITS
    return isinstance(space.wiring, Dense) and max(space.wiring.shape) <= MOST_UNITS


def unrolled(part: Operations) -> list[Operation]:
    return [
        Unrolled(op.target, Call("values", tuple(values)), line=op.line)
        if (values := _values(op))
        else op
        for op in part
    ]


def _values(operation: Operation) -> list[Expression]:
    """None at all for what keeps its operator."""
    places = range(operation.target.space.size)
    match operation:
        case Assign(target, expression):
            return [_at(expression, target.space, k) for k in places]
        case SynapseSum(_, expression, over, into):
            return [total(_at(expression, over, k) for k in line) for line in _lines(over, into)]
        case Product(_, source, weight, into, part) if type(operation) is Product:
            return [_product(source, weight, line, part) for line in _lines(weight.space, into)]
        case Reduce(_, source, function):
            terms: list[Expression] = [Entry(source, "row", k) for k in range(source.space.size)]
            if function == "max":
                return [reduce(lambda a, b: call("maximum", a, b), terms)]
            return [call("div", total(terms), Number(len(terms) if function == "mean" else 1))]
        case Window(_, source, offset):
            inside = range(source.space.size)
            return [
                Entry(source, "row", k + offset) if k + offset in inside else ZERO for k in places
            ]
    return []


def _lines(space: Space, into: str) -> list[range]:
    """The synapses that add to each unit."""
    assert isinstance(space.wiring, Dense)
    rows, columns = space.wiring.rows, space.wiring.columns
    if into == "row":
        return [range(row * columns, (row + 1) * columns) for row in range(rows)]
    return [range(column, rows * columns, columns) for column in range(columns)]


def _product(source: Slot, weight: Slot, line: Sequence[int], part: str) -> Expression:
    pairs = [(Entry(weight, "row", k, True), Entry(source, "row", n)) for n, k in enumerate(line)]
    if part == "all":
        start: Expression = ZERO
        return reduce(lambda before, pair: call("fma", *pair, before), pairs, start)
    limit = "maximum" if part == "positive" else "minimum"
    return total(call(limit, call("mul", *pair), ZERO) for pair in pairs)


def _at(expression: Expression, space: Space, place: int) -> Expression:
    def entry(leaf: Expression) -> Expression:
        if isinstance(leaf, At):
            assert space.wiring is not None
            row, column = divmod(place, space.wiring.columns)
            return Entry(leaf.slot, "row", row if leaf.side == "row" else column)
        if isinstance(leaf, Slot):
            return Entry(leaf, "row", place if leaf.space.size > 1 else 0)
        return leaf

    return map_leaves(expression, entry)
