"""Turn sums over synapses into matrix products, wherever their summand separates.

`w * (x_pre - x_post)` becomes one product, and `w * sin(x_pre - x_post)` two. A function of a
delayed variable gets a ring of its own, which follows from the variable's ring and is never saved.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ratesim.description.wiring import Convolution, Dense, Sparse, degrees
from ratesim.equations.expression import (
    UNITY,
    ZERO,
    Call,
    Expression,
    Number,
    call,
    leaves,
    map_leaves,
    nodes,
    times,
    total,
)
from ratesim.plan import program as ops
from ratesim.plan.passes.algebra import negative, signed
from ratesim.plan.passes.separate import Inseparable, Separator, sent_with_lags
from ratesim.plan.program import Assign, At, Delayed, Operation, Plan, Slot, Space


def with_products(plan: Plan, per_trial: Collection[Slot], resolution: float = 0.0) -> Plan:
    """`per_trial` constants make no weights. A sum that cancels to below `resolution` times its
    terms is 0, so that terms of one sign never add up to the other.
    """
    if not any(isinstance(operation, ops.SynapseSum) for operation in plan.step):
        return plan
    writer = _Writer(plan, per_trial, resolution)
    parts = {name: writer.rewrite(name) for name in ("evaluate", "observe", "close", "advance")}
    advance, pushes = parts["advance"], writer.pushes
    at = next((n for n, op in enumerate(advance) if isinstance(op, ops.Push)), 0)
    parts["advance"] = (*advance[:at], *pushes, *advance[at:])
    return replace(
        plan,
        setup=(*plan.setup, *writer.setup),
        opening=tuple(writer.opening),
        histories=(*plan.histories, *writer.histories.values()),
        **parts,  # type: ignore[arg-type]
    )


class _Writer:
    def __init__(self, plan: Plan, per_trial: Collection[Slot], resolution: float) -> None:
        self._plan, self._resolution, self._unshared = plan, resolution, {*per_trial, *plan.varying}
        for operation in plan.setup:
            if not self._unshared.isdisjoint(operation.reads()):
                self._unshared.add(operation.target)
        self.setup: list[Operation] = []
        self.opening: list[Operation] = []
        self.pushes: list[Operation] = []
        self.histories: dict[Expression, ops.History] = {}
        self._lasting: dict[Any, Slot] = {}  # what holds for a whole step, or longer
        self._count = 0

    def rewrite(self, part: str) -> ops.Operations:
        self._part, self._rules = part, list[Operation]()
        for operation in getattr(self._plan, part):
            # Later stages overwrite their trial values.
            self._known = {} if part == "advance" else self._lasting
            if type(operation) is ops.SynapseSum:
                with suppress(Inseparable):
                    operation = self._expanded(operation)
            self._rules.append(operation)
        return tuple(self._rules)

    def _expanded(self, whole: ops.SynapseSum) -> Operation:
        self._whole, summand = whole, whole.operand
        part: ops.Part = "all"
        match summand:
            case Call("maximum" | "minimum" as limit, (limited, Number(0.0))):
                summand, part = limited, "positive" if limit == "maximum" else "negative"
        terms = Separator(whole.into, self._is_weight).terms(summand)
        self._check(terms, part)
        if part != "all" and terms[0].received not in (UNITY, Number(-1.0)):
            weight, sent, received = terms[0]
            opposite: ops.Part = "negative" if part == "positive" else "positive"
            factor = self._at_units(received, whole.target.space)
            value = signed(factor, *(self._product(weight, sent, p) for p in (part, opposite)))
            return Assign(whole.target, self._where_wired(value), line=whole.line)
        factors = defaultdict(list)
        for weight, sent, received in terms:
            if part != "all" and received != UNITY:
                weight, received = negative(weight), UNITY
            factors[weight, sent].append(self._at_units(received, whole.target.space))
        summed = [
            times(total(own), self._product(weight, sent, part))
            for (weight, sent), own in factors.items()
        ]
        wiring, space, value = whole.over.wiring, whole.target.space, total(summed)
        assert wiring is not None
        if len(summed) > 1 and self._resolution:
            sizes = [
                times(total(own), self._product(call("abs", weight), sent, part))
                if sent == UNITY
                else term
                for ((weight, sent), own), term in zip(factors.items(), summed, strict=True)
            ]
            count = wiring.size / (
                wiring.shape[0] if isinstance(wiring, Convolution) else space.size
            )
            share = self._constant(Assign, space, Number(self._resolution * (1 + count**0.5 / 2)))
            noise = times(share, total(call("abs", size) for size in sizes))
            value = self._named(Assign, space, value)
            value = call("where", call("lt", call("abs", value), noise), ZERO, value)
        return Assign(whole.target, self._where_wired(value), line=whole.line)

    def _where_wired(self, value: Expression) -> Expression:
        """A unit without synapses gets nothing, even if its own factor is infinite."""
        wiring = self._whole.over.wiring
        if isinstance(wiring, Sparse) and not degrees(wiring, self._whole.into == "row").all():
            return call("where", self._product(UNITY, UNITY, "all"), value, ZERO)
        return value

    def _check(self, terms: list[Any], part: ops.Part) -> None:
        """Before anything is written."""
        if part != "all" and len(terms) > 1:
            raise Inseparable
        for term in terms:
            if any(isinstance(leaf, Delayed) for leaf in leaves(term.sent)):
                # A ring's values must hold from when they are written until they are read.
                others = leaves(_with_sent(term.sent, lambda node: ZERO))
                is_new = self._part != "evaluate" and not sent_with_lags(term.sent)
                if self._whole.into != "row" or not all(map(self._is_constant, others)):
                    raise Inseparable
                if is_new and _with_sent(term.sent, lambda sent: sent[2]) not in self.histories:
                    raise Inseparable

    def _is_constant(self, leaf: Expression) -> bool:
        if isinstance(leaf, Slot | At):
            return (leaf.slot if isinstance(leaf, At) else leaf) not in self._plan.varying
        return not isinstance(
            leaf.leaf if isinstance(leaf, ops.Exact) else leaf, ops.Time | Delayed
        )

    def _is_weight(self, node: Expression) -> bool:
        found = leaves(node)
        if isinstance(self._whole.over.wiring, Convolution) and any(
            isinstance(x, At) for x in found
        ):
            return False
        reads = Assign(self._whole.target, node).reads()
        return all(map(self._is_constant, found)) and self._unshared.isdisjoint(reads)

    def _product(self, weight: Expression, sent: Expression, part: ops.Part) -> Expression:
        whole = self._whole
        weights, receivers = self._constant(Assign, whole.over, weight), whole.target.space
        is_fixed = part == "all" and self._is_weight(sent)
        if is_fixed and not isinstance(whole.over.wiring, Convolution):
            term = times(weights, sent)
            return self._constant(ops.SynapseSum, receivers, term, whole.over, whole.into)
        lagged = [found for node in nodes(sent) if (found := sent_with_lags(node))]
        if not lagged:
            source = self._array(sent)
            return self._named(ops.Product, receivers, source, weights, whole.into, part)
        history, undelayed = self._history(sent, lagged[0][2].history), lagged[0][0]
        options = {"history": history, "undelayed": undelayed}
        known, self._known = self._known, self._lasting
        arguments = weights, "row", part
        sums = [self._named(ops.DelayedProduct, receivers, history.ring, *arguments, **options)]
        self._known = known
        if undelayed:
            source = self._array(_with_sent(sent, lambda sent: At(sent[1], "column")))
            sums.append(self._named(ops.DelayedProduct, receivers, source, *arguments, **options))
        return total(sums)

    def _history(self, sent: Expression, like: ops.History) -> ops.History:
        if isinstance(past := _with_sent(sent, lambda sent: sent[2]), Delayed):
            return past.history
        if past not in self.histories:
            source = self._array(
                _with_sent(sent, lambda sent: At(sent[2].history.source, "column"))
            )
            ring = self._slot(like.ring.space)
            history = self.histories[past] = replace(like, ring=ring, source=source)
            self.pushes.append(ops.Push(ring, source, history))
            rows = Space(ring.name, ring.space.size, Dense(like.depth, source.space.size))
            values = _with_sent(sent, lambda sent: sent[2].history.ring)
            self.opening.append(Assign(Slot(ring.name, rows), values, line=self._whole.line))
        return self.histories[past]

    def _array(self, sent: Expression) -> Slot:
        """The sending units' values."""
        wiring = self._whole.over.wiring
        assert wiring is not None
        own = [leaf.slot.space for leaf in leaves(sent) if isinstance(leaf, At)]
        size = wiring.columns if self._whole.into == "row" else wiring.rows
        space = own[0] if own else Space(f"{self._whole.over.name} senders", size)
        values = self._at_units(sent, space)
        if isinstance(values, Slot) and values in self._plan.varying and not values.wide:
            return values
        is_named = isinstance(values, Slot) and values in self._known.values()
        return values if is_named else self._named(Assign, space, values)  # type: ignore[return-value]

    def _at_units(self, node: Expression, space: Space) -> Expression:
        """Each sine gets a slot, since several terms and both ends may need it."""
        if not isinstance(node, Call):
            return node.slot if isinstance(node, At) else node
        inner = node.arguments[0] if node.function == "float32" else node
        if isinstance(inner, Call) and inner.function in ("sin", "cos"):
            return self._named(Assign, space, _of_units(node))
        if node.function == "float32":
            return _of_units(node)
        return Call(node.function, tuple(self._at_units(a, space) for a in node.arguments))

    def _slot(self, space: Space) -> Slot:
        self._count += 1
        return self._whole.target.derived(f"part {self._count}", space)

    def _named(self, kind: Any, space: Space, *arguments: Any, **options: Any) -> Slot:
        if (key := (kind, space, *arguments)) not in self._known:
            slot = self._known[key] = self._slot(space)
            self._rules.append(kind(slot, *arguments, **options, line=self._whole.line))
        return self._known[key]

    def _constant(self, kind: Any, space: Space, operand: Expression, *arguments: Any) -> Slot:
        if kind is Assign and isinstance(operand, Slot) and operand.space is space:
            return operand
        if (key := ("constant", kind, space, operand, *arguments)) not in self._lasting:
            slot = self._lasting[key] = self._slot(space)
            self.setup.append(kind(slot, operand, *arguments))
        return self._lasting[key]


def _of_units(node: Expression) -> Expression:
    return map_leaves(node, lambda leaf: leaf.slot if isinstance(leaf, At) else leaf)


def _with_sent(node: Expression, change: Any) -> Expression:
    """With each delayed variable replaced. `change` gets what `sent_with_lags` gives."""
    if sent := sent_with_lags(node):
        return change(sent)
    if isinstance(node, Call):
        return Call(node.function, tuple(_with_sent(a, change) for a in node.arguments))
    return node
