"""Rewrites of a plan that save passes over memory, and change no value."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any

import numpy as np

from ratesim.backends.cpu.codegen.unrolling import is_tiny, unrolled
from ratesim.equations.expression import map_leaves
from ratesim.plan.program import (
    SCALAR,
    Assign,
    DelayedProduct,
    Operation,
    Operations,
    Plan,
    Product,
    Reduce,
    Slot,
    Space,
    SynapseSum,
)

BLOCK = 1024  # terms in each partial sum; short, so that float32 loses little
# Shorter arrays stay in the cache, and so their code need not depend on which are uniform.
SHORTEST_FOR_SCALARS = 1 << 16

_PARTS = ("evaluate", "observe", "close", "derive", "advance")


@dataclass(frozen=True)
class BlockSum(SynapseSum):
    """Sum an expression over each block of a space's entries, within the loop that makes it."""


@dataclass(frozen=True)
class Total(Reduce):
    """Add up the block sums of `count` values."""

    count: int


def rewritten(plan: Plan) -> Plan:
    plan = _reading_originals(_writing_in_place(_with_occasional_loops(plan)))
    return _changed(plan, unrolled if is_tiny(plan) else with_block_sums)


def as_scalars(constants: Mapping[Slot, np.ndarray], swept: bool) -> dict[Slot, Slot]:
    """A stand-in for each constant that is the same throughout, where reading one number pays.

    That is so for long loops, and for weights that are `swept`, whose sums then become products.
    """
    scalars = {}
    for slot, values in constants.items():
        is_swept = slot.space.wiring is not None and len(values) > 1
        pays = is_swept if swept else slot.space.size >= SHORTEST_FOR_SCALARS
        if pays and values.shape[1] == 1 < slot.space.size:
            scalars[slot] = Slot(f"{slot.name} (all)", SCALAR, slot.wide)
    return scalars


def with_scalars(plan: Plan, scalars: Mapping[Any, Slot]) -> Plan:
    def read_once(op: Operation) -> Operation:
        if not isinstance(op, Assign | SynapseSum):
            return op
        return replace(op, operand=map_leaves(op.operand, lambda leaf: scalars.get(leaf, leaf)))

    return _changed(plan, lambda part: map(read_once, part)) if scalars else plan


def _changed(plan: Plan, change: Any) -> Plan:
    parts: dict[str, Any] = {part: tuple(change(getattr(plan, part))) for part in _PARTS}
    return replace(plan, **parts)


def _with_occasional_loops(plan: Plan) -> Plan:
    """The operator for a `DelayedProduct` works ahead, and so must run at every step."""
    regular = {(op.operand, op.weight) for op in plan.evaluate if isinstance(op, DelayedProduct)}

    def looped(part: Operations, kept: Collection[tuple[Slot, Slot]]) -> Operations:
        return tuple(
            op.as_loop()
            if isinstance(op, DelayedProduct) and (op.operand, op.weight) not in kept
            else op
            for op in part
        )

    return replace(plan, observe=looped(plan.observe, regular), close=looped(plan.close, ()))


def _copies(operations: Operations, plan: Plan) -> dict[Slot, Slot]:
    """Each slot that only repeats another, and that other."""
    return {
        op.target: op.operand
        for op in operations
        if isinstance(op, Assign) and isinstance(op.operand, Slot) and op.target not in plan.carried
        if (op.operand.space is SCALAR) == (op.target.space is SCALAR)
    }


def _writing_in_place(plan: Plan) -> Plan:
    """Where a variable is just one projection's sum, let the operator write straight into it."""
    operations = plan.evaluate + plan.advance
    sums = {op.target for op in operations if isinstance(op, Product | SynapseSum)}
    sums -= {*plan.recorded, *plan.results}
    renamed = {
        source: target for target, source in _copies(operations, plan).items() if source in sums
    }
    dropped = {Assign(target, source) for source, target in renamed.items()}
    return _changed(plan, lambda part: (op.renamed(renamed) for op in part if op not in dropped))


def _reading_originals(plan: Plan) -> Plan:
    """Read `prev(y)` in place of `x = prev(y)`. The copy is then made only if it is shown."""
    kept = {*plan.memories.values(), *(history.source for history in plan.histories)}
    updated = dropwhile(lambda op: op.target not in plan.rates, plan.advance)
    kept.update(slot for op in list(updated)[len(plan.rates) :] for slot in op.reads())
    originals: dict[Slot, Slot] = {}
    for target, source in _copies(plan.evaluate, plan).items():
        if target not in kept:  # these are read after the original may have moved on
            originals[target] = originals.get(source, source)
    return _changed(plan, lambda part: (op.reading(originals) for op in part))


def with_block_sums(part: Operations) -> Operations:
    operations: list[Operation] = []
    for op in part:
        if isinstance(op, Reduce) and op.function != "max":
            space, name = op.operand.space, f"{op.target.name} blocks"
            blocks = Slot(name, Space(name, -(-space.size // BLOCK)))
            operations.append(BlockSum(blocks, op.operand, space, "row", line=op.line))
            op = Total(op.target, blocks, op.function, space.size, line=op.line)
        operations.append(op)
    return tuple(operations)
