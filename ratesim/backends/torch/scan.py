"""A straightened plan, or its adjoint, over a stretch of steps on a device.

What can leave the time loop serves all steps at once. The loop itself is either interpreted with
few launches, or one fused kernel. Nothing here takes part in autograd.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ratesim.backends.interpreter import Interpreter, Leaf
from ratesim.backends.synapse_views import sending_units
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.description.wiring import Convolution, Dense
from ratesim.equations.expression import Call, Expression
from ratesim.equations.functions import COMPARISONS
from ratesim.plan import program as ops
from ratesim.plan.passes.lift import lifted
from ratesim.plan.program import Operation, Operations, Plan, Slot

Tensors = dict[Slot, Tensor]
# What does a run of operations at once, by its first target. Its other targets have None.
Joined = dict[Slot, Callable[[Interpreter], None] | None]

_MOST_HELD = 1 << 26  # values in the arrays over time, where no gradient needs them all


class Loop(Protocol):
    def __init__(self, plan: Plan, arrays: TorchArrays, backwards: bool) -> None: ...

    @staticmethod
    def leaves_out(operation: Operation) -> bool:
        """Whether it is better done for all steps at once."""

    def run(
        self, machine: Interpreter, series: Tensors, span: range, batch: int, every: int
    ) -> Tensors:
        """Advance the machine's values, and return the recorded ones over time."""


class Scan:
    def __init__(
        self,
        plan: Plan,
        per_trial: Collection[Slot],
        loop: type[Loop],
        arrays: TorchArrays,
        backwards: bool = False,
    ) -> None:
        self.plan, self._parts = plan, lifted(plan, per_trial, loop.leaves_out)
        self.loop = loop(self._parts.loop, arrays, backwards)

    @cached_property
    def is_plain_outside(self) -> bool:
        """Whether what it does for all steps at once needs no indices from the host."""
        outside = (*self._parts.before, *self._parts.after)
        wirings = {slot.space.wiring for op in outside for slot in (op.target, *op.reads())}
        picks = any(isinstance(operation, ops.Picking) for operation in outside)
        return not picks and all(type(wiring) is Dense for wiring in wirings - {None})

    def longest(self, batch: int, every: int) -> int:
        """The steps that one call should take at most."""
        parts = self._parts
        each = [*(op.target for op in parts.before), *(h.source for h in self.plan.histories)]
        kept = [*parts.loop.recorded, *(op.target for op in parts.after)]
        size = sum(s.space.size for s in each) + sum(s.space.size for s in kept) / every
        return max(1, int(_MOST_HELD / max(1, size * batch)))

    def run(
        self, machine: Interpreter, series: Tensors, span: range, batch: int, every: int = 1
    ) -> Tensors:
        """From loaded slots as (batch, time, size) to recorded ones, at the steps that `every`
        divides. The machine is left with the last state, and with an adjoint's totals.
        """
        parts, series = self._parts, dict(series)
        for_all_steps(parts.before, Lean.like(machine), series, len(span))
        inner = Lean.like(machine)
        made = self.loop.run(inner, series, span, batch, every) if parts.loop.step else {}
        sampled = slice(-span.start % every, None, every)
        series = {slot: values[:, sampled] for slot, values in series.items()} | made
        if count := len(span[sampled]):
            rules = tuple(op for op in parts.after if not isinstance(op, ops.Outer))
            for_all_steps(rules, Lean.like(machine), series, count)
        for op in parts.after:
            if isinstance(op, ops.Outer):
                ends = (series[s] if s in series else inner.values[s][:, None] for s in op.reads())
                columns, rows = (x.expand(batch, count, -1) for x in ends)
                total = _outer(op, columns, rows, machine)
                inner.values[op.target] = inner.values[op.target] + total
        machine.values = inner.values
        return {slot: series[slot] for slot in self.plan.recorded if count and slot in series}


def for_all_steps(
    operations: Operations, machine: Interpreter, series: Tensors, steps: int
) -> None:
    """Add each operation's target to `series`, with steps and trials as one long batch."""
    for operation in (op for op in operations if not isinstance(op, ops.Load)):
        read = {slot: series[slot] for slot in operation.reads() if slot in series}
        trials = max(map(len, read.values()), default=1)
        machine.values |= {s: v.expand(trials, -1, -1).flatten(0, 1) for s, v in read.items()}
        machine.run([operation])
        rows = machine.values[operation.target].expand(trials * steps, -1)
        series[operation.target] = rows.unflatten(0, (trials, steps))


def joined(parts: Collection[Tensor], stack: bool = False) -> Tensor:
    """Join along time. Early steps may not differ across the batch yet."""
    if len(parts) == 1 and not stack:
        return next(iter(parts))
    batch = max(len(part) for part in parts)
    whole = [p if len(p) == batch else p.expand(batch, *p.shape[1:]) for p in parts]
    return torch.stack(whole, 1) if stack else torch.cat(whole, 1)


def turn_rings(machine: Interpreter, plan: Plan, steps: int) -> None:
    """Lay the rings out for a count of steps that is higher by this many."""
    for history in plan.histories:
        shift = steps % history.depth * history.source.space.size
        machine.values[history.ring] = machine.values[history.ring].roll(shift, 1)


