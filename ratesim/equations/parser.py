"""A block of equation text to a list of equations."""

import keyword
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache

from ratesim.equations.expression import UNITY, Call, Expression, Name, Number
from ratesim.equations.functions import FUNCTIONS, RESERVED, is_noise
from ratesim.equations.syntax import keyword_hint, parse_expression
from ratesim.equations.user_functions import Expansion, Function
from ratesim.errors import RatesimError, line_error, suggest
from ratesim.units import ONE, Unit, parse_unit

MAX_TEXT = 200_000
MAX_LINE = 10_000

SPIKING = "belongs to spiking models, and ratesim simulates rates only."


class Kind(StrEnum):
    STATE = "state"
    DEFINITION = "definition"
    PARAMETER = "parameter"


@dataclass(frozen=True)
class Equation:
    kind: Kind
    name: str
    expression: Expression | None
    unit: Unit
    flags: frozenset[str]
    line: str
    written: Expression | None = None  # with the calls of the user's functions still in it
    results: tuple[tuple[Function, Expression], ...] = ()  # of those that state a unit


# Brian's flags that mean something here, and the lines that may carry them.
_FLAGS = {
    "summed": {Kind.DEFINITION},
    "constant": {Kind.PARAMETER},
    "constant over dt": {Kind.DEFINITION},
    "clock-driven": {Kind.STATE},
    "shared": set(Kind),
}
_REFUSED_FLAGS = {
    "unless refractory": f"(unless refractory) {SPIKING} Remove the flag.",
    "event-driven": f"(event-driven) {SPIKING} Remove the flag to integrate at every step.",
    "linked": "In place of (linked), give the name in params=, as rs.link(population, 'x').",
}
_STATE = re.compile(r"d(\w+)\s*/\s*dt\s*=(?!=)(.*)", re.DOTALL)
_DEFINITION = re.compile(r"(\w+)\s*=(?!=)(.*)", re.DOTALL)
_FUNCTION = re.compile(r"(\w+)\s*\(([\w\s,]*)\)\s*=(?!=)(.*)", re.DOTALL)
_TRAILING_WORDS = re.compile(r"\(([A-Za-z][A-Za-z ,-]*)\)$")


def normalise(name: str) -> str:
    """Python's own normal form for identifiers, so that a Greek letter has one spelling."""
    return unicodedata.normalize("NFKC", name)


def name_problem(name: str) -> str | None:
    """Why a variable may not have this name, if it may not."""
    if keyword.iskeyword(name):
        return keyword_hint(name)
    if not name.isidentifier():
        return f"'{name}' is not a valid name: use letters, digits and underscores."
    if name in RESERVED or is_noise(name):
        return f"'{name}' is built in and cannot be redefined. Choose another name."
    return None


def parse_functions(text: str, owner: str) -> dict[str, Function]:
    """The lines of the form `f(x, y) = ...`."""
    if not isinstance(text, str):
        raise RatesimError(f"The equations of '{owner}' must be text, not {type(text).__name__}.")
    if len(text) > MAX_TEXT:
        raise RatesimError(f"The equations of '{owner}' are over {MAX_TEXT:,} characters long.")
    heads = [match for line in _logical_lines(text) if (match := _FUNCTION.match(line))]
    arities = {normalise(head[1]): len(_parameters(head)) for head in heads}
    functions: dict[str, Function] = {}
    for head in heads:
        try:
            function = _parse_function(head, arities)
            if function.name in functions:
                raise RatesimError(f"It is already defined by: {functions[function.name].line}")
        except RatesimError as error:
            raise line_error(owner, head.string, str(error)) from None
        functions[function.name] = function
    return functions


def expanded(
    equation: Equation,
    text: str,
    functions: Mapping[str, Function],
    around: Callable[[Expression], Expression] = lambda value: value,
) -> Equation:
    """The equation with that text as its expression."""
    written = around(parse_expression(text, {n: len(f.parameters) for n, f in functions.items()}))
    expansion = Expansion(functions)
    expression = expansion(written) if functions else written
    return replace(
        equation, expression=expression, written=written, results=tuple(expansion.results)
    )


def parse_equations(text: str, owner: str) -> tuple[Equation, ...]:
    equations: dict[str, Equation] = {}
    functions = parse_functions(text, owner)
    for line in (line for line in _logical_lines(text) if not _FUNCTION.match(line)):
        try:
            equation = _parse_line(line, tuple(functions.values()))
        except RatesimError as error:
            raise line_error(owner, line, str(error)) from None
        if equation.name in equations or equation.name in functions:
            earlier = (equations.get(equation.name) or functions[equation.name]).line
            raise line_error(owner, line, f"'{equation.name}' is already declared by: {earlier}")
        equations[equation.name] = equation
    return tuple(equations.values())


