"""Run a plan one whole-array operation at a time, on NumPy or on torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ratesim.backends.arrays import Array, Arrays, Multiplier
from ratesim.backends.protocol import Advance, Chunk, Feed, Mode, Shortcuts, Values
from ratesim.backends.synapse_views import View, sending_units, views
from ratesim.equations.expression import ZERO, Call, Expression, Number, leaves
from ratesim.plan import program as ops
from ratesim.plan.program import At, Delayed, Operation, Plan, Slot, Space, StepSize, Time

Leaf = Callable[[Expression], Array]


class Interpreter:
    """Holds each slot's array. Arrays are replaced and never changed, except for history rings."""

    def __init__(
        self, plan: Plan, values: Mapping[Slot, Array], arrays: Arrays, cache: dict | None = None
    ) -> None:
        """Interpreters with the same constants may share a `cache`."""
        self.plan, self.arrays = plan, arrays
        self.values = dict(values)
        self.step = 0
        self.origin: Array | None = None  # the number of step 0, where a graph must not fix it
        self.load: Callable[[Slot], Array] = self.values.__getitem__
        self.cache: dict[Any, Any] = {} if cache is None else cache

    def bind(self, values: Mapping[Slot, Any]) -> None:
        """Take values in any precision, for their slots and for those slots' twins."""
        for slot, value in self.plan.with_twins(values).items():
            self.values[slot] = self.arrays.convert(value, slot.wide)

    def run(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            self.values[operation.target] = self._compute(operation)

    def evaluate(self, expression: Expression) -> Array:
        return self._evaluate(expression, self._leaf)

    def take_step(self, record: Callable[[], None] | None, is_last: bool) -> None:
        """One step. `record` is called while the values are those of the step's start."""
        self.run(self.plan.evaluate)
        if record or is_last:
            self.run(self.plan.observe)
        if record:
            record()
        if is_last:
            self.run(self.plan.close)
        self.run(self.plan.derive)
        self.run(self.plan.advance)
        self.step += 1

    def feed(self, feeds: Mapping[Slot, Feed], first: int) -> None:
        """Take loaded values from these feeds, whose samples count from step `first`."""
        rows = {s: self.arrays.indices(f.rows) for s, f in feeds.items() if f.rows is not None}

        def load(slot: Slot) -> Array:
            sample = feeds[slot].data[:, int(feeds[slot].samples[self.step - first])]
            return sample[rows[slot]] if slot in rows else sample

        self.load = load

    def own_rings(self) -> None:
        """Copy the rings, so that writing to them changes nobody else's array."""
        for history in self.plan.histories:
            self.values[history.ring] = self.arrays.copy(self.whole(history.ring))

    def whole(self, slot: Slot) -> Array:
        """A slot's array with a value for each unit or synapse."""
        values = self.values[slot]
        if values.shape[1] == slot.space.size:
            return values
        return self.arrays.broadcast(values, (len(values), slot.space.size))

    def _cached(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.cache:
            self.cache[key] = make()
        return self.cache[key]

    def _compute(self, operation: Operation) -> Array:
        match operation:
            case ops.Assign(target, expression):
                if target.space.wiring is None or not self._reads_units(operation):
                    return self.evaluate(expression)
                terms = self._on_synapses(expression, self._views(target.space)[0], target.space)
                return terms.reshape(len(terms), target.space.size)
            case ops.DelayedProduct():
                return self._compute(operation.as_loop())
            case ops.Product():
                return self._product(operation)
            case ops.Load(target):
                return self.load(target)
            case ops.SynapseSum(target, expression, over, into):
                total = self.arrays.full((1, target.space.size), 0.0)
                for view in self._views(over):
                    total = total + view.summed(self._on_synapses(expression, view, over), into)
                return total
            case ops.Reduce(_, source, function):
                return self.arrays.reduce(function, self.whole(source))
            case ops.Window(target, source, offset):
                values, size = self.whole(source), target.space.size
                if size <= source.space.size:
                    return values[:, offset : offset + size]
                padded = self.arrays.full((len(values), size), 0.0, target.wide)
                padded[:, -offset : source.space.size - offset] = values
                return padded
            case ops.Picking():
                return self._picked(operation)
            case ops.Recall(_, _, history):
                row = (self.step - int(history.lag[0])) % history.depth
                return self.arrays.copy(self.values[history.ring][:, self._ring_row(history, row)])
            case ops.Push():
                return self._push(operation)
        raise NotImplementedError(operation)

    def _evaluate(self, expression: Expression, leaf: Leaf) -> Array:
        if not isinstance(expression, Call):
            return leaf(expression)
        if expression.function in ("float32", "float64"):
            values = self._evaluate(expression.arguments[0], leaf)
            return self.arrays.convert(values, wide=expression.function == "float64")
        function, arguments = self.arrays.functions[expression.function], expression.arguments
        if expression.function == "where":
            chosen = self._evaluate(arguments[0], leaf) != 0
            yes = self._branch(arguments[1], chosen, leaf)
            return function(chosen, yes, self._branch(arguments[2], ~chosen, leaf))
        if expression.function == "reciprocal":
            return self._reciprocal(arguments[0], arguments[1], leaf)
        if expression.function == "pow" and isinstance(arguments[1], Number):
            return function(self._evaluate(arguments[0], leaf), arguments[1].value)
        return function(*[self._evaluate(argument, leaf) for argument in arguments])

    def _branch(self, branch: Expression, used: Array, leaf: Leaf) -> Array:
        """Where it is not used it may be NaN, and must not leak into a gradient."""
        if not isinstance(branch, Call):
            return leaf(branch)
        return self._evaluate(branch, lambda node: self.arrays.guard(leaf(node), used))

    def _reciprocal(self, divisor: Expression, limit: Expression, leaf: Leaf) -> Array:
        """1 / divisor. Where that overflows, the gradient is that of `limit`."""
        values, functions = self._evaluate(divisor, leaf), self.arrays.functions
        if (large := self.arrays.too_large(values)) is None:
            return functions["reciprocal"](values)
        inverse = functions["reciprocal"](self._branch(divisor, ~large, leaf))
        if limit == ZERO:
            return inverse
        return functions["where"](large, self._branch(limit, large, leaf), inverse)

    def _leaf(self, leaf: Expression) -> Array:
        if isinstance(leaf, Slot):
            return self.values[leaf]
        node, wide = (leaf.leaf, True) if isinstance(leaf, ops.Exact) else (leaf, False)
        if isinstance(node, Time):
            return self._time(self.step + node.fraction, wide)
        assert isinstance(node, Number | StepSize)
        value = node.value if isinstance(node, Number) else self.plan.clock.dt
        return self._cached(leaf, lambda: self.arrays.full((1, 1), value, wide))

    def _time(self, steps: float, wide: bool) -> Array:
        if self.origin is not None:
            return self.arrays.convert(self.plan.clock.time(self.origin + steps), wide)
        return self.arrays.full((1, 1), self.plan.clock.time(steps), wide)

    def _reads_units(self, operation: ops.Assign) -> bool:
        return self._cached(
            id(operation),
            lambda: any(isinstance(leaf, At | Delayed) for leaf in leaves(operation.operand)),
        )

    def _views(self, space: Space) -> list[View]:
        wiring = space.wiring
        assert wiring is not None
        return self._cached(space, lambda: views(wiring, self.arrays))

    def _on_synapses(self, expression: Expression, view: View, space: Space) -> Array:
        def leaf(node: Expression) -> Array:
            if isinstance(node, At):
                return view.units(self.whole(node.slot), node.side)
            if isinstance(node, Delayed):
                return view.synapses(self._delayed(node.history, space))
            values = self._leaf(node)
            if values.shape[1] != 1:
                return view.synapses(values)
            return values.reshape(len(values), *(1 for _ in view.shape))

        terms = self._evaluate(expression, leaf)
        return self.arrays.broadcast(terms, (len(terms), *view.shape))

    def _delayed(self, history: ops.History, space: Space) -> Array:
        wiring, width = space.wiring, history.source.space.size
        assert wiring is not None
        offsets = self._cached(
            history,
            lambda: self.arrays.indices(
                sending_units(wiring) - history.lag.astype(np.int64) * width
            ),
        )
        places = (offsets + self.step % history.depth * width) % history.ring.space.size
        return self.values[history.ring][:, places]

    def _ring_row(self, history: ops.History, row: int) -> slice:
        width = history.source.space.size
        return slice(row * width, (row + 1) * width)

    def _push(self, push: ops.Push) -> Array:
        history, values = push.history, self.whole(push.operand)
        if push.fill:
            rows = self.arrays.broadcast(
                values[:, None], (len(values), history.depth, values.shape[1])
            )
            return self.arrays.copy(rows).reshape(len(values), -1)
        ring = self.values[history.ring]
        if len(ring) < len(values):
            ring = self.arrays.copy(self.arrays.broadcast(ring, (len(values), ring.shape[1])))
        ring[:, self._ring_row(history, self.step % history.depth)] = values
        return ring

    def _picked(self, op: ops.Picking) -> Array:
        arrays, places, values = self.arrays, op.picks.places, self.whole(op.operand)
        flat, kept, positions = self._cached(op.picks, lambda: _laid_out(places, arrays))
        if op.by is not None:
            candidates = self.whole(op.by)[:, flat].reshape(-1, *places.shape)
            kept = candidates.argmax(2)[:, :, None] == positions
        is_gather = isinstance(op, ops.Gather)
        terms = values[:, flat].reshape(-1, *places.shape) if is_gather else values[:, :, None]
        if kept is not None:
            terms = arrays.functions["where"](kept, terms, self._leaf(ZERO))
        if is_gather:
            return terms[:, :, 0] if places.shape[1] == 1 else terms.sum(2)
        terms = arrays.broadcast(terms, (len(terms), *places.shape)).reshape(len(terms), -1)
        return arrays.scatter_add(terms, flat, op.target.space.size)

    def _product(self, product: ops.Product) -> Array:
        values, into = self.whole(product.operand), product.into
        if product.part == "all":
            return self._multiplier(product.weight, 0)(values, into)
        # Like signs make the positive terms, and unlike signs the negative ones.
        sign = 1 if product.part == "positive" else -1
        if self.arrays.has_no_negative(values):
            return self._multiplier(product.weight, sign)(values, into)
        from_positive = self._multiplier(product.weight, sign)(self._part(values, 1), into)
        return from_positive + self._multiplier(product.weight, -sign)(self._part(values, -1), into)

    def _part(self, values: Array, sign: int) -> Array:
        """The two parts add up to the whole, and so do their gradients, even at zero."""
        negative = values < 0
        kept = ~negative if sign > 0 else negative
        return self.arrays.functions["where"](kept, values, self._leaf(Number(0.0)))

    def _multiplier(self, weight: Slot, sign: int) -> Multiplier:
        def make() -> Multiplier:
            weights, wiring = self.whole(weight).reshape(-1), weight.space.wiring
            assert wiring is not None
            signed = self._part(weights[None], sign).reshape(-1) if sign else weights
            return self.arrays.multiplier(wiring, signed)

        return self._cached((weight, sign), make)


def _laid_out(places: np.ndarray, arrays: Arrays) -> tuple[Array, Array | None, Array]:
    """The places as a flat index, which of them pick something, and the positions in a row."""
    kept = arrays.indices(places) >= 0 if places.min() < 0 else None
    return arrays.indices(places.clip(0).ravel()), kept, arrays.indices(np.arange(places.shape[1]))


class InterpretedEngine:
    """The numpy and torch backends."""

    works_in_place = False
    kernels: str | None = None  # which ones run, where there is a choice

    def __init__(self, plan: Plan, values: Values, arrays: Arrays) -> None:
        self._arrays, self.draws_noise = arrays, arrays.draw is not None
        self._machine = Interpreter(plan, {}, arrays)
        self.write(values)
        with arrays.simulating():
            self._machine.run(plan.setup)

    def prepare(self, chunk: Chunk) -> Advance:
        if draw := self._arrays.draw:
            feeds, order = dict(chunk.feeds), np.arange(len(chunk.steps))
            for noise in (noise for noise in self._machine.plan.noises if noise.slot in chunk.keys):
                keys = chunk.keys[noise.slot]
                keys = keys[:1] if (keys == keys[0]).all() else keys
                feeds[noise.slot] = Feed(draw(noise, keys, chunk.steps), None, order)
            chunk = replace(chunk, feeds=feeds)
        return lambda first, count, mode: self._advance(chunk.part(first, count), mode)

    def _advance(self, chunk: Chunk, mode: int) -> None:
        machine, arrays = self._machine, self._arrays
        feeds = {s: Feed(arrays.convert(f.data), f.rows, f.samples) for s, f in chunk.feeds.items()}
        machine.feed(feeds, chunk.steps.start)
        machine.step = chunk.steps.start
        # Samples gather where the arrays live, and come back in one piece.
        buffers = {slot: arrays.full(out.shape, 0.0) for slot, out in chunk.out.items()}
        with arrays.simulating():
            if mode == Mode.LOOK:
                return machine.run(
                    machine.plan.evaluate + machine.plan.observe + machine.plan.close
                )
            self._take_steps(replace(chunk, feeds=feeds), buffers, mode == Mode.LAST)
        for slot, buffer in buffers.items():
            self._fetch(buffer, chunk.out[slot])

    def _fetch(self, values: Array, into: np.ndarray) -> None:
        into[...] = self._arrays.to_numpy(values)

    def _take_steps(self, chunk: Chunk, buffers: dict[Slot, Array], closes: bool) -> None:
        """Those of the chunk's steps that are left."""
        machine, first_sample = self._machine, -(-chunk.steps.start // chunk.every)

        def record() -> None:
            for slot, buffer in buffers.items():
                buffer[:, machine.step // chunk.every - first_sample] = machine.values[slot]

        for step in range(machine.step, chunk.steps.stop):
            is_last = closes and step == chunk.steps[-1]
            machine.take_step(None if step % chunk.every else record, is_last)

    def shortcuts(self) -> Shortcuts:
        return {}

    def read(self, slot: Slot) -> np.ndarray:
        return self._arrays.to_numpy(self._machine.values[slot])

    def release(self, slot: Slot) -> np.ndarray:
        return np.array(self.read(slot))

    def write(self, values: Values) -> None:
        self._machine.bind(values)
        self._machine.own_rings()

    def keep(self, rows: np.ndarray) -> None:
        values, kept = self._machine.values, self._arrays.indices(rows)
        values.update({slot: array[kept] for slot, array in values.items() if len(array) > 1})
