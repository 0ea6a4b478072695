"""Record each variable's sum over a window of steps, in place of its value at one."""

from dataclasses import replace

import numpy as np

from ratesim.equations.expression import call
from ratesim.plan.program import SCALAR, Assign, Load, Plan, Slot

OPENS = Slot("(window opens)", SCALAR)  # loaded: 1 at a window's first step


def with_window_sums(plan: Plan) -> Plan:
    """A sum is carried, so what a window's first step records is that of the window before."""
    sums = {source: _sum_of(source) for source in plan.sampled}
    if not sums:
        return plan
    adding = [
        Assign(total, call("where", OPENS, source, call("add", total, source)))
        for source, total in sums.items()
    ]
    return replace(
        plan,
        values={**plan.values, **{total: np.zeros((1, 1)) for total in sums.values()}},
        evaluate=(Load(OPENS), *plan.evaluate, *plan.observe),
        observe=(),
        advance=(*adding, *plan.advance),
        memories={**plan.memories, **{total: total for total in sums.values()}},
        recorded=tuple(sums.get(slot, slot) for slot in plan.recorded),
        window_sums={total: source for source, total in sums.items()},
    )


def _sum_of(source: Slot) -> Slot:
    owner, _, name = source.name.partition(".")
    return Slot(f"{owner}.window_sum({name})", source.space)
