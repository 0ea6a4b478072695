"""The signs of a network's projections, judged with the values of a run."""

from collections.abc import Callable, Collection, Iterator, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from ratesim.clock import Clock
from ratesim.description.conditions import Conditions, Read
from ratesim.description.constraints import NORM_ORDERS, Constraint, check_signs, extremes
from ratesim.description.population import Population
from ratesim.equations.expression import Name
from ratesim.equations.parser import Kind
from ratesim.equations.signs.cell import SUMMED
from ratesim.equations.signs.effect import effect, first_change
from ratesim.equations.signs.intervals import ANY, NOTHING, Interval, half_line, hull, point, times
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses

Question = Callable[[Conditions], Interval]
Value = tuple[str, str, tuple[int, int] | None]  # an object, one of its names, and some rows
Answers = dict[tuple, tuple[dict[Value, Interval], int | None]]  # each with the values it rests on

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
        self._ranges: dict[Value, Interval] = {}

    def effect(self, synapses: "Synapses") -> int | None:
        """+1 or -1: how the target variable acts on the cell. None if it has no one sign."""
        if synapses.given_effect is not None or synapses.target is None:
            return synapses.given_effect or 1
        if synapses.name in self._fixed:
            return self._fixed[synapses.name]
        post = synapses.site.post
        rows = None if post.is_whole else (post.first, post.last)
        return self.effect_of(post.name, synapses.target, rows)

    def effects(self) -> dict[str, int | None]:
        items = self._objects.items()
        return {name: self.effect(item) for name, item in items if not isinstance(item, Population)}

    def effect_of(self, population: str, name: str, rows: Any = None) -> int | None:
        """How any parameter or summed variable of a population acts on the cell."""
        question = ("effect", population, name, rows)
        return self._answer(question, lambda known: self._effect(known, population, name, rows))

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

    def polarity(self, synapses: "Synapses", connected: bool = True) -> int | None:
        """+1 if the summed term rises with its source under positive weights, and -1 if it falls.

        0 if that depends on the state or not on the weights, and None if it differs by synapse.
        """

        def under(weight: float) -> Question:
            return lambda known: self._delivery(known, synapses, half_line(point(weight)))

        def judge(read: Read) -> int | None:
            tiers = [False, True] if connected else [False]
            positive, negative = (self._sign(under(w), read, tiers, slight=True) for w in (1, -1))
            gains = _positive_part(read, but=synapses.site.pre.population)
            if positive is None and self._sign(under(1), gains, [False]):
                return None
            return positive if positive and negative == -positive else 0

        return self._remembered(("polarity", synapses.name), judge)

    def dale_factor(self, synapses: "Synapses") -> int:
        """+1 if a positive weight excites, and -1 if it inhibits."""
        if synapses.saved_polarity:
            return synapses.saved_polarity
        effect, polarity = self.effect(synapses), self.polarity(synapses)
        if effect is None:
            raise ask_for_effect(synapses, f", which sign= of '{synapses.pre.name}' needs")
        if polarity is None:
            raise RatesimError(
                f"'{synapses.name}' cannot keep Dale's law: a factor of its summed line takes both "
                f"signs. Keep that factor to one sign, or remove sign= from '{synapses.pre.name}'."
            )
        return effect * (polarity or 1)

    def dale_factors(self) -> tuple[int, ...]:
        items = (item for item in self._objects.values() if not isinstance(item, Population))
        return tuple(self.dale_factor(item) for item in items if item.obeys_dale)

    def constraint(self, owner: "Synapses") -> Constraint:
        """All limits on a set of weights, from the synapses that own it and from its transposes."""
        low, high = (np.array([bound]) for bound in owner.bounds)
        constraint = Constraint(low, high, NORM_ORDERS.get(owner.normalize or ""))
        for _, signs in self._laws(owner):
            constraint = constraint.with_signs(signs)
        return constraint

    def check_weights(self, names: Collection[str] | None = None) -> None:
        """Raise unless all weights, or those among `names`, keep their bounds and Dale's law."""
        for owner in self._objects.values():
            is_owner = not isinstance(owner, Population) and owner.tied_to is None
            if is_owner and (names is None or f"{owner.name}.w" in names):
                for weights in self._arrays(owner.name, "w"):
                    owner.check_bounds(weights.reshape(-1))
                    for synapses, signs in self._laws(owner):
                        check_signs(weights, signs, synapses)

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
            receiver = Conditions(self._objects, self._clock, known.read, False).bounds(post, {})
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
            lambda known: self._effect(known, post, target, None), _positive_part(self._read)
        )
        return Action.MIXED if delivered and acts else Action.VARYING

    def outputs(self, population: str, rows: Any = None) -> list[str]:
        """The variables of a population, or of some of its rows, that its synapses pass on."""
        first, last = rows or (0, np.inf)
        found = [
            name
            for item in self._objects.values()
            if not isinstance(item, Population) and item.pre.name == population
            if item.site.pre.first < last and first < item.site.pre.last
            for name in item.sent_names().values()
        ]
        return list(dict.fromkeys(found))

    def _laws(self, owner: "Synapses") -> Iterator[tuple["Synapses", np.ndarray]]:
        for item in self._objects.values():
            uses = not isinstance(item, Population) and (item.tied_to or item).name == owner.name
            if uses and item.obeys_dale:
                yield item, item.weight_signs(owner.connection.wiring, self.dale_factor(item))

    def _effect(self, known: Conditions, population: str, name: str, rows: Any) -> Interval:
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

    def _answer(self, key: tuple, question: Question) -> int | None:
        def judge(read: Read) -> int | None:
            rests_on: dict[Value, Interval] = {}
            sign = self._sign(question, _noting(read, rests_on), slight=True)
            # Where a gain is zero for some units, a longer path decides for them.
            for value, (low, high) in rests_on.items() if sign else ():
                if low != high and 0 in (low, high) and value[1] != "w":
                    without = self._sign(question, _replacing(read, value))
                    sign = sign if without in (0, sign) else None
            return sign or None

        return self._remembered(key, judge)

    def _remembered(self, key: tuple, judge: Callable[[Read], int | None]) -> int | None:
        if key in self._answers:
            rests_on, answer = self._answers[key]
            if all(self._read(*value) == then for value, then in rests_on.items()):
                return answer
        rests_on = {}
        self._answers[key] = rests_on, judge(_noting(self._read, rests_on))
        return self._answers[key][1]

    def _sign(
        self,
        question: Question,
        read: Read,
        tiers: Collection[bool] = (False, True),
        slight: bool = False,
    ) -> int | None:
        """First from the cell alone, and only then from the whole network.

        With `slight`, a gain of zero that hides the sign counts as a little more than zero.
        """
        sign = None
        for connected in tiers:
            try:
                with np.errstate(all="ignore"):
                    sign = question(Conditions(self._objects, self._clock, read, connected)).sign
            except (RecursionError, RatesimError):  # too deep, or wrong as the plan will explain
                return None
            if sign is not None:
                break
        return self._sign(question, _slightly(read), tiers) if slight and sign == 0 else sign

    def _read(self, owner: str, name: str, rows: tuple[int, int] | None) -> Interval:
        if (value := (owner, name, rows)) not in self._ranges:
            item, arrays = self._objects[owner], self._arrays(owner, name)
            if rows:
                span = item[slice(*rows)].span
                arrays = [a[..., span] if a.shape[-1] == item.size else a for a in arrays]
            found = hull(bound for array in arrays for bound in value_range(array))
            # Only the weights' sign is used, so that learning seldom calls for a new answer.
            is_weights = name == "w" and not isinstance(item, Population)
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


def _replacing(read: Read, zeroed: Value) -> Read:
    return lambda *value: NOTHING if value == zeroed else read(*value)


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
