"""Group a plan's operations into stages: fused loops, and calls of ready-made operators."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Literal

from ratesim.backends.cpu.codegen.rewrites import BlockSum, rewritten, with_block_sums
from ratesim.backends.cpu.codegen.unrolling import Unrolled
from ratesim.description.wiring import Convolution, Dense
from ratesim.equations.expression import Call, nodes
from ratesim.plan.ordering import needed
from ratesim.plan.passes.lift import Lifted
from ratesim.plan.program import (
    SCALAR,
    Accumulate,
    Assign,
    At,
    Delayed,
    DelayedProduct,
    History,
    Load,
    Operation,
    Operations,
    Part,
    Plan,
    Product,
    Push,
    Side,
    Slot,
    Space,
    SynapseSum,
)

# How a loop runs: over its space's entries; over a wiring's synapses, row by row; the same on
# one thread, because it adds into columns; or over the batch, with every value written out.
Walk = Literal["flat", "rows", "scatter", "batch"]

_PLAIN = ("add", "sub", "mul", "neg")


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
    def history(self) -> History | None:
        """Where each synapse has its own lag."""
        first = self.operations[0]
        return first.history if isinstance(first, DelayedProduct) else None

    @property
    def space(self) -> Space:
        return self.operations[0].target.space


@dataclass(eq=False)
class Pair(Products):
    """Two whole products of one line, such as of a sine and a cosine, with the same matrix."""

    @property
    def members(self) -> list[Products]:
        products = (op for op in self.operations if isinstance(op, Product))
        return [Products([op], op.operand, self.weight, self.into) for op in products]


@dataclass(frozen=True)
class Schedule:
    """The stages of each part of a step; see `Plan`."""

    evaluate: list[Stage]
    observe: list[Stage]
    close: list[Stage]
    advance: list[Stage]
    opening: list[Stage] = field(default_factory=list)

    @property
    def parts(self) -> tuple[list[Stage], ...]:
        return self.evaluate, self.observe, self.close, self.advance, self.opening

    @property
    def stages(self) -> list[Stage]:
        return list(chain(*self.parts))

    @cached_property
    def waves(self) -> list[list[Stage]]:
        """The stages in order, in groups within which none depends on another."""
        return [wave for part in self.parts for wave in _waves(part)]

    @cached_property
    def slots(self) -> set[Slot]:
        """Those that every step touches."""
        return {s for stage in self.evaluate + self.advance for s in stage.reads | stage.writes}


@dataclass(frozen=True)
class ScanSchedule:
    """The stages of a `Lifted` plan. Those before and after serve a block of steps at once."""

    before: list[Stage]
    step: list[Stage]
    after: list[Stage]
    copies: dict[Slot, Slot]  # of each carried slot that is recorded, which the step overwrites

    @property
    def stages(self) -> list[Stage]:
        return self.before + self.step + self.after


@dataclass(frozen=True)
class Store(Operation):
    """Copy a block of steps out to the caller's array, which the target names."""

    operand: Slot


def stored(output: Slot) -> Slot:
    return output.derived("stored")


def scan_schedule(parts: Lifted, outputs: Collection[Slot], tape: Collection[Slot]) -> ScanSchedule:
    loop = parts.loop
    copies = {slot: slot.derived("kept") for slot in loop.recorded if slot in loop.carried}
    rules = [op for op in (*loop.evaluate, *loop.observe) if not isinstance(op, Load)]
    rules += [Assign(copy, slot) for slot, copy in copies.items()]
    rules += [op for op in loop.advance if isinstance(op, Push)]
    # Where one sum runs into the columns, the others join it, and share its costly terms.
    scattered = {space for space, walk in filter(None, map(_loop_for, rules)) if walk == "scatter"}
    step = _fuse(with_block_sums(tuple(rules)), {}, scattered)
    for move in loop.advance:
        if isinstance(move, Assign):
            _add_to_loop(step, move, scattered)
    before = _fuse(with_block_sums(parts.before), {})
    after = _fuse(with_block_sums(tuple(op.reading(copies) for op in parts.after)), {})
    after += [Stage([Store(stored(slot), copies.get(slot, slot))]) for slot in outputs]
    stages = before + step + after
    kept = {*loop.carried, *tape, *copies.values()}
    _mark_temporaries(stages, kept.union(*map(_inputs, stages)))
    return ScanSchedule(before, step, after, copies)


