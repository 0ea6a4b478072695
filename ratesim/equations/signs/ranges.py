"""Ranges that states cannot leave, such as 0 to 1 for a gate, or between two reversal potentials.

Each range begins as that of the initial values. An end holds if the state cannot move outwards
there, whatever the others do within their own ranges. Otherwise it moves to the next that does.
"""

from collections import Counter
from collections.abc import Callable
from math import inf

from ratesim.equations.expression import Call, nodes
from ratesim.equations.signs.cell import WHITE
from ratesim.equations.signs.intervals import NOTHING, Interval, apply, point, size
from ratesim.equations.signs.slopes import Bounds

State = tuple[str, str]  # an object, and one of its states or memories

_PATIENCE = 6  # after so many moves, only the plainest ends are tried
_NOISE_MARGIN = 0.02  # how far past an end noise may carry a state, as a share of its scale


class Ranges:
    """`bounds` sees an object with some of its names held, and calls this for the other states."""

    def __init__(
        self,
        bounds: Callable[[str, dict[str, Interval]], Bounds],
        initial: Callable[[State], Interval],
    ) -> None:
        self._bounds, self._initial = bounds, initial
        self._ranges: dict[State, Interval] = {}
        self._moves: Counter[State] = Counter()
        self._is_searching = False

    def __call__(self, state: State) -> Interval:
        if state not in self._ranges:
            self._ranges[state] = self._initial(state)
            if not self._is_searching:
                self._search()
        return self._ranges[state]

    def _search(self) -> None:
        self._is_searching, before = True, None
        while before != self._ranges:
            before = dict(self._ranges)
            for state, (low, high) in before.items():
                self._ranges[state] = Interval(self._end(state, low, -1), self._end(state, high, 1))
                self._moves[state] += self._ranges[state] != (low, high)
        self._is_searching = False

    def _end(self, state: State, present: float, outwards: int) -> float:
        if present == outwards * inf or self._holds(state, present, outwards):
            return present
        candidates = {0.0, 1.0}
        if self._moves[state] < _PATIENCE:
            candidates |= {m * c for c in self._landmarks(state) for m in (0.5, 1, 2)}
        beyond = (e for c in candidates for e in (c, -c) if outwards * present < outwards * e < inf)
        holding = (
            e for e in sorted(beyond, reverse=outwards < 0) if self._holds(state, e, outwards)
        )
        return next(holding, outwards * inf)

    def _holds(self, state: State, end: float, outwards: int) -> bool:
        owner, name = state
        if name in (free := self._bounds(owner, {})).cell.memories:
            return outwards * free.value(free.cell.updates[name])[outwards > 0] <= outwards * end
        bounds = self._bounds(owner, {name: point(end)})
        rate = bounds.cell.rates[name]
        inwards = -outwards * bounds.value(rate)[outwards > 0]
        noises = [read for read in bounds.cell.reads[name] if read.startswith(WHITE)]
        gains = [size(bounds.slope(rate, noise)).high for noise in noises]
        variance = sum(gain * gain for gain in gains)
        if not variance:
            return inwards >= 0
        scale = max(abs(end - other) for other in (0, *self._initial(state)))
        return variance < 2 * inwards * _NOISE_MARGIN * scale

    def _landmarks(self, state: State) -> set[float]:
        """The numbers in a state's equation, and where its linear terms are zero."""
        owner, name = state
        bounds = self._bounds(owner, {name: NOTHING})
        cell, found = bounds.cell, set[float]()
        near = cell.upstream(cell.reads[name], cell.definitions.__contains__)
        lines = [cell.updates[name], *(cell.definitions[n] for n in near & set(cell.definitions))]
        for node in (node for line in lines for node in nodes(line)):
            if not isinstance(node, Call):
                found.update(bounds.value(node))
            elif node.function in ("add", "sub") and bounds.is_linear(node, name):
                found.update(apply("div", bounds.value(node), bounds.slope(node, name)))
        return found
