"""The signs of a network's projections, judged with the values of a run."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from ratesim.description.clock import Clock
from ratesim.description.conditions import Conditions, Read
from ratesim.description.constraints import (
    NORM_ORDERS,
    Constraint,
    check_bounds,
    check_signs,
    extremes,
    weight_signs,
)
from ratesim.description.low_rank import LowRank
from ratesim.description.population import Population
from ratesim.description.subgroup import Selection
from ratesim.equations.expression import Name
from ratesim.equations.parser import Kind
from ratesim.equations.signs.cell import SUMMED
from ratesim.equations.signs.effect import effect, first_change
from ratesim.equations.signs.intervals import ANY, NOTHING, Interval, half_line, hull, point, times
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses

Question = Callable[[Conditions], Interval]
Value = tuple[str, str, Selection | None]  # an object, one of its names, and some rows
Answer = tuple[int | None, bool]  # a sign, and whether a gain of zero has switched the path off
Answers = dict[tuple, tuple[dict[Value, Interval], Answer]]  # each with the values that it rests on

_SLIGHT = 1e-9


class Action(StrEnum):
    """What more activity in a projection's source does to its target."""

    EXCITATORY = "excitatory"
    INHIBITORY = "inhibitory"
    MIXED = "both signs"
    VARYING = "sign depends on the state"
    NONE = "delivers nothing"


def value_range(values: Any) -> Interval:
    """The smallest and the largest value, without a copy of a large array."""
    if scipy.sparse.issparse(values):
        values = values.data if values.format in ("csr", "csc", "coo") else values.tocoo().data
    values = np.asarray(values)
    if values.size < 2:
        return hull(values.flat) if values.size else NOTHING
    is_flat = values.flags.c_contiguous
    return hull(extremes(values.reshape(-1)) if is_flat else (values.min(), values.max()))


def ask_for_effect(synapses: "Synapses", need: str = "") -> RatesimError:
    post, target = synapses.post.name, synapses.target
    return RatesimError(
        f"Cannot tell whether '{synapses.name}' excites or inhibits{need}. More of "
        f"'{post}.{target}' does not always move the output of '{post}' the same way: the sign "
        "may depend on the state, or differ between units, batch elements or outputs. Give the "
        f"synapses '{synapses.name}' effect=+1 or effect=-1."
    )


