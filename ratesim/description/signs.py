"""The signs of a network's projections, judged with the values of a run."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ratesim.description.clock import Clock
from ratesim.description.conditions import Conditions
from ratesim.description.constraints import (
    NORM_ORDERS,
    Constraint,
    check_bounds,
    check_signs,
    weight_signs,
)
from ratesim.description.judge import Judge, positive_part
from ratesim.description.subgroup import Selection
from ratesim.equations.expression import Name
from ratesim.equations.parser import Kind
from ratesim.equations.signs.cell import SUMMED
from ratesim.equations.signs.effect import effect, first_change
from ratesim.equations.signs.intervals import ANY, NOTHING, Interval, half_line, hull, point
from ratesim.errors import RatesimError
from ratesim.units import ONE, second

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses


def ask_for_effect(synapses: "Synapses", need: str = "") -> RatesimError:
    post, target = synapses.post.name, synapses.target
    return RatesimError(
        f"Cannot tell whether '{synapses.name}' excites or inhibits{need}. More of "
        f"'{post}.{target}' does not always move the output of '{post}' the same way: the sign "
        "may depend on the state, or differ between units, batch elements or outputs. Give the "
        f"synapses '{synapses.name}' effect=+1 or effect=-1."
    )


class Signs(Judge):
    """Each projection's effect and polarity, and what Dale's law then asks of its weights."""

    def effect(self, synapses: "Synapses") -> int | None:
        """+1 or -1: how the target variable acts on the cell. None if it has no one sign."""
        if synapses.given_effect is not None or synapses.target is None:
            return synapses.given_effect or 1
        if synapses.name in self._fixed:
            return self._fixed[synapses.name]
        return self.effect_of(*_target(synapses))

    def but(self, values: Mapping[str, Any]) -> "Signs":
        """Judged afresh, with some values replaced."""
        given: Any = ChainMap(values, self._given)  # type: ignore[arg-type]
        late = set(self._late) - set(values)
        return Signs(self._objects, self._clock, given, late, self._answers)

    def effects(self) -> dict[str, int | None]:
        return {item.name: self.effect(item) for item in self._synapses}

    def effect_of(self, population: str, name: str, rows: Any = None) -> int | None:
        """How any parameter or summed variable of a population acts on the cell."""
        return self._judged(("effect", population, name, rows), self._effect)[0] or None

    def certain_effect(self, synapses: "Synapses") -> int | None:
        """The effect, if it is the same whichever variable the cell may come to send."""
        if synapses.given_effect is not None or synapses.target is None:
            return self.effect(synapses)
        target = synapses.target

        def on_everything(known: Conditions) -> Interval:
            bounds = known.bounds(synapses.post.name, {})
            reached = bounds.cell.downstream([target]) - {target} or {target}
            changes = [first_change(bounds, target, [name]) for name in reached]
            return ANY if NOTHING in changes else hull(b for change in changes for b in change)

        return self._sign(on_everything, self._read, [False]) or None

    def polarity(self, synapses: "Synapses", weight: int, connected: bool = True) -> int | None:
        """Whether the summed term rises or falls with its source, under weights of that sign."""
        return self._judged(("polarity", synapses.name, weight), self._polarity, connected)[0]

    def dale_factor(self, synapses: "Synapses") -> int:
        """+1 if a positive weight excites, -1 if it inhibits, and 0 if its sign does not matter."""
        if synapses.saved_polarity:
            return synapses.saved_polarity
        sender, effect = synapses.site.pre.population, self.effect(synapses)
        if effect is None:
            raise ask_for_effect(synapses, f", which sign= of '{sender.name}' needs")
        positive, negative = self.polarity(synapses, 1), self.polarity(synapses, -1)
        if positive and positive == negative:
            if (weight_signs(synapses, synapses.connection.wiring, effect * positive) > 0).all():
                return 0
            raise _breaks_dales_law(synapses, "its summed line has the wrong sign")
        if positive is None:
            gains = positive_part(self._read, but=sender)
            if self._sign(partial(self._polarity, synapses.name, 1), gains, [False]):
                raise _breaks_dales_law(synapses, "a factor of its summed line takes both signs")
        factor = effect * (positive or 1)  # with a sign that depends on the state, w alone decides
        if self._is_switched_off(synapses):  # then either sign will do, so the weights keep theirs
            signs = weight_signs(synapses, synapses.connection.wiring, factor)
            return -factor if (signs * synapses.connection.weights < 0).any() else factor
        return factor

    def dale_factors(self) -> tuple[int, ...]:
        return tuple(self.dale_factor(item) for item in self._synapses if item.obeys_dale)

    def constraint(self, owner: "Synapses") -> Constraint:
        """All limits on a set of weights, from the synapses that own it and from its transposes."""
        low, high = (np.array([bound]) for bound in owner.bounds)
        constraint = Constraint(low, high, NORM_ORDERS.get(owner.normalize or ""))
        for _, signs in self._laws(owner):
            constraint = constraint.with_signs(signs)
        return constraint

    def check_weights(self, names: Collection[str] | None = None) -> None:
        """Raise unless all weights, or those among `names`, keep their bounds and Dale's law."""
        for owner in self._synapses:
            if owner.tied_to is None and (names is None or f"{owner.name}.w" in names):
                for weights in self._arrays(owner.name, "w"):
                    check_bounds(weights.reshape(-1), owner)
                    for synapses, signs in self._laws(owner):
                        check_signs(weights, signs, synapses, owner.connection.wiring)

    def outputs(self, population: str, rows: Any = None) -> list[str]:
        """The variables of a population, or of some of its rows, that its synapses pass on."""
        found = [
            name
            for item in self._synapses
            if item.pre.name == population
            if rows is None or item.site.pre.selection.overlaps(rows)
            for name in item.sent_names().values()
        ]
        return list(dict.fromkeys(found))

    def _laws(self, owner: "Synapses") -> Iterator[tuple["Synapses", np.ndarray]]:
        for item in (owner, *(s for s in self._tied if s.tied_to and s.tied_to.name == owner.name)):
            if item.obeys_dale and (factor := self.dale_factor(item)):
                yield item, weight_signs(item, owner.connection.wiring, factor)

    def _effect(self, population: str, name: str, rows: Any, known: Conditions) -> Interval:
        sent = self.outputs(population, rows) or self.outputs(population)
        pooled = self._objects[population].shared
        return effect(known.bounds(population, {}, rows), name, sent, pooled)

    def _delivery(
        self, known: Conditions, synapses: "Synapses", weights: Interval, held: Any = ()
    ) -> Interval:
        """How the summed term changes as the sending unit's activity rises."""
        sender = synapses.site.pre.population
        sent = {read: n for read, n in synapses.sent_names().items() if n in sender.declared}
        active = {
            name
            for name in sent.values()
            if sender.kind(name) is not Kind.PARAMETER or (sender.name, name) in known.arriving
        } or {name for name in sent.values() if not sender.has_flag(name, "constant")}
        # Of a rate and the depression that follows it, the rate is the activity.
        cell = sender.cell(self._clock.unit)
        first = {n for n in active if active & cell.upstream([n]) <= cell.downstream([n])}
        bounds = known.bounds(synapses.name, {"w": weights, **dict(held)})
        changes = [first_change(bounds, read, [SUMMED]) for read in sent if sent[read] in first]
        return hull(b for change in changes or [bounds.value(Name(SUMMED))] for b in change)

    def _polarity(self, name: str, weight: int, known: Conditions) -> Interval:
        return self._delivery(known, self._objects[name], half_line(point(weight)))

    def _is_switched_off(self, synapses: "Synapses") -> bool:
        is_judged = synapses.given_effect is None
        in_cell = is_judged and self._judged(("effect", *_target(synapses)), self._effect)[1]
        return in_cell or self._judged(("polarity", synapses.name, 1), self._polarity)[1]


def _target(synapses: "Synapses") -> tuple[str, Any, Selection | None]:
    post = synapses.site.post
    return post.name, synapses.target, None if post.is_whole else post.selection


def _breaks_dales_law(synapses: "Synapses", cause: str) -> RatesimError:
    return RatesimError(
        f"'{synapses.name}' breaks Dale's law: {cause}. Change that, or sign= of "
        f"'{synapses.pre.name}'."
    )


def lone_signs(synapses: "Synapses") -> Signs:
    """As far as they can be judged outside a network, whose step is not known yet."""
    pre, post = synapses.site.pre.population, synapses.site.post.population
    clock = Clock(1.0, second)
    try:
        post.cell(second), synapses.cell(second)
    except RatesimError:
        clock = Clock(1.0, ONE)
    return Signs({item.name: item for item in (pre, post, synapses)}, clock)
