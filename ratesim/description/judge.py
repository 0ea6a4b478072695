"""Answer a question of sign from the ranges of a run's values, and keep the answer."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from ratesim.description.clock import Clock
from ratesim.description.conditions import Conditions, Read
from ratesim.description.constraints import (
    extremes,
)
from ratesim.description.low_rank import LowRank
from ratesim.description.population import Population
from ratesim.description.subgroup import Selection
from ratesim.equations.signs.intervals import NOTHING, Interval, half_line, hull, point, times
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses

Question = Callable[[Conditions], Interval]
Value = tuple[str, str, Selection | None]  # an object, one of its names, and some rows
Answer = tuple[int | None, bool]  # a sign, and whether a gain of zero has switched the path off
Answers = dict[tuple, tuple[dict[Value, Interval], Answer]]  # each with the values that it rests on

_SLIGHT = 1e-9


def value_range(values: Any) -> Interval:
    """The smallest and the largest value, without a copy of a large array."""
    if scipy.sparse.issparse(values):
        values = values.data if values.format in ("csr", "csc", "coo") else values.tocoo().data
    values = np.asarray(values)
    if values.size < 2:
        return hull(values.flat) if values.size else NOTHING
    is_flat = values.flags.c_contiguous
    return hull(extremes(values.reshape(-1)) if is_flat else (values.min(), values.max()))


class Judge:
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
            sign = self._sign(question, Judge(self._objects, self._clock)._read, tiers)
        if sign == 0 or (is_off and sign is None):
            sign = self._sign(question, slightly(read), tiers)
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


def slightly(read: Read) -> Read:
    """Zero as a little more, and the rest as a little less, so that 1 - g is not zero either."""

    def moved(owner: str, name: str, rows: Any) -> Interval:
        found = read(owner, name, rows)
        return point(_SLIGHT) if found == NOTHING else times(found, point(1 - _SLIGHT))

    return moved


def positive_part(read: Read, but: Population | None = None) -> Read:
    """As if the values that take both signs took one. A sender's own lines can be spared."""

    def changed(owner: str, name: str, rows: Any) -> Interval:
        found, is_spared = (
            read(owner, name, rows),
            but and owner == but.name and name in but.declared,
        )
        return Interval(0, found.high) if found.sign is None and not is_spared else found

    return changed
