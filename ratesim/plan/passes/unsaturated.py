"""Keep saturating functions off their limits, which they reach only by rounding."""

from dataclasses import replace

from ratesim.equations.expression import ZERO, Call, Expression, Number, call
from ratesim.plan.program import Operations, Plan

MARGIN = 1e-8
# The arguments beyond which a function is within about that margin of a limit.
_KNEES = {
    "sigmoid": (-17.0, 17.0),
    "tanh": (-8.5, 8.5),
    "erf": (-3.5, 3.5),
    **dict.fromkeys(("exp", "expm1", "softplus"), (-17.0, float("inf"))),
}


def unsaturated(plan: Plan) -> Plan:
    """The plan with every smooth gate left ajar."""

    def opened(operations: Operations) -> Operations:
        return tuple(replace(op, operand=op.operand and _ajar(op.operand)) for op in operations)

    parts = ("evaluate", "derive", "advance")
    return replace(plan, **{part: opened(getattr(plan, part)) for part in parts})  # type: ignore[arg-type]


def _ajar(expression: Expression) -> Expression:
    if not isinstance(expression, Call):
        return expression
    function, arguments = expression.function, [_ajar(a) for a in expression.arguments]
    if function in _KNEES:
        within = call("clip", arguments[0], *map(Number, _KNEES[function]))
        excess = call("sub", arguments[0], within)
        # Bounded, but still rising, so that two such functions do not come to cancel.
        beyond = call(
            "mul", call("sign", excess), call("arctan", call("log1p", call("abs", excess)))
        )
        return call(function, call("add", within, beyond))
    match function, arguments:
        case ("div", [_, Call("add", (a, b))]) | ("reciprocal", [Call("add", (a, b)), _]):
            # As in x**n / (s**n + x**n): neither term may be lost in the other.
            least = call("mul", call("maximum", a, b), Number(1 + MARGIN))
            both = call("gt", call("minimum", a, b), ZERO)
            plain = call("add", a, b)
            arguments[function == "div"] = call("where", both, call("maximum", plain, least), plain)
    return call(function, *arguments)
