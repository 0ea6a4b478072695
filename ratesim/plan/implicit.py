"""Rewrite the sums over an `Implicit` wiring as operations on the wirings that backends know.

Until here such a projection is lowered as any other. Its weights are a plain array, and what is
rearranged of them is constant, so it moves out of the time loop.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ratesim.description.low_rank import LowRank
from ratesim.description.sliding import Axis, Pooling, Sliding, flat_places
from ratesim.description.wiring import Convolution, Dense, Implicit
from ratesim.equations.expression import ZERO, Expression, call, leaves, map_leaves, times, total
from ratesim.errors import RatesimError
from ratesim.plan.passes.separate import Inseparable, Separator, Term
from ratesim.plan.program import (
    SCALAR,
    Assign,
    At,
    Gather,
    Part,
    Picks,
    Product,
    Reduce,
    Scatter,
    Side,
    Slot,
    Space,
    SynapseSum,
    Window,
)
from ratesim.plan.system import System

# Small groups of channels share one block-diagonal kernel, whose zeros cost less than more calls.
_MOST_BUNDLES, _FEWEST_CHANNELS = 8, 8
_HIGHEST_FUSED_RANK = 8  # up to which sums within the cells' own loops beat two products


def expand_sums(system: System, weights: Slot, wiring: Implicit) -> None:
    """For all the projections that share these weights."""
    forms: dict[type, Any] = {Sliding: _Convolved, Pooling: _Pooled, LowRank: _Factored}
    form: _Form = forms[type(wiring)](system, weights, wiring)
    for rule in list(system.rules.values()):
        if isinstance(rule, Product) and rule.weight.space is weights.space:
            form.product(rule)
        elif isinstance(rule, SynapseSum) and rule.over is weights.space:
            form.loop(rule)


def _opposite(side: Side) -> Side:
    return "column" if side == "row" else "row"


def _kept(term: Expression, part: Part) -> Expression:
    return (
        term if part == "all" else call("maximum" if part == "positive" else "minimum", term, ZERO)
    )


class _Form:
    def __init__(self, system: System, weights: Slot, wiring: Any) -> None:
        self.system, self.weights, self.wiring = system, weights, wiring
        self.name = weights.space.name

    def product(self, rule: Product) -> None:
        raise NotImplementedError

    def loop(self, rule: SynapseSum) -> None:
        """Over the listed synapses, each with a copy of its shared weight."""
        space, entries = self._listed

        def copied(slot: Slot) -> Expression:
            return self.system.add(Gather(self.slot(slot, "listed", space), slot, entries))

        self.system.add(replace(rule, operand=self.respelled(rule.operand, copied), over=space))

    def slot(self, of: Slot, label: str, space: Space) -> Slot:
        return self.system.slot(f"{self.name}.({of.name} {label})", space)

    def space(self, label: str, size: int, wiring: Any = None) -> Space:
        return Space(f"{self.name}.({label})", size, wiring)

    def respelled(self, term: Expression, change: Callable[[Slot], Expression]) -> Expression:
        """The term, with each array of the weights' space changed."""
        own = self.weights.space
        return map_leaves(
            term, lambda n: change(n) if isinstance(n, Slot) and n.space is own else n
        )

    @cached_property
    def _listed(self) -> tuple[Space, Picks]:
        wiring, entries = self.wiring.unrolled
        return self.space("listed", wiring.size, wiring), Picks.single(entries)


def _undilated(axis: Axis) -> tuple[np.ndarray, np.ndarray, int, int]:
    """The source positions to lay out, the outputs to keep, and the stride and padding between.

    Every d-th position forms a line on which a dilation of d is none. Those lines are joined.
    """
    outputs = np.arange(axis.outputs)
    if axis.is_plain:
        return np.arange(axis.length), outputs, axis.stride, axis.padding[0]
    if axis.dilation == 1:
        return axis.padded(), outputs, axis.stride, 0
    steps, phase = np.divmod(outputs * axis.stride, axis.dilation)
    phases, line = np.unique(phase, return_inverse=True)
    lines = [axis.padded()[first :: axis.dilation] for first in phases]
    starts = np.cumsum([0, *map(len, lines)])
    return np.concatenate(lines), starts[line] + steps, 1, 0