def schedule(plan: Plan) -> Schedule:
    plan = rewritten(plan)
    advancing = plan.derive + plan.advance
    # What no operator and no recording needs joins the loops that update the state. So plastic
    # weights are summed and changed in one pass.
    wanted = [op.target for op in plan.evaluate if not isinstance(op, Assign | SynapseSum)]
    wanted += [*plan.recorded, *(slot for op in plan.observe for slot in op.reads())]
    early = needed(plan.evaluate, wanted)
    made_early = {op.target for op in early} - _cheaper_to_repeat(early, plan)
    late = tuple(op for op in plan.evaluate if op.target not in made_early)
    used_late = needed(late, (slot for op in advancing for slot in op.reads()))

    products: dict[tuple, Products] = {}
    evaluate, observe = _fuse(early, products), _fuse(plan.observe, products)
    advance = _fuse(used_late + advancing, None)
    kept = {*plan.carried, *plan.recorded}
    kept.update(slot for stage in evaluate + observe + advance for slot in _inputs(stage))
    _mark_temporaries(evaluate + observe + advance, kept)

    # What only the last step must show is computed again there, and not stored at every step.
    loops = [stage for stage in evaluate + observe if isinstance(stage, Loop)]
    missing = {op.target for op in late}.union(*(loop.temporary for loop in loops))
    again = tuple(op for op in plan.evaluate + plan.observe if op.target in missing)
    close = _fuse(needed(again + plan.close, plan.results), {})
    _mark_temporaries(close, {*plan.results, *(slot for stage in close for slot in _inputs(stage))})
    places: dict[Slot, float] = {}
    close, observe, advance, evaluate = (
        _in_waves(part, places) for part in (close, observe, advance, evaluate)
    )
    return Schedule(evaluate, observe, close, advance, _fuse(plan.opening, None))


def _in_waves(stages: list[Stage], places: dict[Slot, float]) -> list[Stage]:
    """Within a wave, stages are in the order of their readers, so that one thread gets both.

    `places` has for each slot how far into its wave its next reader stands.
    """
    waves = [_paired(wave) for wave in _waves(stages)]
    for wave in reversed(waves):
        wave.sort(key=lambda stage: min(places.get(slot, 1) for slot in stage.writes))
        places |= {slot: n / len(wave) for n, stage in enumerate(wave) for slot in stage.reads}
    return list(chain(*waves))


def _paired(wave: list[Stage]) -> list[Stage]:
    stages, waiting = list[Stage](), dict[tuple, int]()
    for stage in wave:
        first = stage.operations[0]
        is_whole = type(first) is Product and first.part == "all" and len(stage.operations) == 1
        if (
            is_whole
            and isinstance(stage, Products)
            and isinstance(stage.weight.space.wiring, Dense)
        ):
            if (key := (stage.weight, stage.into, first.line)) in waiting:
                both = [first, *stages[place := waiting.pop(key)].operations]
                stages[place] = Pair(both, stage.operand, stage.weight, stage.into)
                continue
            waiting[key] = len(stages)
        stages.append(stage)
    return stages


def _waves(stages: list[Stage]) -> list[list[Stage]]:
    """Each stage joins the first wave that lies after all that it must follow."""
    waves: list[list[Stage]] = []
    written, read = dict[Slot, int](), dict[Slot, int]()  # the last wave that does so
    for stage in stages:
        reads, writes = stage.reads, stage.writes
        earlier = [written.get(s, -1) for s in reads | writes] + [read.get(s, -1) for s in writes]
        if (number := max(earlier) + 1) == len(waves):
            waves.append([])
        waves[number].append(stage)
        written |= dict.fromkeys(writes, number)
        read |= {slot: max(number, read.get(slot, -1)) for slot in reads}
    return waves


