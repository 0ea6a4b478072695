"""The functions of the equation language: how many arguments each takes, and its rule for units."""

from enum import Enum, auto
from typing import NamedTuple

from ratesim.equations.expression import Call, Expression, Name, Number


class UnitRule(Enum):
    PLAIN = auto()  # plain numbers in, a plain number out
    KEEP = auto()  # arguments share a dimension, and the result has it
    COMPARE = auto()  # arguments share a dimension, and the result is a plain number
    SPECIAL = auto()  # see dimensions.py


class Signature(NamedTuple):
    arity: int
    units: UnitRule


def _group(names: str, arity: int, units: UnitRule) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), Signature(arity, units))


REDUCTIONS = _group("sum mean max min", 1, UnitRule.KEEP) | _group("argmax", 1, UnitRule.COMPARE)
DRAWS = _group("rand randn", 0, UnitRule.PLAIN)

# What a user may call by name.
FUNCTIONS = {
    **_group("exp expm1 exprel log log10 log1p sigmoid softplus erf", 1, UnitRule.PLAIN),
    **_group("sin cos tan sinh cosh tanh arcsin arccos arctan", 1, UnitRule.PLAIN),
    **_group("floor ceil int", 1, UnitRule.PLAIN),
    **_group("abs relu prev", 1, UnitRule.KEEP),
    **_group("minimum maximum", 2, UnitRule.KEEP),
    **_group("clip", 3, UnitRule.KEEP),
    **_group("sign", 1, UnitRule.COMPARE),
    **_group("arctan2", 2, UnitRule.COMPARE),
    **_group("sqrt", 1, UnitRule.SPECIAL),
    **_group("where", 3, UnitRule.SPECIAL),
    **REDUCTIONS,
    **DRAWS,
}

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "pow": "**"}

OPERATORS = {
    **_group("add sub mod", 2, UnitRule.KEEP),
    **_group("neg", 1, UnitRule.KEEP),
    **_group(" ".join(COMPARISONS), 2, UnitRule.COMPARE),
    **_group("mul div pow", 2, UnitRule.SPECIAL),
}

BUILT_IN = frozenset({"t", "dt", "i", "N", "pi"})
_FREE = {"erf", "arctan2", "min", "argmax", *DRAWS}  # which a variable may also be called
RESERVED = BUILT_IN | set(FUNCTIONS) - _FREE | {"ms", "second", "Hz", "mV"}


def names_outside_reductions(expression: Expression | None) -> list[str]:
    if isinstance(expression, Call) and expression.function not in REDUCTIONS:
        return [name for part in expression.arguments for name in names_outside_reductions(part)]
    return [expression.name] if isinstance(expression, Name) else []


def as_text(node: Expression, within: str = "") -> str:
    """As a user might write it. `within` is the operator that it is an operand of."""
    match node:
        case Call(function, (left, right)) if function in ARITHMETIC | COMPARISONS:
            symbol = (ARITHMETIC | COMPARISONS)[function]
            text = f"{as_text(left, function)} {symbol} {as_text(right, f'after {function}')}"
            is_tight = function in ("mul", "div") and within not in (
                "after div",
                "pow",
                "after pow",
            )
            return f"({text})" if within and not is_tight and function != "pow" else text
        case Call(function, arguments):
            return f"{'-' if function == 'neg' else function}({', '.join(map(as_text, arguments))})"
        case Number(value):
            return f"{value:g}"
    return getattr(node, "name", "")


def is_noise(name: str) -> bool:
    return name == "xi" or name.startswith("xi_")
