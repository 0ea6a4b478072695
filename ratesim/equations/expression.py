"""Expression trees, and the few ways to walk and build them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce


@dataclass(frozen=True)
class Expression:
    """A node. Operators are calls too; every other kind of node is a leaf."""


@dataclass(frozen=True)
class Number(Expression):
    value: float


@dataclass(frozen=True)
class Name(Expression):
    name: str


@dataclass(frozen=True)
class Call(Expression):
    function: str
    arguments: tuple[Expression, ...]


ZERO, UNITY = Number(0.0), Number(1.0)


def call(function: str, *arguments: Expression) -> Call:
    return Call(function, arguments)


def nodes(expression: Expression) -> Iterator[Expression]:
    """Every node, left to right."""
    pending = [expression]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, Call):
            pending.extend(reversed(node.arguments))


def leaves(expression: Expression) -> list[Expression]:
    """The leaves other than numbers, each once."""
    return list(dict.fromkeys(n for n in nodes(expression) if not isinstance(n, Call | Number)))


def names(expression: Expression) -> list[str]:
    return [leaf.name for leaf in leaves(expression) if isinstance(leaf, Name)]


def map_leaves(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    if isinstance(expression, Call):
        arguments = [map_leaves(argument, change) for argument in expression.arguments]
        return Call(expression.function, tuple(arguments))
    return change(expression)


def times(left: Expression, right: Expression) -> Expression:
    if left == UNITY or right == UNITY:
        return right if left == UNITY else left
    return call("mul", left, right)


def total(terms: Iterable[Expression]) -> Expression:
    kept = [term for term in terms if term != ZERO]
    return reduce(lambda left, right: call("add", left, right), kept) if kept else ZERO


def factors(expression: Expression, divides: bool = False) -> list[tuple[Expression, bool]]:
    """The factors of a product, each with whether it stands in the denominator."""
    match expression:
        case Call("mul" | "div" as function, (left, right)):
            return factors(left, divides) + factors(right, divides != (function == "div"))
        case Call("neg", (operand,)):
            return [(Number(-1.0), False), *factors(operand, divides)]
    return [(expression, divides)]


def product(parts: Iterable[tuple[Expression, bool]]) -> Expression:
    """The inverse of `factors`."""
    result: Expression = UNITY
    for factor, divides in parts:
        result = call("div", result, factor) if divides else times(result, factor)
    return result
