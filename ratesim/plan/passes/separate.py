"""Write a summand as a sum of products: weight * f(sending unit) * g(receiving unit)."""

from collections.abc import Callable
from typing import NamedTuple

from ratesim.equations.expression import UNITY, ZERO, Call, Expression, call, leaves, times, total
from ratesim.plan.passes.algebra import negative
from ratesim.plan.program import SCALAR, At, Delayed, Side, Slot

_MOST_TERMS = 8
WEIGHT, SENT, RECEIVED = range(3)


class Term(NamedTuple):
    weight: Expression = UNITY
    sent: Expression = UNITY
    received: Expression = UNITY

    def changed(self, place: int, change: Callable[[Expression], Expression]) -> "Term":
        return Term(*(change(part) if n == place else part for n, part in enumerate(self)))


class Inseparable(Exception):
    pass


def sent_with_lags(node: Expression) -> tuple[Slot | None, Slot | None, Delayed] | None:
    """For a delayed variable: the mask of synapses without a lag, the present value, the past."""
    match node:
        case Delayed():
            return None, None, node
        case Call("where", (mask, At(present), Delayed() as past)):
            return leaves(mask)[0], present, past  # type: ignore[return-value]
    return None


class Separator:
    """`is_weight` says of an expression whether it is constant, and shared by the batch."""

    def __init__(self, into: Side, is_weight: Callable[[Expression], bool]) -> None:
        self._into, self._is_weight = into, is_weight

    def terms(self, node: Expression) -> list[Term]:
        if (place := self._place(node)) is not None:
            return [Term().changed(place, lambda _: node)]
        match node:
            case Call("add", (left, right)):
                found = self.terms(left) + self.terms(right)
            case Call("sub" | "neg", (*first, last)):
                found = [term for part in first for term in self.terms(part)]
                found += [term.changed(RECEIVED, negative) for term in self.terms(last)]
            case Call("mul", (left, right)):
                lefts, rights = self.terms(left), self.terms(right)
                if min(len(lefts), len(rights)) > 1:  # a square would lose half of its digits
                    raise Inseparable
                found = _multiplied(lefts, rights)
            case Call("div", (left, right)) if (place := self._place(right)) is not None:
                found = [
                    t.changed(place, lambda x: call("div", x, right)) for t in self.terms(left)
                ]
            case Call("where", (test, yes, no)) if ZERO in (yes, no):
                if (place := self._place(test)) is None:
                    raise Inseparable

                def chosen(x: Expression) -> Expression:
                    return call("where", test, *((ZERO, x) if yes == ZERO else (x, ZERO)))

                found = [t.changed(place, chosen) for t in self.terms(no if yes == ZERO else yes)]
            case Call("sin" | "cos" as wave, (angle,)):
                found = self._wave(wave, self._parts(angle), lambda x: x)
            case Call("float32", (Call("sin" | "cos" as wave, (angle,)),)):
                found = self._wave(wave, self._parts(angle), lambda x: call("float32", x))
            case _:
                raise Inseparable
        if len(found) > _MOST_TERMS:
            raise Inseparable
        return found

    def _place(self, node: Expression) -> int | None:
        """None for a mixture. What is the same for all synapses goes with the receiving unit."""
        places = self._places(node)
        if WEIGHT in places or len(places) > 1:
            return WEIGHT if self._is_weight(node) else None
        return places.pop() if places else RECEIVED

    def _places(self, node: Expression) -> set[int]:
        if sent_with_lags(node):
            return {SENT}
        if isinstance(node, Call):
            return {place for argument in node.arguments for place in self._places(argument)}
        if isinstance(node, At):
            return {RECEIVED if node.side == self._into else SENT}
        return {WEIGHT} if isinstance(node, Slot) and node.space is not SCALAR else set()

    def _parts(self, angle: Expression) -> dict[int, Expression]:
        """A sum, by the place of its terms."""
        if (place := self._place(angle)) is not None:
            return {place: angle}
        match angle:
            case Call("add" | "sub" | "neg" as function, (*first, last)):
                parts = self._parts(first[0]) if first else {}
                for place, part in self._parts(last).items():
                    signed = part if function == "add" else negative(part)
                    parts[place] = total([parts.get(place, ZERO), signed])
                return parts
            case Call("mul" | "div" as function, (left, right)) if not self._places(right):
                return {n: call(function, part, right) for n, part in self._parts(left).items()}
            case Call("mul", (left, right)) if not self._places(left):
                return {n: call("mul", left, part) for n, part in self._parts(right).items()}
        raise Inseparable

    def _wave(
        self, wave: str, parts: dict[int, Expression], cast: Callable[[Expression], Expression]
    ) -> list[Term]:
        """By the addition formulas."""
        (place, angle), *others = parts.items()
        if place == WEIGHT and not self._is_weight(angle):
            raise Inseparable
        is_turned = isinstance(angle, Call) and angle.function == "neg"
        plain = negative(angle) if is_turned else angle  # so that both ends share their sines
        sine, cosine = (
            Term().changed(place, lambda _, name=name: cast(call(name, plain)))  # type: ignore[misc]
            for name in ("sin", "cos")
        )
        sine = sine.changed(RECEIVED, negative) if is_turned else sine
        if not others:
            return [sine if wave == "sin" else cosine]
        sines, cosines = (self._wave(name, dict(others), cast) for name in ("sin", "cos"))
        if wave == "sin":
            return _multiplied([sine], cosines) + _multiplied([cosine], sines)
        return _multiplied([cosine], cosines) + _multiplied(
            [sine.changed(RECEIVED, negative)], sines
        )


def _multiplied(lefts: list[Term], rights: list[Term]) -> list[Term]:
    return [Term(*map(times, left, right)) for left in lefts for right in rights]
