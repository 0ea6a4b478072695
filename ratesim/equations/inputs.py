"""Find the sum in which a cell's inputs meet, and what each adds to it.

A sum is read as coefficients times terms. Definitions are written out, and a state that only
filters its input stands for the value that it would settle to.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from ratesim.equations.expression import (
    UNITY,
    ZERO,
    Call,
    Expression,
    Name,
    Number,
    call,
    names,
    nodes,
    times,
)
from ratesim.equations.functions import is_noise
from ratesim.equations.parser import Equation, Kind
from ratesim.equations.signs.cell import Cell
from ratesim.units import conversion, mV

Terms = dict[Expression, Expression]  # each with its coefficient

_MINUS = Number(-1.0)
_SUMS = ("add", "sub")


@dataclass(frozen=True)
class InputSum:
    synaptic: dict[str, Expression]  # the coefficient of each summed variable
    external: Terms
    filters: int = 0  # on the way from the synapses
    is_read_out: bool = False  # of filters, with no further state before the output

    @property
    def is_scaled(self) -> bool:
        return any(coefficient not in (UNITY, _MINUS) for coefficient in self.synaptic.values())


class InputFinder:
    """`summed` are the variables that synapses set.

    `driven` are the backgrounds and the declared inputs of the run. `varied` also holds its other
    inputs, and each unit's own settings.
    """

    def __init__(
        self,
        lines: Mapping[str, Equation],
        cell: Cell,
        summed: Collection[str],
        varied: Collection[str],
        driven: Collection[str],
    ) -> None:
        self._cell, self._summed = cell, summed
        self._lines = {
            name: replace(line, expression=_drift(line.expression))
            if line.kind is Kind.STATE and line.expression
            else line
            for name, line in lines.items()
        }
        self._varied, self._driven, self._internal = varied, driven, cell.downstream(summed)

    def find(
        self, targets: Collection[str], outputs: Collection[str], external: bool
    ) -> InputSum | None:
        """The first sum in which `targets` and the external inputs have all met, if there is one.

        Constants that are added after a gain or a filter belong to the transfer function, unless
        nothing else was added.
        """
        sums = [InputSum(dict.fromkeys(targets, UNITY), {})] if len(targets) == 1 else []
        for line, node in self._additions(outputs):
            terms = self._terms(node, line)
            filters = self._settle(terms, line)
            synaptic = {name: terms[Name(name)] for name in targets if Name(name) in terms}
            added = {t: c for t, c in terms.items() if external and self._is_external(t, line)}
            onward = self._cell.downstream([line.name]) & self._cell.upstream(outputs)
            is_read_out = bool(filters) and onward.isdisjoint(self._cell.rates)
            is_threshold = is_read_out and len(targets) == 1 and not self._count_varied(added)
            if len(synaptic) == len(targets) and not is_threshold:
                sums.append(InputSum(synaptic, added, filters, is_read_out))
        return max(sums, key=self._merit, default=None)

    def strays(self, found: InputSum, outputs: Collection[str]) -> list[Expression]:
        """Inputs that are added to a function of the synaptic input, and so never meet it."""
        strays = []
        for line, node in self._additions(outputs):
            terms = self._terms(node, line)
            self._settle(terms, line)
            is_on_the_way = self._distance(node) == self._distance(line.expression or node)
            acts = not self._cell.upstream(names(node)).isdisjoint(found.synaptic)
            if is_on_the_way and acts and not any(Name(name) in terms for name in self._summed):
                strays += [
                    t for t in terms if self._is_external(t, line) and t not in found.external
                ]
        return [term for term in strays if self._count_varied([term])]

    def _merit(self, found: InputSum) -> tuple[int, ...]:
        varied, count = self._count_varied(found.external), len(found.external)
        return (
            varied,
            count > 0,
            -found.filters,
            not found.is_scaled,
            -count if found.is_read_out else count,
        )

    def _count_varied(self, terms: Collection[Expression]) -> int:
        return sum(not self._cell.upstream(names(t)).isdisjoint(self._varied) for t in terms)

    def _additions(self, outputs: Collection[str]) -> Iterator[tuple[Equation, Expression]]:
        """Each sum on the way to the output, but not its parts: `a + b` in `a + b - c` is none."""
        before = self._cell.upstream(outputs) & self._internal
        last = max((self._distance(Name(name)) for name in outputs), default=0)
        for name, line in self._lines.items():
            if name in before and line.expression and self._distance(Name(name)) <= last:
                sums = [
                    n for n in nodes(line.expression) if isinstance(n, Call) and n.function in _SUMS
                ]
                parts = {id(part) for node in sums for part in node.arguments}
                yield from ((line, node) for node in reversed(sums) if id(node) not in parts)

    def _is_external(self, term: Expression, line: Equation) -> bool:
        if self._internal.isdisjoint(names(term)):
            return line.name not in names(term)
        # An input that the cell's own state scales, as a homeostatic gain does.
        read = self._cell.upstream(names(term), self._cell.definitions.__contains__)
        is_later = self._distance(term) > self._distance(line.expression or term)
        return is_later and not read.isdisjoint(self._driven)

    def _terms(self, node: Expression, line: Equation) -> Terms:
        match node:
            case Call("sub", (Name(a), Name(b))) if self._is_leak(a, b):
                return {Name(b): _MINUS}
            case Call("sub", (Name(a), Name(b))) if self._is_leak(b, a):
                return {Name(a): UNITY}
            case Call("add" | "sub" as function, (left, right)):
                second = _scaled(self._terms(right, line), _MINUS if function == "sub" else UNITY)
                return _merged(self._terms(left, line), second)
            case Call("neg", (operand,)):
                return _scaled(self._terms(operand, line), _MINUS)
            case _ if self._internal.isdisjoint(names(node)):
                return {node: UNITY}
            case Name(name) if name in self._cell.definitions and name in self._lines:
                return self._terms(self._lines[name].expression or node, line)
            case Call("mul", factors):
                part, gain = sorted(factors, key=self._distance)
                return self._times(node, part, gain, line)
            case Call("div", (part, divisor)):
                return self._times(node, part, call("div", UNITY, divisor), line)
        return {node: UNITY}

    def _times(self, node: Expression, part: Expression, gain: Expression, line: Equation) -> Terms:
        """A gain may depend on the cell's state, as a driving force does, but not on its input."""
        if self._distance(gain) <= self._distance(part):
            return {node: UNITY}
        terms = self._terms(part, line)
        if self._internal.intersection(names(part)) == {line.name}:  # a leak or a conductance
            if not self._cell.upstream(names(gain)).isdisjoint(self._driven) and gain in nodes(
                node
            ):
                return {gain: part}
            terms = {term: c for term, c in terms.items() if line.name in names(term)}
        return _scaled(terms, gain)

    def _distance(self, node: Expression) -> float:
        """The number of states between the synapses and an expression."""
        reached, seen, count = set(names(node)), set[str](), 0
        while reached := self._cell.upstream(reached, self._cell.definitions.__contains__) - seen:
            if not reached.isdisjoint(self._summed):
                return count
            seen, count = seen | reached, count + 1
            reached = {name for state in reached for name in self._cell.reads.get(state, ())}
        return math.inf

    def _is_leak(self, constant: str, state: str) -> bool:
        """Whether a difference is like E_L - v, whose constant is a resting potential."""
        is_state = state in self._cell.rates and constant not in self._lines
        return is_state and conversion(self._lines[state].unit, mV) is not None

    def _settle(self, terms: Terms, line: Equation) -> int:
        """Put each filter's input in its place, by elimination. Returns how many there were."""
        filters = self._filters(terms, line)
        for state in filters:
            filters += [s for s in self._filters(self._balance(state), line) if s not in filters]
        balances = [self._balance(state) for state in filters]
        for state in filters:
            balance = next((balance for balance in balances if state in balance), None)
            if balance is None:  # it integrates, and never settles
                continue
            balances.remove(balance)
            solved = _scaled(balance, call("div", _MINUS, balance.pop(state)))
            for other in (terms, *balances):
                if state in other:
                    gain = other.pop(state)
                    other.update(_merged(other, _scaled(solved, gain)))
        return len(filters)

    def _filters(self, terms: Terms, line: Equation) -> list[Name]:
        """The states that come before the line, and that are linear in what they are fed."""
        return [
            term
            for term in terms
            if isinstance(term, Name) and term.name in self._cell.rates
            if term.name in self._internal and line.name not in self._cell.upstream([term.name])
            if all(
                (isinstance(fed, Name) and self._internal.isdisjoint(names(gain)))
                or self._internal.isdisjoint([*names(fed), *names(gain)])
                for fed, gain in self._balance(term).items()
            )
        ]

    def _balance(self, state: Name) -> Terms:
        """What is zero once a state has settled."""
        line = self._lines[state.name]
        return self._terms(line.expression or UNITY, line)


def _drift(node: Expression) -> Expression:
    """Without white noise, which has no value at an instant, and none on average."""
    if not isinstance(node, Call):
        return ZERO if isinstance(node, Name) and is_noise(node.name) else node
    match node.function, arguments := tuple(map(_drift, node.arguments)):
        case ("mul", _) if ZERO in arguments:
            return ZERO
        case ("div" | "neg", (Number(0.0), *_)):
            return ZERO
        case ("add" | "sub", (kept, Number(0.0))) | ("add", (Number(0.0), kept)):
            return kept
        case ("sub", (Number(0.0), kept)):
            return call("neg", kept)
    return Call(node.function, arguments)


def _scaled(terms: Terms, gain: Expression) -> Terms:
    return {term: _product(gain, coefficient) for term, coefficient in terms.items()}


def _product(left: Expression, right: Expression) -> Expression:
    if isinstance(left, Number) and isinstance(right, Number):
        return Number(left.value * right.value)
    return times(left, right)


def _merged(first: Terms, second: Terms) -> Terms:
    both = {term: call("add", first[term], second[term]) for term in first if term in second}
    return first | second | both
