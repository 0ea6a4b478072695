"""The backward pass of a straightened plan, as a plan that takes the steps in reverse.

Each of its steps loads the gradient by that step's recorded values, and the tape: those values of
the forward step that it does not compute again. It carries the gradient by the state, records that
by the inputs, and its results are those by the constants.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ratesim.description.wiring import Convolution
from ratesim.equations.expression import ZERO, Call, Expression, Number, call, nodes, total
from ratesim.equations.functions import OPERATORS
from ratesim.plan import program as ops
from ratesim.plan.ordering import needed
from ratesim.plan.passes.derivatives import ChainRule, moving_leaves
from ratesim.plan.program import SCALAR, Assign, At, Delayed, Operation, Plan, Slot, Space

_REPEATED = {*OPERATORS, "abs", "relu", "minimum", "maximum", "clip", "where"} - {"pow"}


def gradient(slot: Slot) -> Slot:
    """Of a carried slot or an input, in the adjoint."""
    return slot.derived("gradient")


def seed(slot: Slot) -> Slot:
    """What the adjoint loads for a recorded slot."""
    return slot.derived("seed")


@dataclass(frozen=True)
class Adjoint:
    plan: Plan
    tape: tuple[Slot, ...]
    totals: dict[Slot, Slot]  # each result, and the constant to whose gradient it adds


def moving_slots(plan: Plan, wanted: Collection[Slot]) -> set[Slot]:
    """All that have a derivative by the `wanted` constants, inputs and first states."""
    moving, count = set(wanted), -1
    while len(moving) > count:
        count = len(moving)
        moving.update(op.target for op in plan.step if not moving.isdisjoint(_moved_by(op)))
    return moving


def adjoint(
    plan: Plan,
    moving: Collection[Slot],
    seeded: Iterable[Slot],
    dtype: np.dtype,
    tape: Collection[Slot] | None = None,
) -> Adjoint:
    """`seeded` are the recorded slots that get a gradient. With no `tape`, one is chosen."""
    backward = _Backward(plan, moving, dtype)
    for slot in seeded:
        backward.terms[slot].append(backward.emit(ops.Load(seed(slot))))
    for operation in reversed(plan.step):
        if operation.target in moving:
            backward.undo(operation)
    memories = {
        gradient(slot): backward.collect(slot, "earlier gradient")
        for slot in plan.memories
        if slot in moving
    }
    recorded = tuple(gradient(slot) for slot in plan.loaded if slot in moving)
    histories = backward.histories.values()
    kept = [*memories.values(), *recorded, *backward.totals, *(h.ring for h in histories)]
    rules = needed(tuple(backward.rules), kept)
    taped, repeated = _forward_values(plan, {s for op in rules for s in op.reads()}, tape)
    read = {slot for operation in (*repeated, *rules) for slot in operation.reads()}
    backwards = replace(
        plan,
        prime=(),
        evaluate=(*map(ops.Load, taped), *repeated, *rules),
        observe=(),
        advance=tuple(Assign(slot, earlier) for slot, earlier in memories.items()),
        memories=memories,
        histories=(*(h for h in plan.histories if h.ring in read), *histories),
        noises=(),
        recorded=recorded,
        results=tuple(backward.totals),
    )
    return Adjoint(backwards, taped, backward.totals)


def _slot_of(leaf: Expression) -> Slot | None:
    if isinstance(leaf, At | Delayed):
        return leaf.slot if isinstance(leaf, At) else leaf.history.ring
    return leaf if isinstance(leaf, Slot) else None


def _moved_by(operation: Operation) -> Iterable[Slot | None]:
    if isinstance(operation, Assign | ops.SynapseSum):
        return map(_slot_of, moving_leaves(operation.operand))
    return [operation.operand] if isinstance(operation, ops.Picking) else operation.reads()


def _forward_values(
    plan: Plan, read: set[Slot], tape: Collection[Slot] | None
) -> tuple[tuple[Slot, ...], ops.Operations]:
    """Which of the forward step's values come from the tape, and the rules for the others."""
    taped, repeated = [], []
    for op in reversed((*plan.evaluate, *plan.observe)):
        if op.target in read:
            if _is_worth_repeating(op, read, plan) if tape is None else op.target not in tape:
                repeated.append(op)
                read.update(op.reads())
            else:
                taped.append(op.target)
    return (*taped, *(slot for slot in plan.memories if slot in read)), tuple(reversed(repeated))


def _is_worth_repeating(operation: Operation, read: set[Slot], plan: Plan) -> bool:
    if not isinstance(operation, Assign):
        return operation.is_local and not isinstance(operation, ops.Load)
    more = plan.varying.intersection(operation.reads()) - read
    functions = {node.function for node in nodes(operation.operand) if isinstance(node, Call)}
    return bool(operation.target.space.wiring) or (not more and functions <= _REPEATED)


