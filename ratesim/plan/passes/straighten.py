"""A step as straight-line code, which is the form that the adjoint is made from.

Each slot is written once. States become memories, products are whole ones, and each costly
function has a slot of its own, so that the backward pass can be handed its value.
"""

from dataclasses import replace

from ratesim.description.wiring import Sparse
from ratesim.equations.expression import ZERO, Call, Expression, call, total
from ratesim.equations.functions import OPERATORS
from ratesim.plan.ordering import needed
from ratesim.plan.program import (
    SCALAR,
    Assign,
    DelayedProduct,
    Operation,
    Plan,
    Product,
    Push,
    Slot,
)

_CHEAP = {*OPERATORS, "abs", "relu", "sign", "minimum", "maximum", "clip", "where"}
# A branch is guarded only where it stands, and a cast decides the precision of all within it.
_LEFT_WHOLE = ("where", "reciprocal", "float32", "float64")
_NEVER_NEGATIVE = ("relu", "sigmoid", "exp", "softplus", "abs")


def straightened(plan: Plan) -> Plan:
    writer = _Straightener(plan)
    for operation in (*plan.evaluate, *plan.observe, *plan.derive, *plan.advance):
        writer.add(operation)
    memories = {slot: writer.latest[slot] for slot in plan.carried if slot in writer.latest}
    advance = (*writer.pushes, *(Assign(slot, new) for slot, new in memories.items()))
    rules = tuple(writer.rules)
    evaluate = needed(rules, (slot for operation in advance for slot in operation.reads()))
    return replace(
        plan,
        setup=(*plan.setup, *writer.setup.values()),
        evaluate=evaluate,
        observe=needed(rules, plan.recorded, {operation.target for operation in evaluate}),
        close=(),
        derive=(),
        advance=advance,
        rates={},
        memories=memories,
        results=(),
        twinned=frozenset(),
    )


class _Straightener:
    def __init__(self, plan: Plan) -> None:
        self.rules: list[Operation] = []
        self.pushes: list[Operation] = []
        self.setup: dict[Slot, Operation] = {}
        self.latest: dict[Slot, Slot] = {}  # the last version of each slot that is overwritten
        self._read: dict[Slot, Slot] = {}  # the same, but seen through plain copies
        self._written, self._never_negative = set(plan.carried), set[Expression]([ZERO])
        self._named: dict[tuple, Slot] = {}

    def add(self, operation: Operation) -> None:
        target, operation = operation.target, operation.reading(self._read)
        if isinstance(operation, Push):
            return self.pushes.append(operation)
        self._read.pop(target, None)
        if target in self._written:
            version = target.derived(f"#{len(self.rules)}")
            operation = replace(operation, target=version)
            self.latest[target] = self._read[target] = version
        self._written.add(target)
        if isinstance(operation, DelayedProduct) and operation.part != "all":
            operation = operation.as_loop()
        elif isinstance(operation, Product) and operation.part != "all":
            operation = self._from_signed_weights(operation)
        if isinstance(operation, Assign) and _is_copy(operation):
            self._read[target] = operation.operand  # type: ignore[assignment]
        return self._append(operation)

    def _append(self, operation: Operation) -> None:
        if type(operation) is Product:
            wiring = operation.weight.space.wiring
            if isinstance(wiring, Sparse) and wiring.is_diagonal:
                term = call("mul", operation.weight, operation.operand)
                operation = Assign(operation.target, term, line=operation.line)
        if isinstance(operation, Assign):
            if not operation.target.space.wiring and not operation.target.wide:
                operation = replace(operation, operand=self._within(operation.operand, operation))
            if self._is_never_negative(operation.operand):
                self._never_negative.add(operation.target)
        self.rules.append(operation)

    def _within(self, node: Expression, user: Assign) -> Expression:
        """The node, with each costly function below it replaced by a slot."""
        if not isinstance(node, Call) or node.function in _LEFT_WHOLE:
            return node
        arguments: list[Expression] = []
        for argument in node.arguments:
            if isinstance(argument, Call) and argument.function not in _CHEAP:
                arguments.append(self._name(Assign(user.target, argument, line=user.line)))
            else:
                arguments.append(self._within(argument, user))
        return Call(node.function, tuple(arguments))

    def _name(self, like: Assign | Product) -> Slot:
        """The one slot that holds what `like` computes."""
        key = replace(like, target=Slot("", SCALAR)), like.target.space
        if key not in self._named:
            self._named[key] = like.target.derived(f"term {len(self._named)}")
            self._append(replace(like, target=self._named[key]))
        return self._named[key]

    def _from_signed_weights(self, product: Product) -> Assign:
        """Like signs make the positive terms, and unlike signs the negative ones."""
        operand, sign = product.operand, 1 if product.part == "positive" else -1
        sources: dict[int, Slot] = {1: operand}
        if operand not in self._never_negative:
            sources = {s: self._name(Assign(operand, _signed(operand, s))) for s in (1, -1)}
        terms = []
        for own, source in sources.items():
            weight = product.weight.derived("above" if own == sign else "below")
            self.setup[weight] = Assign(weight, _signed(product.weight, own * sign))
            terms.append(self._name(replace(product, operand=source, weight=weight, part="all")))
        return Assign(product.target, total(terms), line=product.line)

    def _is_never_negative(self, node: Expression) -> bool:
        if not isinstance(node, Call):
            return node in self._never_negative
        if node.function == "where":
            return all(map(self._is_never_negative, node.arguments[1:]))
        return node.function in _NEVER_NEGATIVE


def _is_copy(assign: Assign) -> bool:
    source, target = assign.operand, assign.target
    return isinstance(source, Slot) and source.space is target.space and source.wide == target.wide


def _signed(slot: Slot, sign: int) -> Expression:
    """The two parts add up to the whole, and so do their gradients, even at zero."""
    return call("where", call("lt", slot, ZERO), *((ZERO, slot) if sign > 0 else (slot, ZERO)))
