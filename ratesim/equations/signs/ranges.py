"""Ranges that states cannot leave, such as 0 to 1 for a gate, or between two reversal potentials.

Each range begins as that of the initial values. An end holds if the state cannot move outwards
there, whatever the others do within their own ranges. Otherwise it moves to the next that does.
"""

from collections import Counter
from collections.abc import Callable
from math import inf

from ratesim.equations.expression import Call, Name, nodes
from ratesim.equations.signs.cell import SUMMED, WHITE
from ratesim.equations.signs.intervals import NOTHING, Interval, apply, negated, point, size, times
from ratesim.equations.signs.slopes import Bounds

State = tuple[str, str]  # an object, and one of its states or memories

_PATIENCE = 6  # after so many moves, only the plainest ends are tried
_DEVIATIONS = 4.0  # of the noise, that an end must lie away
_MARGIN = 0.02  # where the leak is unknown: how far past an end noise may reach, as a share of it
_SLOW = 0.1  # the speed of a homeostatic state, relative to what it controls


class Ranges:
    """`bounds` sees an object with some of its names held, and calls this for the other states.

    `readers` gives the synapses that read a state of their receiving unit, and their name for it.
    """

    def __init__(
        self,
        bounds: Callable[[str, dict[str, Interval]], Bounds],
        initial: Callable[[State], Interval],
        readers: Callable[[State], list[State]],
    ) -> None:
        self._bounds, self._initial, self._readers = bounds, initial, readers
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
        candidates = {0.0, 1.0, *self._bounds(state[0], {}).cell.limits.get(state[1], ())}
        if self._moves[state] < _PATIENCE:
            candidates |= {m * c for c in self._landmarks(state) for m in (0.5, 1, 2, 4, 8)}
        beyond = (e for c in candidates for e in (c, -c) if outwards * present < outwards * e < inf)
        holding = (
            e for e in sorted(beyond, reverse=outwards < 0) if self._holds(state, e, outwards)
        )
        return next(holding, outwards * inf)

    def _holds(self, state: State, end: float, outwards: int) -> bool:
        owner, name = state
        if name in (free := self._bounds(owner, {})).cell.memories:
            return outwards * free.value(free.cell.updates[name])[outwards > 0] <= outwards * end
        if limits := free.cell.limits.get(name):
            if outwards * end >= outwards * limits[outwards > 0]:
                return True
            if outwards * end < outwards * limits[outwards < 0]:
                return False
        for value in free.cell.resets.get(name, ()):
            if outwards * free.value(value)[outwards > 0] > outwards * end:
                return False
        bounds = self._bounds(owner, {name: point(end)})
        rate = bounds.cell.rates[name]
        inwards = -outwards * bounds.value(rate)[outwards > 0]
        if inwards < 0 and end == 0:
            inwards = -outwards * self._settled(state, bounds).value(rate)[outwards > 0]
        noises = [read for read in bounds.cell.reads[name] if read.startswith(WHITE)]
        variance = sum(times(g := size(bounds.slope(rate, n)), g).high for n in noises)
        if not variance or inwards < 0:
            return inwards >= 0
        if (leak := -bounds.slope(rate, name).high) > 0:
            return _DEVIATIONS**2 * variance * leak < 2 * inwards * inwards
        return variance < 2 * inwards * _MARGIN * abs(end)

    def _settled(self, state: State, bounds: Bounds) -> Bounds:
        """While a slow gain nears zero, the fast states that it controls settle to that."""
        cell, name = bounds.cell, state[1]
        for fast in set(cell.reads[name]) & cell.downstream([name]) & set(cell.rates) - {name}:
            line = cell.rates[fast]
            leak, pull = (
                negated(bounds.slope(line, fast)),
                size(bounds.slope(cell.rates[name], fast)),
            )
            if bounds.is_linear(line, fast) and pull.high <= _SLOW * leak.low:
                push = bounds.pin(Name(fast), NOTHING).value(line)
                bounds = bounds.pin(Name(fast), apply("div", push, leak))
        return bounds

    def _landmarks(self, state: State) -> set[float]:
        """The numbers in the equations that read a state, and where their linear terms are zero."""
        found = {1.0}
        for owner, name in (state, *self._readers(state)):
            bounds = self._bounds(owner, {name: NOTHING})
            cell, lines = bounds.cell, bounds.cell.updates | bounds.cell.definitions
            first = name if name in cell.updates else SUMMED
            near = {first} | cell.upstream(cell.reads[first], cell.definitions.__contains__)
            for line in (lines[n] for n in near if n == first or n in cell.definitions):
                for node in nodes(line):
                    if not isinstance(node, Call):
                        found.update(bounds.value(node))
                    elif node.function in ("add", "sub") and bounds.is_linear(node, name):
                        found.update(apply("div", bounds.value(node), bounds.slope(node, name)))
        return found
