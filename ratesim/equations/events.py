"""The text of a threshold, and of the statements that follow when it holds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ratesim.equations.expression import Call, Expression, Name, Number, call
from ratesim.equations.functions import COMPARISONS
from ratesim.equations.parser import MAX_LINE, Equation, Kind, expanded, normalise
from ratesim.equations.user_functions import Function
from ratesim.errors import RatesimError, line_error, suggest
from ratesim.units import ONE

_STATEMENT = re.compile(r"(\w+)\s*([-+*/]?)=(?!=)(.*)")
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div"}


@dataclass(frozen=True)
class Event:
    """Each statement is a line that gives its variable's new value."""

    threshold: str
    reset: str
    condition: Equation
    statements: tuple[Equation, ...]


def parse_event(
    threshold: Any,
    reset: Any,
    declared: Mapping[str, Equation],
    functions: Mapping[str, Function],
    owner: str,
) -> Event | None:
    if threshold is None and reset is None:
        return None
    lines = (line.partition("#")[0] for line in str(reset).splitlines())
    texts = [text.strip() for line in lines for text in line.split(";") if text.strip()]
    if not (isinstance(threshold, str) and isinstance(reset, str) and texts):
        raise RatesimError(
            f"In '{owner}': threshold= and reset= go together, both as text, as in "
            "threshold='r > 1', reset='r = 0'. Nothing spikes, so a reset is all that happens."
        )
    if max(len(threshold), len(reset)) > MAX_LINE:
        raise RatesimError(f"The threshold or reset of '{owner}' is over {MAX_LINE:,} characters.")
    line = f"threshold: {(test := ' '.join(threshold.split()))}"
    try:
        blank = Equation(Kind.DEFINITION, "threshold", None, ONE, frozenset(), line)
        condition = expanded(blank, test, functions)
        if not _is_test(condition.expression):
            raise RatesimError("A threshold is a comparison, such as 'r > 1'.")
        statements = []
        for text in texts:
            line = f"reset: {text}"
            statements.append(_statement(text, line, declared, functions))
    except RatesimError as error:
        raise line_error(owner, line, str(error)) from None
    return Event(threshold, reset, condition, tuple(statements))


def _is_test(node: Expression | None) -> bool:
    if isinstance(node, Call):
        is_joined = node.function in ("mul", "maximum") and all(map(_is_test, node.arguments))
        return is_joined or node.function in COMPARISONS
    return isinstance(node, Name) or node in (Number(0.0), Number(1.0))


def _statement(
    text: str, line: str, declared: Mapping[str, Equation], functions: Mapping[str, Function]
) -> Equation:
    if not (match := _STATEMENT.fullmatch(text)):
        raise RatesimError("A statement reads 'x = expression', or has +=, -=, *= or /=.")
    name = normalise(match[1])
    if name not in declared:
        raise RatesimError(
            f"'{name}' has no line of its own. Declare it as '{name} : unit'. "
            + suggest(name, declared)
        )
    target = declared[name]
    if target.kind is Kind.DEFINITION or "constant" in target.flags:
        raise RatesimError(f"Only a state or a plain parameter can be reset, not: {target.line}")

    def whole(value: Expression) -> Expression:
        return call(_OPERATORS[match[2]], Name(name), value) if match[2] else value

    blank = Equation(Kind.DEFINITION, name, None, target.unit, target.flags & {"shared"}, line)
    return expanded(blank, match[3], functions, whole)