def _logical_lines(text: str) -> list[str]:
    """Strip comments, and join each equation's continuation lines."""
    lines: list[list[str]] = []
    unfinished, open_brackets = False, 0
    for raw in text.lstrip("\ufeff").splitlines():
        line = raw.partition("#")[0].strip()
        if not line:
            continue
        assigns = _STATE.match(line) or _DEFINITION.match(line) or _FUNCTION.match(line)
        carries_on = unfinished or line[0] in "+-*/%<>=:()" or re.match(r"(and|or)\b", line)
        if lines and carries_on and not assigns:
            lines[-1].append(line.rstrip("\\ "))
        else:
            lines.append([line.rstrip("\\ ")])
            open_brackets = 0
        open_brackets += line.count("(") - line.count(")")
        dangling = line[-1] in "+-*/%<>=,:\\" or line.endswith((" and", " or"))
        unfinished = dangling or (open_brackets > 0 and ":" not in line)
    return [" ".join(parts) for parts in lines]


def _parameters(head: re.Match[str]) -> tuple[str, ...]:
    return tuple(normalise(word.strip()) for word in head[2].split(",")) if head[2].strip() else ()


def _parse_function(head: re.Match[str], arities: Mapping[str, int]) -> Function:
    name, parameters = normalise(head[1]), _parameters(head)
    if name in FUNCTIONS:
        raise RatesimError(f"{name}() is built in. Choose another name.")
    if problem := name_problem(name):
        raise RatesimError(problem)
    if not all(map(str.isidentifier, parameters)) or len(set(parameters)) < len(parameters):
        raise RatesimError("A function's arguments must be different names, as in 'f(x, k) = ...'.")
    text, flags = _split_flags(head[3])
    if flags:
        raise RatesimError("A function has no flags. Put them on the line that calls it.")
    body, colon, unit_text = text.partition(":")
    unit = _unit(parse_expression(unit_text)) if colon else None
    return Function(name, parameters, parse_expression(body, arities), unit, head.string)


@lru_cache(maxsize=1024)
def _parse_line(line: str, functions: tuple[Function, ...]) -> Equation:
    body, flags = _split_flags(line)
    body, colon, unit_text = body.partition(":")
    body, text = body.strip(), None
    if match := _STATE.match(body) or _DEFINITION.match(body):
        kind = Kind.STATE if match.re is _STATE else Kind.DEFINITION
        name, text = match[1], match[2]
    elif re.fullmatch(r"\w+", body):
        kind, name = Kind.PARAMETER, body
    elif re.match(r"\w+\s*[-+*/]=", body):
        raise RatesimError(f"A statement like this {SPIKING} Write 'x_post = ... (summed)'.")
    else:
        raise RatesimError(
            "A line must read 'dx/dt = expression : unit', 'x = expression : unit' or 'x : unit'. "
            "Move anything else, such as a time constant, to the right-hand side."
        )
    name = normalise(name)
    if problem := name_problem(name):
        raise RatesimError(problem)
    for flag in flags:
        if kind not in _FLAGS[flag]:
            raise RatesimError(f"({flag}) has no meaning on a {kind}. Remove the flag.")
    if colon and not unit_text.strip():
        raise RatesimError("A unit must follow the colon. Write ': 1' for a plain number.")
    unit = _unit(parse_expression(unit_text)) if colon else ONE
    equation = Equation(kind, name, None, unit, flags, line)
    return equation if text is None else expanded(equation, text, {f.name: f for f in functions})


def _split_flags(line: str) -> tuple[str, frozenset[str]]:
    if len(line) > MAX_LINE:
        raise RatesimError(f"The equation is over {MAX_LINE:,} characters long. Split it.")
    match = _TRAILING_WORDS.search(line)
    if not match:
        return line, frozenset()
    body = line[: match.start()].rstrip()
    flags = [" ".join(word.split()) for word in match[1].split(",")]
    known = all(flag in _FLAGS or flag in _REFUSED_FLAGS for flag in flags)
    if body.endswith((*"+-*/=", "sqrt")) or not (known or re.search(r":\s*\S", body)):
        return line, frozenset()
    for flag in flags:
        if flag not in _FLAGS:
            unknown = f"Unknown flag ({flag}). {suggest(flag, _FLAGS)}"
            raise RatesimError(_REFUSED_FLAGS.get(flag, unknown))
    return body, frozenset(flags)


def _unit(expression: Expression) -> Unit:
    match expression:
        case Name("boolean" | "integer"):
            return ONE
        case Name(name):
            return parse_unit(name)
        case Call("mul", (left, right)):
            return _unit(left) * _unit(right)
        case Call("div", (left, right)):
            return _unit(left) / _unit(right)
        case Call("sqrt", (base,)):
            return _unit(base) ** 0.5
        case Call("pow", (base, Number(exponent))) if abs(exponent) <= 20:
            return _unit(base) ** exponent
    if expression == UNITY:
        return ONE
    raise RatesimError("After the colon comes a unit, such as 1, Hz or mV/ms.")
