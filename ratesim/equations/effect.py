"""Whether a variable raises or lowers the cell that reads it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ratesim.equations.expression import Call, Expression, Name, Number, factors, names, nodes
from ratesim.equations.parser import Equation, Kind
from ratesim.errors import RatesimError

DRIVING_FORCE = 0  # beside +1 and -1: a sign that depends on the cell's state


class UnclearEffect(RatesimError):
    def __init__(self, reason: str, line: str) -> None:
        super().__init__(reason)
        self.line = line


@dataclass
class EffectReader:
    """Reads signs off one population's equations. `negative` names its negative `params`."""

    equations: Mapping[str, Equation]
    negative: Collection[str]
    _onward: dict[str, tuple[set[int], bool]] = field(default_factory=dict)

    def effect(self, target: str) -> int:
        """+1 or -1. Raises `UnclearEffect` where the equations cannot tell."""
        direct: set[int] = set()
        paths = []
        for equation, signs in self._readers(target):
            direct |= signs
            onward, reaches_state = self._follow(equation)
            if DRIVING_FORCE in signs | onward:
                raise UnclearEffect("it multiplies a driving force", equation.line)
            if len(direct) > 1:
                raise UnclearEffect("it is read with both signs", equation.line)
            paths.append(({sign * step for sign in signs for step in onward}, reaches_state))
        # `inhibition = g * I_i` says nothing until we see that it is subtracted further on.
        overall = _combine(paths)[0]
        return next(iter(overall if len(overall) == 1 else direct), 1)

    def _readers(self, name: str) -> list[tuple[Equation, set[int]]]:
        return [
            (equation, self._signs(equation.expression, name))
            for equation in self.equations.values()
            if equation.expression is not None and name in names(equation.expression)
        ]

    def _follow(self, equation: Equation, depth: int = 0) -> tuple[set[int], bool]:
        """The signs with which a line's value acts further on, and whether it reaches a state."""
        if equation.kind is Kind.STATE or depth > 30:
            return {1}, equation.kind is Kind.STATE
        if equation.name not in self._onward:
            self._onward[equation.name] = set(), False  # a loop through prev() adds nothing
            paths = []
            for reader, signs in self._readers(equation.name):
                onward, reaches_state = self._follow(reader, depth + 1)
                if not reaches_state:  # only a state has a driving force
                    signs = {s for sign in signs for s in ((sign,) if sign else (1, -1))}
                paths.append(({sign * step for sign in signs for step in onward}, reaches_state))
            found, reaches_state = _combine(paths)
            self._onward[equation.name] = found or {1}, reaches_state
        return self._onward[equation.name]

    def _signs(self, expression: Expression, name: str) -> set[int]:
        if not isinstance(expression, Call):
            return {1} if expression == Name(name) else set()
        if expression.function in ("mul", "div", "neg"):
            return self._signs_in_product(expression, name)
        inner = [self._signs(argument, name) for argument in expression.arguments]
        flipped = None
        if expression.function in ("sub", "gt", "ge"):
            flipped = 1
        elif expression.function in ("lt", "le") or (
            expression.function == "pow" and self._is_negative(expression.arguments[1])
        ):
            flipped = 0
        elif expression.function == "where" and (inner[1] or inner[2]):
            inner[0] = set()  # the condition only picks a branch
        return {-s if n == flipped else s for n, signs in enumerate(inner) for s in signs}

    def _signs_in_product(self, expression: Expression, name: str) -> set[int]:
        parts, found = factors(expression), set()
        for position, (factor, divides) in enumerate(parts):
            signs = self._signs(factor, name)
            if not signs:
                continue
            others = parts[:position] + parts[position + 1 :]
            if _is_sum_of_names(factor) and any(
                not below and self._is_driving_force(other) for other, below in others
            ):
                return {DRIVING_FORCE}
            flips = divides + sum(self._is_negative(other) for other, _ in others)
            found |= {sign * (-1) ** flips for sign in signs}
        return found

    def _is_negative(self, expression: Expression) -> bool:
        parts = [factor for factor, _ in factors(expression)]
        count = sum(isinstance(part, Number) and part.value < 0 for part in parts)
        count += sum(isinstance(part, Name) and part.name in self.negative for part in parts)
        return count % 2 == 1

    def _is_driving_force(self, factor: Expression) -> bool:
        """A difference such as `E_rev - v`, or a sum that holds a state, such as `v + 70*mV`."""
        if isinstance(factor, Name) and factor.name in self.equations:
            equation = self.equations[factor.name]
            if equation.kind is Kind.DEFINITION and equation.expression is not None:
                parts = [part for part, below in factors(equation.expression) if not below]
                return any(isinstance(p, Call) and self._is_driving_force(p) for p in parts)
        if not isinstance(factor, Call) or factor.function not in ("add", "sub"):
            return False
        kinds = {self.equations[name].kind for name in names(factor) if name in self.equations}
        plain_number = any(isinstance(argument, Number) for argument in factor.arguments)
        if factor.function == "sub":
            return bool(kinds - {Kind.PARAMETER}) or (bool(kinds) and not plain_number)
        negated = any(self._is_negative(argument) for argument in factor.arguments)
        return Kind.STATE in kinds and (negated or not plain_number)


def _is_sum_of_names(expression: Expression) -> bool:
    """Whether a factor passes its names on directly, with no transfer function between."""
    calls = {node.function for node in nodes(expression) if isinstance(node, Call)}
    return calls <= {"add", "sub", "mul", "div", "neg", "prev"}


def _combine(paths: list[tuple[set[int], bool]]) -> tuple[set[int], bool]:
    """Paths that end in a state outrank those that end in a read-out."""
    reaches_state = any(reaches for _, reaches in paths)
    kept = [signs for signs, reaches in paths if reaches == reaches_state]
    return set().union(*kept), reaches_state