class Signs:
    """`given` holds a run's values by "object.name", each with its units along the last axis.

    They replace the stored ones, except that those in `late` take over from them during the run.
    An answer is kept in `answers` for as long as the values that it rests on stay the same.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        clock: Clock,
        given: Mapping[str, Any] | None = None,
        late: Collection[str] = (),
        answers: Answers | None = None,
        fixed: Mapping[str, int | None] | None = None,
    ) -> None:
        self._objects, self._clock, self._given, self._late = objects, clock, given or {}, late
        self._answers = {} if answers is None else answers
        self._fixed = fixed or {}
        self._synapses = [item for item in objects.values() if not isinstance(item, Population)]
        self._tied = [item for item in self._synapses if item.tied_to]
        self._arriving: dict[tuple[str, str], list[Synapses]] = {}
        for item in (item for item in self._synapses if item.target):
            self._arriving.setdefault((item.post.name, item.target), []).append(item)
        self._whole: tuple[Conditions, dict[Value, Interval]] | None = None
        self._ranges: dict[Value, Interval] = {}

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
            gains = _positive_part(self._read, but=sender)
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

    def action(self, synapses: "Synapses") -> Action:
        if synapses.target is None:
            return Action.NONE
        post, target, owner = synapses.post.name, synapses.target, synapses.tied_to or synapses
        learns = owner.kind("w") is Kind.STATE or "w" in owner.trainable
        signs = synapses.site.pre.population.unit_signs()
        if learns and signs is not None and self._read(owner.name, "w", None) == NOTHING:
            by_law = {1: Action.EXCITATORY, -1: Action.INHIBITORY, None: Action.MIXED}
            return by_law[value_range(signs[synapses.site.pre.span]).sign]

        def delivery(known: Conditions) -> Interval:
            # The receiving unit's state is left open, as a run may start or drive it anywhere.
            receiver = self._conditions(known.read, False).bounds(post, {})
            ends = {f"{name}_post": name for name in self._objects[post].units}
            reads = known.bounds(synapses.name, {}).cell.upstream([SUMMED])
            held = {read: receiver.value(Name(ends[read])) for read in reads if read in ends}
            return self._delivery(known, synapses, known.read(owner.name, "w", None), held)

        def undriven(owner: str, name: str, rows: Any) -> Interval:
            is_input = (
                isinstance(item := self._objects[owner], Population) and name in item.declared
            )
            return (_slightly(self._read) if is_input else self._read)(owner, name, rows)

        delivered, acts = self._sign(delivery, undriven), self.effect(synapses)
        if delivered == 0:
            return Action.NONE
        if delivered and acts:
            return Action.EXCITATORY if delivered == acts else Action.INHIBITORY
        delivered = self._sign(delivery, _positive_part(undriven))
        acts = acts or self._sign(
            partial(self._effect, post, target, None), _positive_part(self._read)
        )
        return Action.MIXED if delivered and acts else Action.VARYING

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

    def _judged(self, key: tuple, ask: Callable[..., Interval], connected: bool = True) -> Answer:
        if key in self._answers:
            rests_on, answer = self._answers[key]
            if all(self._read(*value) == then for value, then in rests_on.items()):
                return answer
        rests_on, question = {}, partial(ask, *key[1:])
        read = _noting(self._read, rests_on)
        sign = self._sign(question, read, [False])
        if sign is None and connected:
            if self._whole is None:  # its ranges take long to find, so all questions share them
                notes: dict[Value, Interval] = {}
                self._whole = self._conditions(_noting(self._read, notes), True), notes
            sign = _sign_of(question, self._whole[0])
            rests_on |= self._whole[1]
        is_off, tiers = sign == 0, [False, True] if connected else [False]
        if is_off and self._given:  # a gain that a run turns off keeps the side that it had
            sign = self._sign(question, Signs(self._objects, self._clock)._read, tiers)
        if sign == 0 or (is_off and sign is None):
            sign = self._sign(question, _slightly(read), tiers)
        if not (is_off and self._given):
            self._answers[key] = rests_on, (sign, is_off)
        return sign, is_off

    def _sign(
        self, question: Question, read: Read, tiers: Collection[bool] = (False, True)
    ) -> int | None:
        """First from the cell alone, and only then from the whole network."""
        signs = (_sign_of(question, self._conditions(read, connected)) for connected in tiers)
        return next((sign for sign in signs if sign is not None), None)

    def _conditions(self, read: Read, connected: bool) -> Conditions:
        return Conditions(self._objects, self._arriving, self._clock, read, connected)

    def _read(self, owner: str, name: str, rows: Selection | None) -> Interval:
        if (value := (owner, name, rows)) not in self._ranges:
            item, arrays = self._objects[owner], self._arrays(owner, name)
            if rows:
                arrays = [a[..., rows.span] if a.shape[-1] == item.size else a for a in arrays]
            is_weights = name == "w" and not isinstance(item, Population)
            if is_weights and isinstance(wiring := item.connection.wiring, LowRank):
                arrays = [wiring.weight_bounds(np.asarray(array)) for array in arrays]
            found = hull(bound for array in arrays for bound in value_range(array))
            # Only the weights' sign is used, so that learning seldom calls for a new answer.
            self._ranges[value] = half_line(found) if is_weights and found != NOTHING else found
        return self._ranges[value]

    def _arrays(self, owner: str, name: str) -> list[Any]:
        item, key = self._objects[owner], f"{owner}.{name}"
        arrays = [self._given[key]] if key in self._given else []
        if arrays and key not in self._late:
            return arrays
        if name == "w" and not isinstance(item, Population):
            return [*arrays, item.connection.weights]
        stored = item.stored.get(name, np.zeros(1))
        return [*arrays, stored if scipy.sparse.issparse(stored) else stored.reshape(-1)]


def _noting(read: Read, notes: dict[Value, Interval]) -> Read:
    return lambda *value: notes.setdefault(value, read(*value))


def _sign_of(question: Question, known: Conditions) -> int | None:
    try:
        with np.errstate(all="ignore"):
            return question(known).sign
    except (RecursionError, RatesimError):  # too deep, or wrong as the plan will explain
        return None


def _target(synapses: "Synapses") -> tuple[str, Any, Selection | None]:
    post = synapses.site.post
    return post.name, synapses.target, None if post.is_whole else post.selection


def _breaks_dales_law(synapses: "Synapses", cause: str) -> RatesimError:
    return RatesimError(
        f"'{synapses.name}' breaks Dale's law: {cause}. Change that, or sign= of "
        f"'{synapses.pre.name}'."
    )


def _slightly(read: Read) -> Read:
    """Zero as a little more, and the rest as a little less, so that 1 - g is not zero either."""

    def moved(owner: str, name: str, rows: Any) -> Interval:
        found = read(owner, name, rows)
        return point(_SLIGHT) if found == NOTHING else times(found, point(1 - _SLIGHT))

    return moved


def _positive_part(read: Read, but: Population | None = None) -> Read:
    """As if the values that take both signs took one. A sender's own lines can be spared."""

    def changed(owner: str, name: str, rows: Any) -> Interval:
        found, is_spared = (
            read(owner, name, rows),
            but and owner == but.name and name in but.declared,
        )
        return Interval(0, found.high) if found.sign is None and not is_spared else found

    return changed
