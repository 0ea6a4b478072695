"""Just enough algebra to see a formula through its spelling and its definitions."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ratesim.equations.expression import UNITY, ZERO, Call, Expression, Number, call, times, total

MOST_TERMS = 12  # a longer sum is left as it is written

Monomial = frozenset[tuple[Expression, int]]
Polynomial = dict[Monomial, float]


class Term(NamedTuple):
    """coefficient * exp(exponent)"""

    coefficient: Expression
    exponent: Expression = ZERO


def negative(expression: Expression) -> Expression:
    match expression:
        case Number(value):
            return Number(-value)
        case Call("neg", (operand,)):
            return operand
        case Call("mul" | "div" as function, (Number() | Call("neg") as left, right)):
            return call(function, negative(left), right)
    return call("neg", expression)


def minus(left: Expression, right: Expression) -> Expression:
    if left == right:
        return ZERO
    return left if right == ZERO else negative(right) if left == ZERO else call("sub", left, right)


def scaled(left: Expression, right: Expression) -> Expression:
    if isinstance(left, Number) and isinstance(right, Number):
        return Number(left.value * right.value)
    return times(left, right)


def multiplied(left: Iterable[Term], right: list[Term]) -> list[Term]:
    return [Term(scaled(a, b), total([u, v])) for a, u in left for b, v in right]


def has_exponential(terms: list[Term]) -> bool:
    return any(term.exponent != ZERO for term in terms)


class Algebra:
    """Reads expressions, and the definitions that it has been told of."""

    def __init__(self) -> None:
        self._definitions: dict[Expression, Expression] = {}
        self._terms: dict[Expression, list[Term]] = {}
        self._polynomials: dict[Expression, Polynomial] = {}

    def define(self, name: Expression, expression: Expression) -> None:
        """In the order of evaluation, so that a long chain needs no deep recursion."""
        self._definitions[name] = self.seen_through(expression)
        self._polynomials[name] = self._polynomial(expression)
        if has_exponential(terms := self.terms(expression)):
            self._terms[name] = terms

    def seen_through(self, expression: Expression) -> Expression:
        return self._definitions.get(expression, expression)

    def terms(self, expression: Expression) -> list[Term]:
        """The expression as a sum of exponentials. Any plain term comes first."""
        match expression:
            case Call("exp", (exponent,)):
                found = [Term(UNITY, exponent)]
            case Call("pow", (Number(base), exponent)) if 0 < base < math.inf:
                found = [Term(UNITY, scaled(Number(math.log(base)), exponent))]
            case Call("pow", (Call("exp", (inner,)), exponent)):
                found = [Term(UNITY, scaled(inner, exponent))]
            case Call("add", (left, right)):
                found = self.terms(left) + self.terms(right)
            case Call("sub" | "neg", (*first, last)):
                found = [term for part in first for term in self.terms(part)]
                found += [Term(negative(c), u) for c, u in self.terms(last)]
            case Call("mul", (left, right)):
                found = multiplied(self.terms(left), self.terms(right))
            case Call("div", (left, right)) if len(below := self.terms(right)) == 1:
                divisor, shift = below[0]
                found = [
                    Term(c if divisor == UNITY else call("div", c, divisor), minus(u, shift))
                    for c, u in self.terms(left)
                ]
            case Call():
                found = []
            case _:
                found = self._terms.get(expression, [])
        if not has_exponential(found) or len(found) > MOST_TERMS:
            return [Term(expression)]
        plain = [c for c, u in found if u == ZERO]
        return [Term(total(plain))] * bool(plain) + [t for t in found if t.exponent != ZERO]

    def shares_a_factor(self, left: Expression, right: Expression) -> bool:
        first, second = (
            {atom for monomial in self._polynomial(side) for atom, power in monomial if power > 0}
            for side in (left, right)
        )
        return bool(first & second)

    def ratio(self, top: Expression, bottom: Expression) -> Expression | None:
        """top / bottom, if it cancels to a plain product."""
        above, below = self._polynomial(top), self._polynomial(bottom)
        if not below or len(above) != len(below):
            return None
        inverse = _inverse(*next(iter(below.items())))
        for candidate in above.items():
            quotient = _product(dict([candidate]), inverse)
            again = _product(quotient, below)
            if all(math.isclose(again.get(m, 0), c, rel_tol=1e-14) for m, c in above.items()):
                ((monomial, coefficient),) = quotient.items()
                result: Expression = Number(coefficient)
                for atom, power in sorted(monomial, key=lambda pair: (-pair[1], repr(pair[0]))):
                    for _ in range(abs(power)):
                        result = times(result, atom) if power > 0 else call("div", result, atom)
                return result
        return None

    def _polynomial(self, expression: Expression) -> Polynomial:
        whole: Polynomial = {frozenset([(expression, 1)]): 1.0}
        match expression:
            case Number(value) if math.isfinite(value):
                found: Polynomial = {frozenset(): value}
            case Call("add" | "sub" | "neg" as function, (*first, last)):
                found = dict(self._polynomial(first[0])) if first else {}
                for monomial, c in self._polynomial(last).items():
                    found[monomial] = found.get(monomial, 0) + (c if function == "add" else -c)
            case Call("mul", (left, right)):
                found = _product(self._polynomial(left), self._polynomial(right))
            case Call("div", (left, right)):
                below = self._polynomial(right)
                single = next(iter(below.items())) if len(below) == 1 else None
                inverse = _inverse(*single) if single else {frozenset([(right, -1)]): 1.0}
                found = _product(self._polynomial(left), inverse)
            case Call("pow", (base, Number(2.0))):
                found = _product(*[self._polynomial(base)] * 2)
            case _:
                found = self._polynomials.get(expression, whole)
        degree = max((sum(abs(power) for _, power in monomial) for monomial in found), default=0)
        if max(len(found), degree) > MOST_TERMS:
            return whole
        return {monomial: c for monomial, c in found.items() if c}


def _inverse(monomial: Monomial, coefficient: float) -> Polynomial:
    return {frozenset((atom, -power) for atom, power in monomial): 1 / coefficient}


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for first, a in left.items():
        for second, b in right.items():
            powers = dict(first)
            powers |= {atom: powers.get(atom, 0) + power for atom, power in second}
            result[frozenset(pair for pair in powers.items() if pair[1])] += a * b
    return result


def signed(factor: Expression, same: Expression, opposite: Expression) -> Expression:
    """A negative factor turns the terms of one sign into those of the other."""
    if isinstance(factor, Number) and factor.value > 0:
        return times(factor, same)
    chosen = call("where", call("lt", factor, ZERO), opposite, same)
    return call("add", times(factor, chosen), ZERO)  # adding 0 turns -0.0 into 0.0
