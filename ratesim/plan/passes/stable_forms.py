"""Respell transfer functions so that no value on the way is infinite or 0 / 0.

`1 / (1 + exp(-x))` is finite far out, but its chain rule is 0 * inf there. Each rule here is an
identity, so values change by rounding only, or from NaN or infinity to their limit.

`reciprocal(d, limit)` is 1 / d. Where d overflows, its gradient is that of `limit`.
"""

import math
from dataclasses import replace
from functools import reduce
from typing import TypeVar

from ratesim.equations.expression import (
    UNITY,
    ZERO,
    Call,
    Expression,
    Number,
    call,
    factors,
    leaves,
    product,
    times,
    total,
)
from ratesim.plan.ordering import in_order
from ratesim.plan.passes.algebra import Algebra, Term, has_exponential, minus, multiplied, negative
from ratesim.plan.program import Assign, Load, Operation, SynapseSum
from ratesim.plan.system import System

Factors = list[tuple[Expression, bool]]  # each with whether it divides
Found = tuple[Factors, Factors] | None  # the factors that a rule leaves, and those that it makes
Rule = TypeVar("Rule", bound=Operation)

STEEP = 4  # a higher power can overflow float32 at ordinary values


def with_stable_forms(system: System) -> System:
    """The same system, respelled."""
    result = replace(system, slots=dict(system.slots), rules=dict(system.rules))
    speller = _Speller(result)
    for rule in in_order(system.rules):
        result.rules[rule.target] = speller.respelled(rule)
        speller.learn(result.rules[rule.target])
    result.derivatives = {x: speller.respelled(rule) for x, rule in system.derivatives.items()}
    return result


