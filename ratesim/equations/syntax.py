"""One expression's text to a tree. Only the forms listed here get through, and none is run."""

import ast
import keyword
import re
import warnings
from collections.abc import Mapping

from ratesim.equations.expression import UNITY, ZERO, Call, Expression, Name, Number, call
from ratesim.equations.functions import FUNCTIONS, REDUCTIONS
from ratesim.errors import RatesimError, suggest

MAX_DEPTH = 150
CALLED = "()"  # ends the name of a user's function in a tree, so that it is no operator's

_BINARY = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Mod: "mod", ast.Pow: "pow",
}  # fmt: skip
_COMPARE = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_HINTS = {
    ast.Attribute: "Attributes are not allowed: write exp(x), not np.exp(x).",
    ast.Subscript: "Indexing is not allowed: an equation holds for every unit.",
    ast.IfExp: "Write where(condition, a, b) in place of 'a if condition else b'.",
}
TOO_DEEP = (
    f"The expression is nested more than {MAX_DEPTH} operations deep. Split it into definitions."
)


def keyword_hint(word: str) -> str:
    return f"'{word}' is a Python keyword and cannot be a name. Use '{word}_' or another name."


def parse_expression(text: str, own: Mapping[str, int] | None = None) -> Expression:
    """`own` gives the number of arguments of each function that the equations define."""
    if "^" in text:
        raise RatesimError("'^' is not a power. Write '**'.")
    for word in re.findall(r"\w+", text):
        if keyword.iskeyword(word) and word not in ("and", "or", "not", "True", "False"):
            raise RatesimError(_HINTS[ast.IfExp] if word in ("if", "else") else keyword_hint(word))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            tree = ast.parse(text.strip(), mode="eval")
    except (RecursionError, MemoryError):
        raise RatesimError(TOO_DEEP) from None
    except (SyntaxError, ValueError) as error:
        reason = getattr(error, "msg", str(error))
        raise RatesimError(
            f"This is not an expression ({reason}). Check its brackets and operators."
        ) from None
    return _convert(tree.body, 0, own or {})


def _convert(node: ast.AST, depth: int, own: Mapping[str, int]) -> Expression:
    if depth > MAX_DEPTH:
        raise RatesimError(TOO_DEEP)
    depth += 1
    match node:
        case ast.Constant(value=int() | float() as value):
            return Number(float(value) if abs(value) < 1e308 else float("inf"))
        case ast.Name(id=name):
            return Name(name)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _convert(operand, depth, own)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner = _convert(operand, depth, own)
            return Number(-inner.value) if isinstance(inner, Number) else call("neg", inner)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return call("eq", _convert(operand, depth, own), ZERO)
        case ast.BinOp(left=left, op=ast.FloorDiv(), right=right):
            return call(
                "floor",
                call("div", _convert(left, depth + 1, own), _convert(right, depth + 1, own)),
            )
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY:
            return call(_BINARY[type(op)], _convert(left, depth, own), _convert(right, depth, own))
        case ast.BoolOp(op=op, values=values):
            truths = [_truth(_convert(value, depth + len(values), own)) for value in values]
            return _chain("mul" if isinstance(op, ast.And) else "maximum", truths)
        case ast.Compare(left=left, ops=ops, comparators=rest):
            sides = [_convert(side, depth + len(ops), own) for side in (left, *rest)]
            tests = [call(_COMPARE[type(op)], *sides[n : n + 2]) for n, op in enumerate(ops)]
            return _chain("mul", tests)
        case ast.Call(func=ast.Name(id=function), args=arguments, keywords=[]):
            return _checked_call(function, [_convert(a, depth, own) for a in arguments], own)
        case ast.Call(func=ast.Attribute()):
            raise RatesimError(_HINTS[ast.Attribute])
    raise RatesimError(
        _HINTS.get(type(node))
        or "Only numbers, names, arithmetic, comparisons, 'and', 'or', 'not' and calls of the "
        "built-in functions are allowed."
    )


def _truth(expression: Expression) -> Expression:
    if isinstance(expression, Call) and expression.function in _COMPARE.values():
        return expression
    return UNITY if expression == UNITY else call("ne", expression, ZERO)


def _chain(function: str, operands: list[Expression] | list[Call]) -> Expression:
    result = operands[0]
    for operand in operands[1:]:
        result = call(function, result, operand)
    return result


def _checked_call(function: str, arguments: list[Expression], own: Mapping[str, int]) -> Expression:
    if function not in FUNCTIONS and function not in own:
        raise RatesimError(
            f"Unknown function '{function}'. {suggest(function, [*FUNCTIONS, *own])}"
        )
    arity = own[function] if function in own else FUNCTIONS[function].arity
    if len(arguments) != arity:
        hint = " It runs over a population's units." if function in REDUCTIONS else ""
        hint += " For the larger of two values write maximum(a, b)." if function == "max" else ""
        hint += " For the smaller of two values write minimum(a, b)." if function == "min" else ""
        raise RatesimError(f"{function}() takes {arity} argument(s), not {len(arguments)}.{hint}")
    if function == "prev" and not isinstance(arguments[0], Name):
        raise RatesimError("prev() takes a variable's name. Define y = ..., then write prev(y).")
    return Call(function + CALLED if function in own else function, tuple(arguments))
