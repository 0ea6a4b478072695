"""Check an expression's units, and replace them by plain conversion factors.

Every variable is stored in its declared unit, so a factor appears only where two units meet.
"""

import math
from collections.abc import Callable

from ratesim.equations.expression import ZERO, Call, Expression, Name, Number, call, times
from ratesim.equations.functions import ARITHMETIC, COMPARISONS, FUNCTIONS, OPERATORS, UnitRule
from ratesim.errors import RatesimError
from ratesim.units import ONE, UNIT_NAMES, Unit, conversion, exact_divisor, parse_unit, unit_label

CONSTANTS = {"pi": math.pi, "inf": math.inf}

# Gives the unit of a name in scope, or None for a name that is not.
UnitOf = Callable[[str], Unit | None]
Measured = tuple[Expression, Unit]


class UnknownName(RatesimError):
    """The caller knows the scope, and so words the hint."""

    def __init__(self, name: str) -> None:
        super().__init__(f"Unknown name '{name}'.")
        self.name = name


class WrongResultUnit(RatesimError):
    def __init__(self, found: Unit, needed: Unit) -> None:
        super().__init__(
            f"The units do not match: the right-hand side is in {unit_label(found)}, "
            f"but the left-hand side is in {unit_label(needed)}."
        )


def strip_units(expression: Expression, unit: Unit, unit_of: UnitOf) -> Expression:
    """The expression as plain numbers in `unit`."""
    stripped, found = measure(expression, unit_of)
    converted = _convert(stripped, found, unit)
    if converted is None:
        raise WrongResultUnit(found, unit)
    return converted


def rescale(expression: Expression, factor: float) -> Expression:
    if factor == 1:
        return expression
    divisor = exact_divisor(factor)
    if isinstance(expression, Number):
        return Number(expression.value / divisor if divisor else expression.value * factor)
    return (
        call("div", expression, Number(divisor)) if divisor else times(expression, Number(factor))
    )


def _fits_any_unit(expression: Expression) -> bool:
    return expression == ZERO or (isinstance(expression, Number) and math.isinf(expression.value))


def _convert(expression: Expression, source: Unit, target: Unit) -> Expression | None:
    if source == ONE and _fits_any_unit(expression):
        return expression
    factor = conversion(source, target)
    return None if factor is None else rescale(expression, factor)


def measure(expression: Expression, unit_of: UnitOf) -> Measured:
    """The expression as plain numbers, and the unit that they are then in."""
    if isinstance(expression, Name):
        name = expression.name
        if (unit := unit_of(name)) is not None:
            return expression, unit
        if name in CONSTANTS:
            return Number(CONSTANTS[name]), ONE
        if name in UNIT_NAMES:
            return Number(1.0), parse_unit(name)
        raise UnknownName(name)
    if not isinstance(expression, Call):
        return expression, ONE
    function = expression.function
    measured = [measure(argument, unit_of) for argument in expression.arguments]
    rule = (OPERATORS.get(function) or FUNCTIONS[function]).units
    if rule is UnitRule.SPECIAL:
        return _special(function, measured)
    if rule is UnitRule.PLAIN:
        return call(function, *[_plain(m, f"The argument of {function}()") for m in measured]), ONE
    arguments, unit = _common(function, measured)
    return _fold(function, arguments), unit if rule is UnitRule.KEEP else ONE


def _plain(measured: Measured, what: str) -> Expression:
    converted = _convert(*measured, ONE)
    if converted is None:
        label = unit_label(measured[1])
        raise RatesimError(f"{what} must have no unit, but is in {label}. Divide it by {label}.")
    return converted


def _common(function: str, measured: list[Measured]) -> tuple[list[Expression], Unit]:
    """Bring all arguments to one unit: that of the first variable, so that literals fold."""
    ranked = sorted(measured, key=lambda m: (isinstance(m[0], Number), _fits_any_unit(m[0])))
    unit, arguments = ranked[0][1], []
    for expression, found in measured:
        converted = _convert(expression, found, unit)
        if converted is None:
            symbol = ARITHMETIC.get(function) or COMPARISONS.get(function) or f"{function}()"
            raise RatesimError(
                f"The units do not match: '{symbol}' joins a value in {unit_label(unit)} and one "
                f"in {unit_label(found)}. Give both the same dimension."
            )
        arguments.append(converted)
    return arguments, unit


def _special(function: str, measured: list[Measured]) -> Measured:
    first, unit = measured[0]
    if function == "sqrt":
        return call("sqrt", first), unit**0.5
    if function == "where":
        branches, unit = _common(function, measured[1:])
        return call("where", first, *branches), unit
    second, other = measured[1]
    if function == "pow":
        exponent = _plain(measured[1], "An exponent")
        if isinstance(exponent, Number) and abs(exponent.value) <= 20:
            return call("pow", first, exponent), unit**exponent.value if exponent.value else ONE
        return call("pow", _plain(measured[0], "The base of a variable power"), exponent), ONE
    return _fold(function, [first, second]), unit * other if function == "mul" else unit / other


def _fold(function: str, arguments: list[Expression]) -> Expression:
    """Make one number of `-70*mV` or `1/2`."""
    match function, arguments:
        case "neg", [Number(value)]:
            return Number(-value)
        case "mul", [Number(left), Number(right)]:
            return Number(left * right)
        case "div", [Number(left), Number(right)] if right:
            return Number(left / right)
        case "mul", [left_factor, right_factor]:
            return times(left_factor, right_factor)
        case "div", [numerator, Number(1.0)]:
            return numerator
    return call(function, *arguments)
