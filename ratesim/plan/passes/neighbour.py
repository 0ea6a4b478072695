"""Carry a neighbouring trajectory along, and sum how fast the two part."""

from dataclasses import replace
from typing import NamedTuple

from ratesim.equations.expression import ZERO, Expression, Number, call, total
from ratesim.plan.program import SCALAR, Assign, Load, Operation, Operations, Plan, Reduce, Slot

GROWTH = Slot("(growth)", SCALAR)


class Beside(NamedTuple):
    """The slots that go with one of the state's."""

    neighbour: Slot
    size: Slot


def beside(slot: Slot) -> Beside:
    return Beside(*(Slot(f"{slot.name} ({role})", slot.space) for role in Beside._fields))


def with_neighbour(plan: Plan, gap: float) -> Plan:
    """A plan with no noise, whose every step pulls the neighbour back to the distance `gap`.

    Each difference counts relative to size + |state|, so that rounding never swamps it. `GROWTH`
    sums the logarithms of the distance over `gap`.
    """
    means = {noise.slot: Number(0.5 * noise.uniform) for noise in plan.noises}
    twins = {slot: beside(slot).neighbour for slot in plan.varying}

    def doubled(operations: Operations) -> Operations:
        quiet = [
            Assign(o.target, means[o.target]) if isinstance(o, Load) else o for o in operations
        ]
        return tuple(each for op in quiet for each in (op, op.renamed(twins)))

    measure: list[Operation] = []
    pull: list[Operation] = []
    sums: list[Expression] = []
    stretch = Slot("(stretch)", SCALAR)
    for slot in plan.carried:
        twin, size = beside(slot)
        apart, reach = call("sub", twin, slot), call("add", size, call("abs", slot))
        squares = Slot(f"{slot.name} (squares)", slot.space)
        sums.append(summed := Slot(f"{slot.name} (sum of squares)", SCALAR))
        measure.append(Assign(squares, call("pow", call("div", apart, reach), Number(2.0))))
        measure.append(Reduce(summed, squares, "sum"))
        pulled = call("where", call("gt", stretch, ZERO), call("div", apart, stretch), ZERO)
        pull.append(Assign(twin, call("add", slot, pulled)))
    measure.append(Assign(stretch, call("div", call("sqrt", total(sums)), Number(gap))))
    measure.append(Assign(GROWTH, call("add", GROWTH, call("log", stretch))))
    memories = {twins[slot]: twins.get(source, source) for slot, source in plan.memories.items()}
    return replace(
        plan,
        evaluate=doubled(plan.evaluate),
        derive=doubled(plan.derive),
        advance=(*doubled(plan.advance), *measure, *pull),
        rates={**plan.rates, **{twins[slot]: twins[rate] for slot, rate in plan.rates.items()}},
        memories={**plan.memories, **memories, GROWTH: GROWTH},
        noises=(),
    )
