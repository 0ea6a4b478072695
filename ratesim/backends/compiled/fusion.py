"""Group a plan's operations into stages: fused loops, and calls of ready-made operators."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from ratesim.plan.ordering import needed
from ratesim.plan.program import (
    Assign,
    Operation,
    Operations,
    Part,
    Plan,
    Product,
    Side,
    Slot,
    Space,
    SynapseSum,
)
from ratesim.wiring import Convolution

# How a loop runs: over its space's entries; over a wiring's synapses, row by row; or the same on
# one thread, because it adds into columns.
Walk = Literal["flat", "rows", "scatter"]


@dataclass(eq=False)
class Stage:
    operations: list[Operation]

    @property
    def reads(self) -> set[Slot]:
        return {slot for operation in self.operations for slot in operation.reads()}

    @property
    def writes(self) -> set[Slot]:
        return {operation.target for operation in self.operations}


@dataclass(eq=False)
class Loop(Stage):
    space: Space
    walk: Walk
    temporary: set[Slot] = field(default_factory=set)  # needed nowhere else, so never stored


@dataclass(eq=False)
class Products(Stage):
    """The sum and the signed parts of one product, which can share a pass over the weights."""

    operand: Slot
    weight: Slot
    into: Side

    @property
    def targets(self) -> dict[Part, Slot]:
        return {op.part: op.target for op in self.operations if isinstance(op, Product)}

    @property
    def space(self) -> Space:
        return self.operations[0].target.space


@dataclass(frozen=True)
class Schedule:
    """The stages of each part of a step; see `Plan`."""

    evaluate: list[Stage]
    observe: list[Stage]
    close: list[Stage]
    advance: list[Stage]

    @property
    def stages(self) -> list[Stage]:
        return self.evaluate + self.observe + self.close + self.advance


def schedule(plan: Plan) -> Schedule:
    plan = _without_copies(plan)
    products: dict[tuple, Products] = {}
    evaluate, observe = _fuse(plan.evaluate, products), _fuse(plan.observe, products)
    advance = _fuse(plan.derive + plan.advance, None)
    stored = {*plan.carried, *plan.recorded}
    stored.update(slot for stage in evaluate + observe + advance for slot in _inputs(stage))
    _mark_temporaries(evaluate + observe + advance, stored)
    # What only the last step must show is computed again there, and not stored at every step.
    temporary = {
        slot for stage in evaluate + observe if isinstance(stage, Loop) for slot in stage.temporary
    }
    again = tuple(op for op in plan.evaluate + plan.observe if op.target in temporary)
    close = _fuse(needed(again + plan.close, plan.results), {})
    _mark_temporaries(close, {*plan.results, *(slot for stage in close for slot in _inputs(stage))})
    return Schedule(evaluate, observe, close, advance)


def _without_copies(plan: Plan) -> Plan:
    """Where a variable is just one projection's sum, let the operator write straight into it."""
    operations = plan.evaluate + plan.advance
    sums = {op.target for op in operations if isinstance(op, Product | SynapseSum)}
    kept, renamed = {*plan.carried, *plan.recorded, *plan.results}, dict[Slot, Slot]()
    for op in operations:
        is_copy = isinstance(op, Assign) and op.operand in sums and op.target not in plan.carried
        if is_copy and isinstance(op.operand, Slot) and op.operand not in kept:
            renamed.setdefault(op.operand, op.target)

    def cleaned(part: Operations) -> Operations:
        return tuple(
            op.renamed(renamed)
            for op in part
            if renamed.get(op.operand) != op.target or not isinstance(op, Assign)
        )  # type: ignore[arg-type]

    parts = ("evaluate", "observe", "close", "derive", "advance")
    return replace(plan, **{part: cleaned(getattr(plan, part)) for part in parts})


def _mark_temporaries(stages: list[Stage], stored: set[Slot]) -> None:
    for stage in stages:
        if isinstance(stage, Loop):
            stage.temporary = {
                op.target for op in stage.operations if isinstance(op, Assign)
            } - stored


def _inputs(stage: Stage) -> Iterable[Slot]:
    """What a stage reads that it has not just made itself."""
    made: set[Slot] = set()
    for operation in stage.operations:
        yield from (slot for slot in operation.reads() if slot not in made)
        made.add(operation.target)


def _fuse(operations: Operations, products: dict[tuple, Products] | None) -> list[Stage]:
    """`products` holds those that later parts may join. Without it, none is joined."""
    stages: list[Stage] = []
    for operation in _by_readiness(operations) if products is not None else operations:
        if isinstance(operation, Product):
            key = operation.operand, operation.weight, operation.into
            known = None if products is None else products.get(key)
            if known and operation.part not in known.targets:
                known.operations.append(operation)
                continue
            stages.append(stage := Products([operation], *key))
            if products is not None:
                products[key] = stage
        elif isinstance(operation, Assign | SynapseSum):
            _add_to_loop(stages, operation)
        else:
            stages.append(Stage([operation]))
    return stages


def _by_readiness(operations: Operations) -> list[Operation]:
    """Rules in an order that keeps loops together: operators first, as soon as they can run."""
    depth: dict[Slot, int] = {}
    for operation in operations:
        latest = max((depth.get(slot, 0) for slot in operation.reads()), default=0)
        # Operators take even levels, and loops the odd ones between them.
        depth[operation.target] = latest | 1 if isinstance(operation, Assign) else (latest + 2) & ~1
    return sorted(operations, key=lambda operation: depth[operation.target])


def _add_to_loop(stages: list[Stage], operation: Assign | SynapseSum) -> None:
    """Join the last loop of the same kind, if nothing in between stands in the way."""
    if isinstance(operation, SynapseSum):
        space, walk = operation.over, "rows" if operation.into == "row" else "scatter"
    else:
        space = operation.target.space
        walk = "flat" if isinstance(space.wiring, Convolution | None) else "rows"
    reads = set(operation.reads())
    for stage in reversed(stages):
        if isinstance(stage, Loop) and (stage.space, stage.walk) == (space, walk):
            sums = {op.target for op in stage.operations if isinstance(op, SynapseSum)}
            overwrites = isinstance(operation, SynapseSum) and operation.target in stage.reads
            if sums.isdisjoint(reads) and not overwrites:
                return stage.operations.append(operation)
            break
        if not reads.isdisjoint(stage.writes) or operation.target in stage.reads | stage.writes:
            break
    return stages.append(Loop([operation], space, walk))  # type: ignore[arg-type]
