"""Take out of the time loop what no state depends on, or what depends on none.

Those operations then serve many steps at once, with steps and trials as one long batch. Input and
readout projections and the gradients of weights so become a few large products.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from ratesim.plan import program as ops
from ratesim.plan.program import Assign, Operation, Operations, Plan, Slot

_LIFTABLE = ops.Load, ops.Product, Assign, ops.Reduce, ops.Window, ops.Gather, ops.Scatter


@dataclass(frozen=True)
class Lifted:
    before: Operations
    loop: Plan  # loads what it needs of `before`, and records what is needed of it
    after: Operations


def lifted(
    plan: Plan, per_trial: Collection[Slot], is_worth: Callable[[Operation], bool]
) -> Lifted:
    """Lifts what `is_worth` it, and all that must go along. `per_trial` constants hold back."""
    rules = (*plan.evaluate, *plan.observe)
    free = {op.target for op in rules} - {op.target for op in rules if _stays(op, per_trial)}

    early, late = set[Slot](), set(free)
    for op in rules:
        if op.target in free and early.issuperset(plan.varying.intersection(op.reads())):
            early.add(op.target)
    late -= {slot for op in (*plan.derive, *plan.advance) for slot in op.reads()}
    for op in reversed(rules):
        if op.target not in late:
            late.difference_update(op.reads())

    before, after = set[Slot](), set[Slot]()
    for op in reversed(rules):
        is_wanted = isinstance(op, ops.Load) or is_worth(op) or op.target in before
        if op.target in early and is_wanted and not isinstance(op, ops.Outer):
            before.update({op.target, *op.reads()} & early)
    for op in rules:
        if op.target in late - before and (is_worth(op) or not after.isdisjoint(op.reads())):
            after.add(op.target)

    def among(part: Operations, targets: set[Slot]) -> Operations:
        return tuple(op for op in part if op.target in targets)

    inner = {op.target for op in rules} - before - after
    remaining = (*among(rules, inner), *plan.derive, *plan.advance)
    loaded = dict.fromkeys(slot for op in remaining for slot in op.reads() if slot in before)
    shown = (*plan.recorded, *(slot for op in among(rules, after) for slot in op.reads()))
    loop = replace(
        plan,
        evaluate=(*map(ops.Load, loaded), *among(plan.evaluate, inner)),
        observe=among(plan.observe, inner),
        recorded=tuple(slot for slot in dict.fromkeys(shown) if slot in {*inner, *plan.carried}),
    )
    return Lifted(among(rules, before), loop, among(rules, after))


def _stays(op: Operation, per_trial: Collection[Slot]) -> bool:
    """What knows its step or its trial, and what would take memory for every synapse."""
    if isinstance(op, ops.Outer):
        return op.reads_the_past
    if type(op) not in _LIFTABLE:
        return True
    plain = (leaf.leaf if isinstance(leaf, ops.Exact) else leaf for leaf in op.leaves)
    return (
        any(isinstance(leaf, ops.Time) for leaf in plain)
        or any(slot in per_trial for slot in op.reads())
        or (isinstance(op, Assign) and op.target.space.wiring is not None)
    )
