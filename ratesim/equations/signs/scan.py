"""Numerical evidence that a function of one variable only rises, or only falls.

Intervals cannot see that `x / (1 - exp(-x))` rises, because its two parts pull against each other.
So it is evaluated at every scale, and closely around each point at which a part changes sign.
"""

from functools import lru_cache

import numpy as np

from ratesim.equations.expression import Call, Expression, Number
from ratesim.equations.functions import COMPARISONS
from ratesim.equations.numeric import NUMPY_FUNCTIONS
from ratesim.equations.signs.intervals import ANY, NEGATIVE, NOTHING, POSITIVE, Interval

Lines = tuple[tuple[Expression, Expression], ...]
Ranges = tuple[tuple[Expression, Interval], ...]

_SCALES = 10.0 ** np.linspace(-15, 15, 1201)
_EVERYWHERE = np.concatenate([-_SCALES[::-1], [0], _SCALES])
_NEARBY = np.outer([-1, 1], 10.0 ** np.linspace(-7, 0, 141)).ravel()
_MOST_CROSSINGS = 16
_DRAWS = 24  # of the other names that vary
_SHAKES = 4  # copies of the arithmetic, each rounded far worse than it really is


@lru_cache(maxsize=1024)
def direction(
    function: Expression, variable: Expression, within: Interval, lines: Lines, others: Ranges
) -> Interval:
    """The sign of the slope. `lines` defines some of the names, and `others` bounds the rest."""
    rng, rises, falls = np.random.default_rng(0), False, False
    for _ in range(1 if all(bounds.is_point for _, bounds in others) else _DRAWS):
        fixed = {name: _drawn(bounds, rng) for name, bounds in others}
        points = _grid(within)
        coarse = _Trace(dict(lines), fixed | {variable: points[None]}, None)
        coarse.value(function)
        near = [root + abs(root) * _NEARBY for root in coarse.crossings(points)]
        points = np.unique(np.clip(np.concatenate([points, *near]), *within))
        fine = _Trace(dict(lines), fixed | {variable: points[None]}, rng)
        changes = fine.changes(function)
        rises, falls = rises or bool((changes > 0).any()), falls or bool((changes < 0).any())
        if rises and falls:
            return ANY
    return POSITIVE if rises else NEGATIVE if falls else NOTHING


def _grid(within: Interval) -> np.ndarray:
    evenly = np.linspace(*within, 201) if np.isfinite(within).all() else np.empty(0)
    return np.unique(np.concatenate([np.clip(_EVERYWHERE, *within), evenly]))


def _drawn(bounds: Interval, rng: np.random.Generator) -> np.ndarray:
    """An end of the range in half of the draws, and otherwise a value of any ordinary size."""
    values = np.array([bounds.low]) if bounds.is_point else _grid(bounds)
    ordinary = values[(abs(values) > 1e-3) & (abs(values) < 1e3)]
    pools = [values[:1], values[-1:], values, ordinary if len(ordinary) else values]
    return np.full((1, 1), rng.choice(pools[rng.integers(4)]))


class _Trace:
    """One evaluation over (copy, point), which keeps every part's values."""

    def __init__(
        self,
        lines: dict[Expression, Expression],
        given: dict[Expression, np.ndarray],
        rng: np.random.Generator | None,
    ) -> None:
        self._lines, self._values, self._rng = lines, dict(given), rng
        self._divisors: list[np.ndarray] = []
        self._tested: list[np.ndarray] = []

    def value(self, node: Expression) -> np.ndarray:
        if isinstance(node, Number):
            return np.full((1, 1), node.value)
        if node not in self._values:
            is_call = isinstance(node, Call)
            self._values[node] = self._called(node) if is_call else self.value(self._lines[node])
        return self._values[node]

    def crossings(self, points: np.ndarray) -> list[float]:
        """Where any part passes through zero, which is where a narrow bump or a step can hide."""
        roots: set[float] = set()
        for values in (*self._values.values(), *self._tested):
            row = values[0]
            for n in np.flatnonzero(np.sign(row[:-1]) != np.sign(row[1:]))[:_MOST_CROSSINGS]:
                roots.add(points[n] + (points[n + 1] - points[n]) * row[n] / (row[n] - row[n + 1]))
        return sorted(filter(np.isfinite, roots), key=abs)[:_MOST_CROSSINGS]

    def changes(self, function: Expression) -> np.ndarray:
        """The changes between neighbouring points that neither rounding nor a pole explains."""
        values = self.value(function)
        error = abs(values - values[0]).max(axis=0)
        reliable = error <= 1e-6 * abs(values[0])
        for part in self._values.values():
            if part.shape[1] > 1:
                reliable &= np.isfinite(part[0])
        steps, error = np.diff(values[0, reliable]), error[reliable]
        is_real = abs(steps) > error[:-1] + error[1:] + 1e-290
        for divisor in self._divisors:
            is_real &= np.diff(np.sign(np.broadcast_to(divisor[0], len(reliable))[reliable])) == 0
        return steps[is_real]

    def _called(self, node: Expression) -> np.ndarray:
        assert isinstance(node, Call)
        arguments = [self.value(argument) for argument in node.arguments]
        if node.function == "div":
            self._divisors.append(arguments[1])
        if node.function in (*COMPARISONS, "minimum", "maximum", "clip"):
            self._tested += [arguments[0] - other for other in arguments[1:]]
        result = NUMPY_FUNCTIONS[node.function](*arguments)
        # An exponent must stay whole, and the result of a test exact.
        if self._rng is None or result.shape[1] == 1 or node.function in COMPARISONS:
            return result
        return result * np.append(1, 1 + 1e-13 * self._rng.normal(size=_SHAKES))[:, None]
