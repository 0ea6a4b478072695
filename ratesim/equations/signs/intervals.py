"""Interval arithmetic: bounds on what each function gives, from bounds on its arguments."""

import math
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

import numpy as np

from ratesim.equations.numeric import NUMPY_FUNCTIONS


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def sign(self) -> int | None:
        """+1 or -1 if it lies on one side of zero, 0 if it is zero, and None if it spans it."""
        if self.low < 0 < self.high:
            return None
        return (self.high > 0) - (self.low < 0)

    @property
    def is_point(self) -> bool:
        return self.low == self.high


ANY, NOTHING = Interval(-inf, inf), Interval(0.0, 0.0)
POSITIVE, NEGATIVE = Interval(0.0, inf), Interval(-inf, 0.0)
SHARE = Interval(0.0, 1.0)

# Functions that never fall as any of their arguments rises.
RISING = frozenset(
    """exp expm1 exprel log log10 log1p sqrt sigmoid softplus erf sinh tanh arcsin arctan floor
    ceil int relu sign minimum maximum clip""".split()  # noqa: SIM905
)
_DOMAINS = {
    **dict.fromkeys(("log", "log10", "sqrt"), POSITIVE),
    **dict.fromkeys(("arcsin", "arccos"), Interval(-1.0, 1.0)),
    "log1p": Interval(-1.0, inf),
}


def point(value: float) -> Interval:
    return Interval(value, value)


def hull(values: Iterable[float]) -> Interval:
    listed = [float(value) for value in values]
    return ANY if any(map(math.isnan, listed)) else Interval(min(listed), max(listed))


def half_line(x: Interval) -> Interval:
    """All that has the same sign. Zero counts as positive."""
    return ANY if x.sign is None else NEGATIVE if x.sign == -1 else POSITIVE


def negated(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def plus(x: Interval, y: Interval) -> Interval:
    return Interval(_sum(x.low, y.low, -inf), _sum(x.high, y.high, inf))


def times(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0.0 for a in x for b in y]
    return Interval(min(corners), max(corners))


def inverse(x: Interval) -> Interval:
    if x.sign is None:
        return ANY
    if x.sign == -1:
        return negated(inverse(negated(x)))
    return Interval(1 / x.high if x.high else inf, 1 / x.low if x.low else inf)


def size(x: Interval) -> Interval:
    return Interval(max(x.low, -x.high, 0.0), max(-x.low, x.high))


def power(base: Interval, exponent: Interval) -> Interval:
    is_whole = exponent.is_point and float(exponent.low).is_integer()
    if is_whole and exponent.low < 0:
        return inverse(power(base, negated(exponent)))
    if is_whole and exponent.low % 2 == 0:
        base = size(base)
    elif not is_whole:
        # One fractional power of a negative number is NaN, but a varying exponent may be odd.
        if base.low < 0 and not exponent.is_point:
            return ANY
        base = Interval(max(base.low, 0.0), max(base.high, 0.0))
    return hull(np.power(a, b) for a in base for b in exponent)


def apply(function: str, *arguments: Interval) -> Interval:
    match function, arguments:
        case "add", (x, y):
            return plus(x, y)
        case "sub", (x, y):
            return plus(x, negated(y))
        case "mul", (x, y):
            return times(x, y)
        case "div", (x, y):
            return times(x, inverse(y))
        case "neg", (x,):
            return negated(x)
        case "pow", (x, y):
            return power(x, y)
        case "abs", (x,):
            return size(x)
        case "where", (condition, x, y):
            return hull([*(x if condition.sign != 0 else ()), *(y if _holds_0(condition) else ())])
    compute = NUMPY_FUNCTIONS[function]
    if domain := _DOMAINS.get(function):
        arguments = (Interval(*np.clip(arguments[0], *domain)),)
    if function == "cosh":
        arguments = (size(arguments[0]),)
    if function in RISING or function in ("cosh", "arccos") or all(x.is_point for x in arguments):
        return hull(compute(*np.array(arguments)))
    if function in ("lt", "le", "gt", "ge"):
        return hull(compute(np.array(arguments[0]), np.array(arguments[1][::-1])))
    if function in ("eq", "ne"):
        return SHARE
    if function == "mod":
        return hull([0.0, *arguments[1]])
    reach = {"sin": 1.0, "cos": 1.0, "arctan2": math.pi}.get(function, inf)
    return Interval(-reach, reach)


def _holds_0(x: Interval) -> bool:
    return x.low <= 0 <= x.high


def _sum(a: float, b: float, undefined: float) -> float:
    """Terms that cancel but for rounding cancel exactly, since the rounding has a sign too."""
    total = a + b
    if math.isnan(total):
        return undefined
    return 0.0 if abs(total) < 1e-13 * abs(a) else total