class _Speller:
    def __init__(self, system: System) -> None:
        self._system, self._algebra = system, Algebra()
        self._varying: set[Expression] = {*system.derivatives, *system.memories}
        self._rule: Operation
        self._keeps_parts = False

    def learn(self, rule: Operation) -> None:
        if isinstance(rule, Load) or not self._varying.isdisjoint(rule.reads()):
            self._varying.add(rule.target)
        is_plain = rule.target not in self._system.held
        if isinstance(rule, Assign) and is_plain:
            self._algebra.define(rule.target, rule.operand)

    def respelled(self, rule: Rule) -> Rule:
        if not isinstance(rule, Assign | SynapseSum):
            return rule
        self._rule, self._keeps_parts = rule, isinstance(rule, Assign)
        return replace(rule, operand=self._respell(rule.operand))

    def _respell(self, expression: Expression) -> Expression:
        if not isinstance(expression, Call):
            return expression
        function, before = expression.function, self._keeps_parts
        if function in ("mul", "div", "pow") and (better := self._quotient(factors(expression))):
            return better
        # Only what stands inside a `where` has its gradient guarded.
        self._keeps_parts = before and function != "where"
        arguments = tuple([self._respell(argument) for argument in expression.arguments])
        self._keeps_parts = before
        if function in ("log", "log1p"):
            inside = arguments[0] if function == "log" else call("add", UNITY, arguments[0])
            terms = self._algebra.terms(inside)
            if len(terms) == 2 and terms[0] == Term(UNITY) and (lead := _lead(*terms[::-1])):
                return call("softplus", lead)
            # A log1p is left alone, since 1 + x would lose the digits that it is there to keep.
            if function == "log" and len(terms) > 1 and not _is_difference(terms):
                shift = self._largest(terms)
                return call("add", shift, call("log", self._shifted(terms, shift)))
        return Call(function, arguments)

    def _part(self, expression: Expression) -> Expression:
        """A slot for a value that is needed more than once."""
        if not (self._keeps_parts and isinstance(expression, Call)):
            return expression
        target = self._rule.target
        return self._system.array(f"{target.name} part", target.space, expression, self._rule.line)

    def _quotient(self, parts: Factors) -> Expression | None:
        """A better form of a product, if there is one."""
        for rule in (self._exprel, self._power, self._logistic, self._hill):
            for k, (factor, divides) in enumerate(parts):
                if found := rule(factor, divides, parts[:k] + parts[k + 1 :]):
                    rest, made = found
                    return product([(self._respell(product(rest)), False), *made])
        return None

    def _exprel(self, factor: Expression, divides: bool, rest: Factors) -> Found:
        """x / (exp(k * x) - 1), and its inverse."""
        match self._algebra.seen_through(factor):
            case Call("expm1", (exponent,)):
                coefficient: Expression = UNITY
            case Call("exprel", (exponent,)) if divides:  # on its own, as c * inf has no gradient
                return rest, [(call("exprel", self._respell(exponent)), True)]
            case _ if _is_difference(terms := self._algebra.terms(factor)):
                coefficient, exponent = terms[1]
            case _:
                return None
        shared = [
            k
            for k, (other, below) in enumerate(rest)
            if below != divides and self._algebra.shares_a_factor(other, exponent)
        ]
        for chosen in [shared, *([k] for k in shared)] if shared else []:
            if ratio := self._algebra.ratio(product((rest[k][0], False) for k in chosen), exponent):
                kept = [part for k, part in enumerate(rest) if k not in chosen]
                constant = ratio if coefficient == UNITY else call("div", ratio, coefficient)
                exprel = call("exprel", self._respell(exponent))
                return kept, [(constant, not divides), (exprel, divides)]
        return None

    def _power(self, factor: Expression, divides: bool, rest: Factors) -> Found:
        """1 / (1 + exp(x))**n, and (1 + exp(x))**-n."""
        base, power = _as_power(self._algebra.seen_through(factor))
        is_negative = sum(isinstance(f, Number) and f.value < 0 for f, _ in factors(power)) % 2
        if power == UNITY or divides == is_negative:
            return None
        if (inverse := self._quotient([(base, True)])) is None:
            return None
        power = negative(power) if is_negative else power
        return rest, [(_raised(inverse, self._respell(power)), False)]

    def _logistic(self, factor: Expression, divides: bool, rest: Factors) -> Found:
        """One sum of exponentials over another."""
        below = self._algebra.terms(factor) if divides else []
        if len(below) < 2 or _is_difference(below):
            return None
        above, kept = [Term(UNITY)], []
        for other, other_divides in rest:
            terms = self._algebra.terms(other)
            if not other_divides and has_exponential(terms) and len(above) == 1:
                above = multiplied(above, terms)
            else:
                kept.append((other, other_divides))
        above, below = self._each_respelled(above), self._each_respelled(below)
        for own, rival in (below, below[::-1]) if len(below) == 2 else ():
            lead = _lead(own, rival)
            if lead is not None and [term.exponent for term in above] == [own.exponent]:
                made = [(above[0].coefficient, False), (call("sigmoid", lead), False)]
                return kept, made + [(own.coefficient, True)] * (own.coefficient != UNITY)
        if above == [Term(UNITY)] and below[0].exponent == ZERO:
            divisor = total(c if u == ZERO else times(c, call("exp", u)) for c, u in below)
            return kept, [(call("reciprocal", divisor, ZERO), False)]
        shift = self._largest(below)
        return kept, [(self._shifted(above, shift), False), (self._shifted(below, shift), True)]

    def _hill(self, factor: Expression, divides: bool, rest: Factors) -> Found:
        """1 / (1 + (s / x)**n), whose power is infinite at 0, and a steep 1 / (1 + x**n)."""
        seen = self._algebra.seen_through
        match seen(factor):
            case Call("add", (first, second)) if divides:
                pass
            case _:
                return None
        for plain, other in ((first, seen(second)), (second, seen(first))):
            base, power = _as_power(other)
            at_infinity: Expression = ZERO
            match seen(base):
                case Call("div", (top, bottom)) if self._may_vanish(bottom, top):
                    top, bottom = self._respell(top), self._respell(bottom)
                    base, small = call("div", top, bottom), _raised(call("div", bottom, top), power)
                    at_infinity = call("div", small, call("add", times(plain, small), UNITY))
                case _ if isinstance(power, Number) and power.value <= STEEP:
                    continue
                case _ if any(seen(above) == other for above, _ in rest):  # inf / inf anyway
                    continue
            divisor = call("add", plain, _raised(base, power))
            return rest, [(call("reciprocal", divisor, at_infinity), False)]
        return None

    def _may_vanish(self, bottom: Expression, top: Expression) -> bool:
        """A constant under something that varies is a scale, as in r / r_max."""
        varies = [not self._varying.isdisjoint(leaves(side)) for side in (bottom, top)]
        return bool(leaves(bottom)) and (varies[0] or not varies[1])

    def _each_respelled(self, terms: list[Term]) -> list[Term]:
        return [Term(self._respell(c), self._respell(u)) for c, u in terms]

    def _largest(self, terms: list[Term]) -> Expression:
        exponents = [self._part(term.exponent) for term in terms]
        return self._part(reduce(lambda a, b: call("maximum", a, b), exponents))

    def _shifted(self, terms: list[Term], shift: Expression) -> Expression:
        """The sum over exp(shift)."""
        return total(
            times(c, self._part(call("exp", minus(self._part(u), shift)))) for c, u in terms
        )


def _as_power(expression: Expression) -> tuple[Expression, Expression]:
    match expression:
        case Call("pow", (base, power)):
            return base, power
    return expression, UNITY


def _raised(base: Expression, power: Expression) -> Expression:
    return base if power == UNITY else call("pow", base, power)


def _is_difference(terms: list[Term]) -> bool:
    """Whether they are c * exp(u) - c."""
    if len(terms) != 2 or terms[0].exponent != ZERO:
        return False
    first, second = (term.coefficient for term in terms)
    return first == negative(second) or second == negative(first)


def _lead(own: Term, other: Term) -> Expression | None:
    """log(own / other), if that is known to be real."""
    lead = minus(own.exponent, other.exponent)
    match own.coefficient, other.coefficient:
        case a, b if a == b:
            return lead
        case Number(a), Number(b) if b and 0 < a / b < math.inf:
            return call("add", lead, Number(math.log(a / b)))
    return None
