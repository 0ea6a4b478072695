"""What can be known of a network's variables before it runs: bounds on each of them."""

from collections.abc import Callable, Mapping
from math import sqrt
from typing import TYPE_CHECKING, Any

from ratesim.description.clock import Clock
from ratesim.description.population import Population
from ratesim.description.subgroup import Selection
from ratesim.equations.expression import Name
from ratesim.equations.functions import is_noise
from ratesim.equations.parser import Kind
from ratesim.equations.signs.cell import SUMMED, WHITE
from ratesim.equations.signs.intervals import (
    ANY,
    NOTHING,
    POSITIVE,
    SHARE,
    Interval,
    half_line,
    hull,
    point,
)
from ratesim.equations.signs.ranges import Ranges, State
from ratesim.equations.signs.slopes import Bounds

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses

# The range of an object's stored or given value, over some of its rows of units or over all.
Read = Callable[[str, str, Selection | None], Interval]
Held = Mapping[str, Interval]

_FARTHEST_DRAW = 6.0  # standard deviations


class Conditions:
    """With `connected`, a summed variable has the sign of what its synapses can deliver.

    Without, it may be anything, and so what holds is true of the cell in any network.
    `arriving` lists the synapses that sum into each variable.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        arriving: Mapping[State, list["Synapses"]],
        clock: Clock,
        read: Read,
        connected: bool,
    ) -> None:
        self.objects, self.clock, self.read, self.connected = objects, clock, read, connected
        self.ranges = Ranges(self.bounds, self._initial, self._readers)
        self.arriving = arriving

    def bounds(self, owner: str, held: Held, rows: Selection | None = None) -> Bounds:
        """One unit or synapse, with some of its names held within narrower bounds."""
        item, moment = self.objects[owner], _Moment(self)
        if isinstance(item, Population):
            return moment.unit(item, held, rows)
        return moment.synapse(item, held, moment.sender(item.post.name))

    def _readers(self, state: State) -> list[State]:
        read = f"{state[1]}_post"
        onto = (s for (post, _), group in self.arriving.items() if post == state[0] for s in group)
        return [(s.name, read) for s in onto if self.connected and read in s.equations]

    def _initial(self, state: State) -> Interval:
        owner, name = state
        cell = self.objects[owner].cell(self.clock.unit)
        return self.read(owner, cell.memories.get(name, name), None)


class _Moment:
    """Bounds under the present guesses at the states' ranges, each worked out once."""

    def __init__(self, conditions: Conditions) -> None:
        self._known, self._time = conditions, conditions.clock.unit
        self._senders: dict[str, Bounds] = {}
        self._summing: set[State] = set()

    def sender(self, name: str) -> Bounds:
        if name not in self._senders:
            self._senders[name] = self.unit(self._known.objects[name], {}, None)
        return self._senders[name]

    def unit(self, population: Population, held: Held, rows: Selection | None) -> Bounds:
        def given(name: str) -> Interval:
            key = population.name, name
            if name in held:
                return held[name]
            if name in bounds.cell.updates:
                return self._known.ranges(key)
            if key in self._known.arriving:
                return self._sum(key, bounds)
            if name in population.units:
                return self._known.read(*key, rows)
            counters = {"N": point(population.size), "i": Interval(0, population.size - 1)}
            return counters.get(name) or self._built_in(name)

        bounds = Bounds(population.cell(self._time), given)
        return bounds

    def synapse(self, synapses: "Synapses", held: Held, post: Bounds) -> Bounds:
        def given(name: str) -> Interval:
            if name in held:
                return held[name]
            if name == "w":
                return self._weights(synapses)
            stem = cell.memories.get(name, name)
            if found := synapses.split_name(stem):
                population, variable = getattr(synapses.site, found[0]).population, found[1]
                if variable not in population.units:
                    return POSITIVE  # an index or a count
                end = post if found[0] == "post" else self.sender(population.name)
                first = () if stem == name else self._known.read(population.name, variable, None)
                return hull([*end.value(Name(variable)), *first])
            if name in cell.updates:
                return self._known.ranges((synapses.name, name))
            if name in synapses.units:
                return self._known.read(synapses.name, name, None)
            return self._built_in(name)

        cell = synapses.cell(self._time)
        return Bounds(cell, given)

    def _sum(self, key: State, post: Bounds) -> Interval:
        if not self._known.connected or key in self._summing:  # a loop through a delay
            return ANY
        self._summing.add(key)
        arriving, line = self._known.arriving[key], Name(SUMMED)
        terms = [bound for s in arriving for bound in self.synapse(s, {}, post).value(line)]
        self._summing.remove(key)
        return half_line(hull(terms))

    def _weights(self, synapses: "Synapses") -> Interval:
        owner = synapses.tied_to or synapses
        present = self._known.read(owner.name, "w", None)
        if owner.kind("w") is not Kind.STATE:
            return present
        if Interval(*owner.bounds).sign is not None:
            return Interval(*owner.bounds)
        signs = synapses.site.pre.population.unit_signs()
        if signs is not None and signs.min() == signs.max():
            return half_line(present)
        return self._known.ranges((owner.name, "w"))

    def _built_in(self, name: str) -> Interval:
        dt = self._known.clock.dt
        if name.startswith(WHITE):
            return NOTHING  # it moves a state by no mean amount, and `Ranges` allows for its spread
        if is_noise(name) or name == "randn()":
            farthest = _FARTHEST_DRAW / (sqrt(dt) if is_noise(name) else 1)
            return Interval(-farthest, farthest)
        return {"dt": point(dt), "rand()": SHARE}.get(name, POSITIVE)