def _outer(outer: ops.Outer, columns: Tensor, rows: Tensor, machine: Interpreter) -> Tensor:
    wiring = outer.target.space.wiring
    assert wiring is not None
    rows = rows.flatten(0, 1).expand(-1, wiring.rows)
    columns = columns.flatten(0, 1).expand(-1, wiring.columns)
    if type(wiring) is Dense:
        return (rows.T @ columns).reshape(1, -1)
    with torch.enable_grad():  # a product is linear in its weights, so any will do
        weights = rows.new_zeros(wiring.size, requires_grad=True)
        summed = machine.arrays.multiplier(wiring, weights)(columns, "row")
    return torch.autograd.grad(summed, weights, rows)[0][None]


class EagerLoop:
    """One torch operation at a time. With an `every` of 0, it records nothing."""

    def __init__(self, plan: Plan, arrays: TorchArrays, backwards: bool) -> None:
        self._plan, self._backwards = plan, backwards
        self.joined: Joined = {}

    @staticmethod
    def leaves_out(operation: Operation) -> bool:
        return True

    def run(
        self, machine: Interpreter, series: Tensors, span: range, batch: int, every: int
    ) -> Tensors:
        plan, order = self._plan, slice(None, None, -1 if self._backwards else 1)
        machine.plan, machine.load = plan, lambda slot: series[slot][:, machine.step - span.start]
        machine.own_rings()
        assert isinstance(machine, Lean)
        machine.joined = self.joined
        samples: dict[Slot, list[Tensor]] = {slot: [] for slot in plan.recorded}

        def record() -> None:
            for slot, taken in samples.items():
                taken.append(machine.whole(slot))

        for machine.step in span[order]:
            machine.take_step(record if every and machine.step % every == 0 else None, False)
        return {slot: joined(x[order], stack=True) for slot, x in samples.items() if x}


class Lean(Interpreter):
    """Joins operations for which torch has one kernel, and computes no expression twice."""

    _known: dict[Expression, Tensor]
    joined: Mapping[Slot, Callable[[Interpreter], None] | None] = {}

    @classmethod
    def like(cls, machine: Interpreter) -> "Lean":
        return cls(machine.plan, machine.values, machine.arrays, machine.cache)

    def run(self, operations: Iterable[Operation]) -> None:
        self._known = {}  # within these, only a total is written after it was read
        for operation in operations:
            if operation.target not in self.joined:
                self.values[operation.target] = self._compute(operation)
            elif together := self.joined[operation.target]:
                together(self)

    def _compute(self, operation: Operation) -> Tensor:
        if not isinstance(operation, ops.Accumulate):
            return super()._compute(operation)
        total, over, history = self.values[operation.target], operation.over, operation.history
        if over.wiring is not None:
            terms = self._at_each_entry(operation.operand, over)
        elif history is None:
            return self._in_one(Call("add", (operation.target, operation.operand)), self._leaf)
        else:
            terms = self._evaluate(operation.operand, self._leaf)
        if history is None:
            return total + terms
        terms = terms.to(total.dtype).expand(len(total), over.size)
        return total.index_add_(1, self._places(history, over), terms)

    def _at_each_entry(self, term: Expression, over: ops.Space) -> Tensor:
        views = self._views(over)
        each = [self._on_synapses(term, view, over) for view in views]
        if not isinstance(wiring := over.wiring, Convolution):
            return each[0].flatten(1)
        kernel = each[0].new_zeros(len(each[0]), *wiring.shape)
        for (y, x, *_), terms in zip(wiring.offsets(), each, strict=True):
            kernel[..., y, x] = terms.sum((3, 4))
        return kernel.flatten(1)

    def _delayed(self, history: ops.History, space: ops.Space) -> Tensor:
        return self.values[history.ring].index_select(1, self._places(history, space))

    def _places(self, history: ops.History, space: ops.Space) -> Tensor:
        """In a ring, of what each entry of the space reads at this step."""
        width, wiring = history.source.space.size, space.wiring

        def at_step_0() -> Tensor:
            units = np.arange(width) if wiring is None else sending_units(wiring)
            return self.arrays.indices(units - history.lag.astype(np.int64) * width)

        first = self._cached((history, space), at_step_0)
        return (first + self.step % history.depth * width).remainder_(history.ring.space.size)

    def _evaluate(self, expression: Expression, leaf: Leaf) -> Tensor:
        if not isinstance(expression, Call) or leaf != self._leaf:
            return self._in_one(expression, leaf)
        if (known := self._known.get(expression)) is None:
            known = self._known[expression] = self._in_one(expression, leaf)
        return known

    def _in_one(self, expression: Expression, leaf: Leaf) -> Tensor:
        def of(*parts: Expression) -> list[Tensor]:
            return [self._evaluate(part, leaf) for part in parts]

        match expression:
            case Call("add", (a, Call("neg", (b,)))) | Call("add", (Call("neg", (b,)), a)):
                return self._in_one(Call("sub", (a, b)), leaf)
            case Call("add", (a, Call("mul", (b, c)))) | Call("add", (Call("mul", (b, c)), a)):
                return torch.addcmul(*of(a, b, c))
            case Call("sub", (a, Call("mul", (b, c)))):
                return torch.addcmul(*of(a, b, c), value=-1)
            case Call("where", (Call(test, sides), yes, no)) if test in COMPARISONS:
                return torch.where(getattr(operator, test)(*of(*sides)), of(yes)[0], of(no)[0])
        return super()._evaluate(expression, leaf)