def _cheaper_to_repeat(early: Operations, plan: Plan) -> set[Slot]:
    """Plain arithmetic that nothing needs as an array. Redoing it costs less than storing it."""
    arrays = {*plan.recorded, *(slot for op in plan.observe for slot in op.reads())}
    for op in plan.step:
        is_elementwise = isinstance(op, Assign | BlockSum)
        arrays.update(slot for slot in op.reads() if not is_elementwise or slot not in op.leaves)
    return {
        op.target
        for op in early
        if isinstance(op, Assign) and op.target not in arrays and op.target.space is not SCALAR
        if all(n.function in _PLAIN for n in nodes(op.operand) if isinstance(n, Call))
    }


def _mark_temporaries(stages: list[Stage], kept: set[Slot]) -> None:
    for stage in stages:
        if isinstance(stage, Loop):
            stage.temporary = {
                op.target for op in stage.operations if isinstance(op, Assign)
            } - kept


def _inputs(stage: Stage) -> Iterable[Slot]:
    """What a stage reads that it has not just made itself."""
    made: set[Slot] = set()
    for operation in stage.operations:
        yield from (slot for slot in operation.reads() if slot not in made)
        made.add(operation.target)


def _fuse(
    operations: Operations,
    products: dict[tuple, Products] | None,
    scattered: Collection[Space] = (),
) -> list[Stage]:
    """`products` holds those that later parts may join. Without it, none is joined."""
    stages: list[Stage] = []
    for operation in _as_late_as_possible(operations) if products is not None else operations:
        if isinstance(operation, Product):
            key = operation.operand, operation.weight, operation.into
            known = None if products is None else products.get(key)
            if known and operation.part not in known.targets:
                known.operations.append(operation)
                continue
            stages.append(stage := Products([operation], *key))
            if products is not None:
                products[key] = stage
        elif _loop_for(operation):
            _add_to_loop(stages, operation, scattered)
        else:
            stages.append(Stage([operation]))
    return stages


def _as_late_as_possible(operations: Operations) -> list[Operation]:
    """An order that puts each assignment beside its first use, where it need not be stored."""
    needs: dict[Slot, int] = {}  # from the end; loops take the even levels, and operators the odd
    levels = []
    for operation in reversed(operations):
        level, loop = needs.get(operation.target, 0), _loop_for(operation)
        is_sum = isinstance(operation, SynapseSum) and not isinstance(operation, BlockSum)
        level = level + level % 2 if loop and not is_sum else level | 1
        levels.append(level)
        for slot in operation.reads():
            needs[slot] = max(needs.get(slot, 0), level)
    ranked = zip(reversed(levels), operations, strict=True)
    return [operation for _, operation in sorted(ranked, key=lambda pair: -pair[0])]


def _loop_for(operation: Operation) -> tuple[Space, Walk] | None:
    """None for an operation that a ready-made operator runs."""
    match operation:
        case Unrolled():
            return SCALAR, "batch"
        case BlockSum(over=space):
            return space, "flat"
        case SynapseSum(over=space, into=into):
            return space, "rows" if into == "row" else "scatter"
        case Accumulate(over=space, history=History()):
            return (space, "scatter") if space.wiring else None
        case Accumulate(over=space) | Assign(Slot(space=space)):
            if not isinstance(space.wiring, Convolution):
                return space, "rows" if space.wiring else "flat"
            reads_units = any(isinstance(leaf, At | Delayed) for leaf in operation.leaves)
            return space, "scatter" if reads_units else "flat"
    return None


def _add_to_loop(stages: list[Stage], operation: Operation, scattered: Collection[Space]) -> None:
    """Join the last loop of the same kind, if nothing in between stands in the way."""
    space, walk = _loop_for(operation)  # type: ignore[misc]
    walk = "scatter" if walk == "rows" and space in scattered else walk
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
    return stages.append(Loop([operation], space, walk))
