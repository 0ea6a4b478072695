"""The part of an expression that is linear in one of its leaves."""

from collections.abc import Callable

from ratesim.equations.expression import ZERO, Call, Expression, Name, call, names
from ratesim.equations.expression import times as multiply
from ratesim.equations.expression import total as add_up

# For a leaf: None if it does not depend on the variable, or else its linear coefficient.
LeafCoefficient = Callable[[Expression], Expression | None]


def linear_coefficient(expression: Expression, of_leaf: LeafCoefficient) -> Expression | None:
    """A in `expression = A * x + rest`, or None if the expression does not depend on x.

    Terms that are nonlinear in x belong to the rest.
    """
    if not isinstance(expression, Call):
        return of_leaf(expression)
    inner = [linear_coefficient(argument, of_leaf) for argument in expression.arguments]
    if all(coefficient is None for coefficient in inner):
        return None
    match expression.function, inner:
        case "add", _:
            return add_up(coefficient or ZERO for coefficient in inner)
        case "sub", [left, right]:
            return add_up([left or ZERO, _scaled(right, lambda a: call("neg", a))])
        case "neg", [operand]:
            return _scaled(operand, lambda a: call("neg", a))
        case "mul", [left, None]:
            return _scaled(left, lambda a: multiply(a, expression.arguments[1]))
        case "mul", [None, right]:
            return _scaled(right, lambda a: multiply(expression.arguments[0], a))
        case "div", [left, None]:
            return _scaled(left, lambda a: call("div", a, expression.arguments[1]))
    return ZERO


def _scaled(
    coefficient: Expression | None, scale: Callable[[Expression], Expression]
) -> Expression:
    return ZERO if coefficient is None or coefficient == ZERO else scale(coefficient)


def is_linear(expression: Expression, among: Callable[[str], bool]) -> bool:
    """Whether the names picked by `among` only appear as terms `coefficient * name`."""

    def holds(node: Expression) -> bool:
        return any(among(name) for name in names(node))

    if isinstance(expression, Name) or not holds(expression):
        return True
    match expression:
        case Call("add" | "sub" | "neg", arguments):
            return all(is_linear(argument, among) for argument in arguments)
        case Call("mul", (left, right)) if not holds(left):
            return is_linear(right, among)
        case Call("mul" | "div", (left, right)) if not holds(right):
            return is_linear(left, among)
        case Call("where", (condition, left, right)) if not holds(condition):
            return is_linear(left, among) and is_linear(right, among)
    return False
