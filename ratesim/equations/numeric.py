"""What each function and operator means, in its plainest NumPy or SciPy form."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from ratesim.equations.expression import Call, Expression, Number


def _as_float(test: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda left, right: test(left, right).astype(np.result_type(left, right))


_SAME_NAME = """abs exp expm1 log log10 log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan
    arctan2 floor ceil sign minimum maximum add mod"""

NUMPY_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "lt": _as_float(np.less),
    "le": _as_float(np.less_equal),
    "gt": _as_float(np.greater),
    "ge": _as_float(np.greater_equal),
    "eq": _as_float(np.equal),
    "ne": _as_float(np.not_equal),
    "int": np.trunc,
    "erf": scipy.special.erf,
    "exprel": scipy.special.exprel,
    "sigmoid": scipy.special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "relu": lambda x: np.maximum(x, 0),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "where": np.where,
}


def evaluate(
    expression: Expression, leaf: Callable[[Expression], Any], apply: Callable[..., Any]
) -> Any:
    """`leaf` gives each name, reduction, draw and prev(), and `apply` calls a function."""
    if isinstance(expression, Number):
        return np.float64(expression.value)
    if not isinstance(expression, Call) or expression.function not in NUMPY_FUNCTIONS:
        return leaf(expression)
    arguments = [evaluate(argument, leaf, apply) for argument in expression.arguments]
    return apply(NUMPY_FUNCTIONS[expression.function], *arguments)