class _Backward:
    def __init__(self, plan: Plan, moving: Collection[Slot], dtype: np.dtype) -> None:
        self.rules: list[Operation] = []
        self.terms: dict[Slot, list[Expression]] = defaultdict(list)  # of each slot's gradient
        self.totals: dict[Slot, Slot] = {}
        self.histories = {
            h: replace(h, ring=gradient(h.ring)) for h in plan.histories if h.ring in moving
        }
        self._plan, self._moving, self._line = plan, moving, ""
        self._chain = ChainRule(lambda leaf: _slot_of(leaf) in moving, float(np.finfo(dtype).eps))

    def emit(self, operation: Operation) -> Slot:
        self.rules.append(replace(operation, line=self._line))
        return operation.target

    def collect(self, slot: Slot, label: str = "gradient") -> Slot:
        return self.emit(Assign(slot.derived(label), total(self.terms.pop(slot, ()))))

    def undo(self, operation: Operation) -> None:
        target, self._line = operation.target, operation.line
        if target in self._plan.memories:
            return self._add(operation.operand, gradient(target), target.space)
        if isinstance(operation, ops.Push):
            now = replace(self.histories[operation.history], lag=np.zeros(1, np.int32))
            pushed = self.emit(ops.Recall(self._new(operation.operand), now.ring, now))
            return self._add(operation.operand, pushed, pushed.space)
        if isinstance(operation, ops.Load):
            self.collect(target)
        elif terms := self.terms.get(target):
            g = terms[0]
            is_array = isinstance(g, Slot) and (g.space, g.wide) == (target.space, target.wide)
            if len(terms) > 1 or not is_array:
                g = self.collect(target)
            self._pull_back(operation, g)  # type: ignore[arg-type]
        return None

    def _pull_back(self, operation: Operation, g: Slot) -> None:
        match operation:
            case Assign(target, expression):
                self._add_all(self._chain.terms(expression, g, target), target.space, False)
            case ops.SynapseSum(_, expression, over, into):
                self._add_all(self._chain.terms(expression, At(g, into)), over, True)
            case ops.Product():
                self._through_product(operation, g)
            case ops.Reduce(target, source, "max"):  # equals share it
                is_largest = self.emit(Assign(self._new(source), call("eq", source, target)))
                count = self.emit(ops.Reduce(self._new(target), is_largest, "sum"))
                self._add(source, call("mul", is_largest, call("div", g, count)), source.space)
            case ops.Reduce(_, source, function):
                share = Number(1 / source.space.size if function == "mean" else 1.0)
                self._add(source, call("mul", g, share), source.space)
            case ops.Window(_, source, offset):
                self._add(
                    source, self.emit(ops.Window(self._new(source), g, -offset)), source.space
                )
            case ops.Picking(_, source):
                back = operation.transposed(self._new(source), g)
                self._add(source, self.emit(back), source.space)
            case ops.Recall(target, _, history):
                self._add(Delayed(history), g, target.space)

    def _through_product(self, product: ops.Product, g: Slot) -> None:
        source, weight = product.operand, product.weight
        history = product.history if isinstance(product, ops.DelayedProduct) else None
        is_past = history is not None and source == history.ring
        if history and is_past and source in self._moving:
            self.emit(ops.Spread(gradient(source), g, weight, self.histories[history]))
        elif source in self._moving:
            into: ops.Side = "column" if product.into == "row" else "row"
            back = self.emit(replace(product, target=self._new(source), operand=g, into=into))
            self._add(source, back, source.space)
        if weight in self._moving:
            kind = "product" if history is None else f"{history.ring.name} {is_past}"
            ends = (source, g) if product.into == "row" else (g, source)
            self.emit(ops.Outer(self._total(weight, kind, weight.space), *ends, history))

    def _add_all(
        self, terms: Iterator[tuple[Expression, Expression]], over: Space, is_sum: bool
    ) -> None:
        by_leaf = defaultdict(list)
        for leaf, term in terms:
            by_leaf[leaf].append(term)
        for leaf, own in by_leaf.items():
            self._add(leaf, total(own), over, is_sum)

    def _add(
        self, leaf: Expression | None, term: Expression, over: Space, is_sum: bool = False
    ) -> None:
        """`term` has a value for each entry of `over`, or with `is_sum` for each synapse."""
        if leaf is None or (slot := _slot_of(leaf)) is None or slot not in self._moving:
            return
        if isinstance(leaf, Delayed):
            history = self.histories[leaf.history]
            self.emit(ops.Accumulate(history.ring, term, over, history))
            return
        if isinstance(leaf, At):
            term = self.emit(ops.SynapseSum(self._new(slot), term, over, leaf.side))
            over, is_sum = slot.space, False
        if slot not in self._plan.varying:
            self.emit(ops.Accumulate(self._total(slot, over.name, over), term, over))
            return
        if is_sum and isinstance(over.wiring, Convolution):  # an entry has many synapses
            each = self.emit(Assign(self._new(slot, over), ZERO))
            term = self.emit(ops.Accumulate(each, term, over))
        if slot.space is SCALAR and over is not SCALAR:  # a reduction takes the run's dtype
            each = self.emit(Assign(Slot(self._new(slot).name, over), term))
            term = self.emit(ops.Reduce(Slot(self._new(slot).name, SCALAR), each, "sum"))
        self.terms[slot].append(term)

    def _new(self, slot: Slot, space: Space | None = None) -> Slot:
        return slot.derived(f"gradient {len(self.rules)}", space)

    def _total(self, constant: Slot, kind: str, space: Space) -> Slot:
        result = constant.derived(f"gradient over {kind}", space)
        self.totals[result] = constant
        return result
