"""The chain rule, backwards through one expression.

At kinks, cusps and overflows it gives what the interpreter's torch functions give.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce

from ratesim.equations.expression import UNITY, ZERO, Call, Expression, Number, call, leaves, times

_HALF, _INFINITY = Number(0.5), Number(math.inf)


def _operator(function: str) -> Callable[..., Expression]:
    return lambda *arguments: call(function, *arguments)


add, sub, div, neg = map(_operator, ("add", "sub", "div", "neg"))
where, lt, gt, eq = map(_operator, ("where", "lt", "gt", "eq"))


def _square(x: Expression) -> Expression:
    return times(x, x)


def _unless_infinite(y: Expression, term: Expression) -> Expression:
    """An infinite result passes no gradient back: what is finite after it has gone flat."""
    return where(eq(call("abs", y), _INFINITY), ZERO, term)


def _winner(g: Expression, loses: Expression, tied: Expression) -> Expression:
    return where(loses, ZERO, where(tied, times(g, _HALF), g))


def _arctan2(g: Expression, y: Expression, a: Expression, b: Expression) -> list[Expression]:
    size = add(_square(a), _square(b))
    share = where(eq(size, ZERO), ZERO, div(g, size))
    return [times(share, b), neg(times(share, a))]


def _clip(g: Expression, y: Expression, *arguments: Expression) -> list[Expression]:
    x, low, high = arguments
    return [
        where(add(lt(x, low), gt(x, high)), ZERO, g),
        where(times(lt(x, low), lt(low, high)), g, ZERO),
        where(add(gt(x, high), lt(high, low)), g, ZERO),
    ]


# From the gradient g by a function's value y, and its arguments, to the gradient by each of them.
_RULES: dict[str, Callable[..., list[Expression]]] = {
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, neg(g)],
    "neg": lambda g, y, x: [neg(g)],
    "mul": lambda g, y, a, b: [times(g, b), times(g, a)],
    "div": lambda g, y, a, b: [div(g, b), neg(times(g, div(div(a, b), b)))],
    "mod": lambda g, y, a, b: [g, neg(times(g, call("floor", div(a, b))))],
    "abs": lambda g, y, x: [times(g, call("sign", x))],
    "relu": lambda g, y, x: [where(gt(y, ZERO), g, ZERO)],
    "minimum": lambda g, y, a, b: [_winner(g, gt(a, b), eq(a, b)), _winner(g, lt(a, b), eq(a, b))],
    "maximum": lambda g, y, a, b: [_winner(g, lt(a, b), eq(a, b)), _winner(g, gt(a, b), eq(a, b))],
    "clip": _clip,
    "exp": lambda g, y, x: [_unless_infinite(y, times(g, y))],
    "expm1": lambda g, y, x: [_unless_infinite(y, times(g, add(y, UNITY)))],
    "sinh": lambda g, y, x: [_unless_infinite(y, times(g, call("cosh", x)))],
    "cosh": lambda g, y, x: [_unless_infinite(y, times(g, call("sinh", x)))],
    "log": lambda g, y, x: [div(g, x)],
    "log10": lambda g, y, x: [div(g, times(x, Number(math.log(10))))],
    "log1p": lambda g, y, x: [div(g, add(x, UNITY))],
    "sigmoid": lambda g, y, x: [times(g, times(y, sub(UNITY, y)))],
    "softplus": lambda g, y, x: [times(g, call("sigmoid", x))],
    "tanh": lambda g, y, x: [times(g, sub(UNITY, _square(y)))],
    "erf": lambda g, y, x: [
        times(times(g, Number(2 / math.pi**0.5)), call("exp", neg(_square(x))))
    ],
    "sin": lambda g, y, x: [times(g, call("cos", x))],
    "cos": lambda g, y, x: [neg(times(g, call("sin", x)))],
    "tan": lambda g, y, x: [times(g, add(UNITY, _square(y)))],
    "arcsin": lambda g, y, x: [div(g, call("sqrt", sub(UNITY, _square(x))))],
    "arccos": lambda g, y, x: [neg(div(g, call("sqrt", sub(UNITY, _square(x)))))],
    "arctan": lambda g, y, x: [div(g, add(UNITY, _square(x)))],
    "arctan2": _arctan2,
    "float32": lambda g, y, x: [call("float64", g)],
    "float64": lambda g, y, x: [call("float32", g)],
}
_FLAT = {"floor", "ceil", "int", "sign", "lt", "le", "gt", "ge", "eq", "ne"}


def moving_leaves(expression: Expression) -> list[Expression]:
    """The leaves by which an expression can have a derivative."""
    if not isinstance(expression, Call):
        return leaves(expression)
    arguments = expression.arguments[expression.function == "where" :]
    return [] if expression.function in _FLAT else [x for a in arguments for x in moving_leaves(a)]


class ChainRule:
    """`resolution` is the dtype's epsilon."""

    def __init__(self, is_wanted: Callable[[Expression], bool], resolution: float) -> None:
        self._is_wanted, self._resolution = is_wanted, resolution

    def terms(
        self, node: Expression, g: Expression, value: Expression | None = None
    ) -> Iterator[tuple[Expression, Expression]]:
        """Each wanted leaf with a term of its gradient. `value` holds the node's, if given."""
        if not any(map(self._is_wanted, moving_leaves(node))):
            return
        if not isinstance(node, Call):
            yield node, g
            return
        y, arguments = value or node, node.arguments
        if node.function == "where":
            yield from self._either(arguments[0], (arguments[1], g), (arguments[2], g))
        elif node.function == "reciprocal":  # where the divisor overflows, `limit` stands in
            divisor, limit = arguments
            is_large = eq(_square(divisor), _INFINITY)
            yield from self._either(is_large, (limit, g), (divisor, neg(times(g, _square(y)))))
        else:
            special: dict = {"pow": self._power, "sqrt": self._root, "exprel": self._exprel}
            rule = special.get(node.function) or _RULES[node.function]
            for argument, gradient in zip(arguments, rule(g, y, *arguments), strict=True):
                yield from self.terms(argument, gradient)

    def _either(
        self,
        test: Expression,
        yes: tuple[Expression, Expression],
        no: tuple[Expression, Expression],
    ) -> Iterator[tuple[Expression, Expression]]:
        """The choice is made at the leaves, since the branch that is not taken may be NaN."""
        yield from ((leaf, where(test, term, ZERO)) for leaf, term in self.terms(*yes))
        yield from ((leaf, where(test, ZERO, term)) for leaf, term in self.terms(*no))

    def _steep(self, g: Expression) -> Expression:
        """A root's slope at 0 is steep but finite, so that a factor of 0 before it gives 0."""
        return times(g, Number(1 / self._resolution))

    def _root(self, g: Expression, y: Expression, x: Expression) -> list[Expression]:
        return [where(eq(y, ZERO), self._steep(g), div(times(g, _HALF), y))]

    def _power(
        self, g: Expression, y: Expression, base: Expression, exponent: Expression
    ) -> list[Expression]:
        is_number = isinstance(exponent, Number)
        lower = Number(exponent.value - 1) if isinstance(exponent, Number) else sub(exponent, UNITY)
        slope = times(g, times(exponent, base if lower == UNITY else call("pow", base, lower)))
        at_zero = eq(base, ZERO)
        if not is_number or lower.value < 0:  # type: ignore[attr-defined]
            cusp = times(at_zero, times(gt(exponent, ZERO), lt(exponent, UNITY)))
            slope = where(eq(exponent, ZERO), ZERO, where(cusp, self._steep(g), slope))
        is_flat = times(at_zero, call("ge", exponent, ZERO))
        return [slope, where(is_flat, ZERO, times(g, times(y, call("log", base))))]

    def _exprel(self, g: Expression, y: Expression, x: Expression) -> list[Expression]:
        """Near zero the quotient cancels, and a series takes over."""
        terms: list[Expression] = [Number(n / math.factorial(n + 1)) for n in range(6, 0, -1)]
        series = reduce(lambda inner, term: add(term, times(x, inner)), terms)
        is_near = lt(call("abs", x), Number((1000 * self._resolution) ** (1 / 7)))
        slope = where(is_near, series, div(sub(call("exp", x), y), x))
        return [_unless_infinite(y, times(g, slope))]