class _Convolved(_Form):
    """Lay the maps out with their padding, convolve each bundle of groups, and keep the outputs."""

    wiring: Sliding

    def __init__(self, system: System, weights: Slot, wiring: Sliding) -> None:
        super().__init__(system, weights, wiring)
        laid, kept, stride, padding = zip(*map(_undilated, wiring.axes), strict=True)
        (made, *_), (read, *_) = wiring.target, wiring.source
        most = min(_MOST_BUNDLES, max(1, min(made, read) // _FEWEST_CHANNELS))
        self._count = max(n for n in range(1, most + 1) if wiring.groups % n == 0)
        shape = made // self._count, read // self._count, *(axis.window for axis in wiring.axes)
        inner = Convolution(shape, (shape[1], *map(len, laid)), stride, padding)  # type: ignore[arg-type]
        self._kernels = self.space("kernel", inner.size, inner)
        sizes: dict[Side, int] = {"row": inner.rows, "column": inner.columns}
        self._bundle = {side: self.space(f"bundle {side}s", n) for side, n in sizes.items()}
        self._all = {side: self.space(f"{side}s", n * self._count) for side, n in sizes.items()}
        self._picks = {
            "column": self._picked(wiring.source, *laid),
            "row": self._picked((made, *inner.target[1:]), *kept),
        }

    def product(self, rule: Product) -> None:
        add, source, into = self.system.add, rule.operand, rule.into
        side = _opposite(into)
        move = Gather if into == "row" else Scatter
        if picks := self._picks[side]:
            source = add(move(self.slot(source, f"as {side}s", self._all[side]), source, picks))
        target = rule.target
        if picks := self._picks[into]:
            target = self.slot(target, "in full", self._all[into])
            add(move(rule.target, target, picks, line=rule.line))
        if self._count == 1:
            add(replace(rule, target=target, operand=source, weight=self._kernel(rule.weight, 0)))
            return
        terms = []
        for n in range(self._count):
            own = self.slot(source, f"{side}s {n}", self._bundle[side])
            add(Window(own, source, n * own.space.size))
            made = self.slot(target, f"bundle {n}", self._bundle[into])
            add(replace(rule, target=made, operand=own, weight=self._kernel(rule.weight, n)))
            placed = self.slot(target, f"placed {n}", target.space)
            terms.append(add(Window(placed, made, -n * made.space.size)))
        add(Assign(target, total(terms), line=rule.line))

    def _picked(self, maps: Any, y: np.ndarray, x: np.ndarray) -> Picks | None:
        places = flat_places(maps, np.arange(maps[0])[:, None, None], y[:, None], x).ravel()
        return None if np.array_equal(places, np.arange(prod(maps))) else Picks.single(places)

    def _kernel(self, weight: Slot, bundle: int) -> Slot:
        wiring, slot = self.wiring, self.slot(weight, f"kernel {bundle}", self._kernels)
        if self._count == wiring.groups:
            return self.system.add(Window(slot, weight, bundle * slot.space.size))
        made, read = wiring.target[0] // self._count, wiring.source[0] // self._count
        entries = np.arange(wiring.size).reshape(self._count, made, wiring.shape[1], -1)[bundle]
        places = np.full((made, read, entries.shape[2]), -1)
        places[np.arange(made)[:, None], wiring.source_channels[:made]] = entries
        return self.system.add(Gather(slot, weight, Picks.single(places)))


class _Pooled(_Form):
    wiring: Pooling

    def __init__(self, system: System, weights: Slot, wiring: Pooling) -> None:
        super().__init__(system, weights, wiring)
        self._windows, self._by = Picks(wiring.windows), None
        if wiring.takes_largest:  # the pooling's own source picks the winners for its transposes
            sent = [
                s for s, w, into in system.products if w.space is weights.space and into == "row"
            ]
            if len(sent) != 1:
                raise self._needs_a_product()
            self._by = sent[0]

    def product(self, rule: Product) -> None:
        add, source, target, line = self.system.add, rule.operand, rule.target, rule.line
        weight = add(Reduce(self.slot(rule.weight, "for all", SCALAR), rule.weight, "sum"))
        pools = (rule.into == "row") != self.wiring.unpools
        if pools and rule.part == "all":  # the weight multiplies the smaller side
            pooled = self.slot(target, "pooled", target.space)
            add(Gather(pooled, source, self._windows, self._by, line=line))
            add(Assign(target, call("mul", weight, pooled), line=line))
            return
        terms = self.slot(target, "terms", source.space)
        add(Assign(terms, _kept(call("mul", weight, source), rule.part), line=line))
        add((Gather if pools else Scatter)(target, terms, self._windows, self._by, line=line))

    def loop(self, rule: SynapseSum) -> None:
        if self.wiring.takes_largest:
            raise self._needs_a_product()
        super().loop(rule)

    def _needs_a_product(self) -> RatesimError:
        return RatesimError(
            f"'{self.name}' takes the largest of what its senders send, so its summed line, and "
            "that of a transpose, must have the form w * f(pre) * g(post), as in "
            "'x_post = w * r_pre (summed)'. Its w cannot vary in time or over a batch."
        )


class _Factored(_Form):
    wiring: LowRank

    def __init__(self, system: System, weights: Slot, wiring: LowRank) -> None:
        super().__init__(system, weights, wiring)
        self._sizes: dict[Side, int] = {"row": wiring.rows, "column": wiring.columns}
        self._starts = {"row": 0, "column": wiring.rows * wiring.rank}
        self._pairs = self.space("pairs", wiring.synapse_count, Dense(wiring.rows, wiring.columns))
        self._ends = {side: self.space(f"{side}s", n) for side, n in self._sizes.items()}

    def product(self, rule: Product) -> None:
        add, target, line, rank = self.system.add, rule.target, rule.line, self.wiring.rank
        side = _opposite(rule.into)
        if rule.part == "all" and rule.weight == self.weights and rank > _HIGHEST_FUSED_RANK:
            overlaps = self.slot(target, "overlaps", self.space("rank", rank))
            add(Product(overlaps, rule.operand, self._factor(side), "column", line=line))
            add(Product(target, overlaps, self._factor(rule.into), "row", line=line))
        else:
            term = _kept(call("mul", rule.weight, At(rule.operand, side)), rule.part)
            self.loop(SynapseSum(target, term, self.weights.space, rule.into, line=line))

    def loop(self, rule: SynapseSum) -> None:
        """Where the term is not linear in w, each weight is worked out at its synapse."""
        with suppress(Inseparable):
            terms = Separator(rule.into, lambda node: node == self.weights).terms(rule.operand)
            if all(term.weight == self.weights for term in terms):
                summed = total(self._fused(rule, n, term) for n, term in enumerate(terms))
                self.system.add(Assign(rule.target, summed, line=rule.line))
                return
        term = self.respelled(rule.operand, self._at_synapse)
        self.system.add(replace(rule, operand=term, over=self._pairs))

    def _fused(self, rule: SynapseSum, number: int, term: Term) -> Expression:
        """One overlap for each rank, which also serves factors that vary."""
        add, side, modes = self.system.add, _opposite(rule.into), []
        sent, received = (
            map_leaves(part, lambda leaf: leaf.slot if isinstance(leaf, At) else leaf)
            for part in (term.sent, term.received)
        )
        own = [leaf.slot.space for leaf in leaves(term.sent) if isinstance(leaf, At)]
        for k in range(self.wiring.rank):
            each = self.slot(rule.target, f"terms {number} {k}", (*own, self._ends[side])[0])
            add(Assign(each, times(self._vector(side, k), sent), line=rule.line))
            overlap = Reduce(self.slot(rule.target, f"overlap {number} {k}", SCALAR), each, "sum")
            modes.append(call("mul", self._vector(rule.into, k), add(overlap)))
        return times(received, total(modes))

    def _at_synapse(self, slot: Slot) -> Expression:
        if slot == self.weights:
            return total(
                call("mul", *(At(self._vector(side, k), side) for side in self._sizes))
                for k in range(self.wiring.rank)
            )
        if not isinstance(rule := self.system.rules.get(slot), Assign):
            raise RatesimError(
                f"'{self.name}' is of low rank, so it has no noise or memory at each synapse. Put "
                "that in a population, or in a line flagged (shared)."
            )
        return self.respelled(rule.operand, self._at_synapse)

    def _factor(self, side: Side) -> Slot:
        wiring = Dense(self._sizes[side], self.wiring.rank)
        slot = self.slot(
            self.weights, f"{side}s", self.space(f"{side} factor", wiring.size, wiring)
        )
        return self.system.add(Window(slot, self.weights, self._starts[side]))

    def _vector(self, side: Side, k: int) -> Slot:
        slot = self.slot(self.weights, f"{side}s {k}", self._ends[side])
        if slot not in self.system.rules:
            places = self._starts[side] + k + np.arange(slot.space.size) * self.wiring.rank
            self.system.add(Gather(slot, self.weights, Picks.single(places)))
        return slot
