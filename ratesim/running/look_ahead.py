"""Follow some batch elements ahead of a run, without noise and with their inputs held."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.numpy_arrays import NumpyArrays
from ratesim.backends.protocol import Engine, Values
from ratesim.backends.repeater import Repeater
from ratesim.equations.expression import call
from ratesim.plan.integrators import Method
from ratesim.plan.ordering import needed
from ratesim.plan.passes.products import with_products
from ratesim.plan.program import Assign, Load, Operations, Plan, Slot, StepSize
from ratesim.running.bind import Binding


def machine_at(
    binding: Binding, carried: Values, elements: np.ndarray, now: int, dtype: np.dtype
) -> Interpreter:
    """An interpreter for some batch elements, whose state is `carried`."""
    plan = binding.plain_plan
    machine = Interpreter(plan, {}, NumpyArrays(dtype))
    machine.bind({s: _rows(v, elements) for s, v in binding.values.items()} | dict(carried))
    noises = {noise.slot: np.full((1, 1), 0.5 * noise.uniform) for noise in plan.noises}
    fed = binding.feeds(range(now, now + 1), [slot for slot in plan.loaded if slot not in noises])
    held = {s: f.data[[0] if f.rows is None else f.rows[elements], 0] for s, f in fed.items()}
    machine.step, machine.load = now, (noises | held).__getitem__
    machine.run(plan.setup)
    return machine


def _rows(values: np.ndarray, elements: np.ndarray) -> np.ndarray:
    return values[elements] if len(values) > 1 else values


def _operations(
    plan: Plan, states: tuple[Slot, ...], batched: frozenset[Slot]
) -> tuple[Operations, Operations, Operations]:
    """For the rates: what is computed once, what at each state, and which of that is local."""
    rates = [plan.rates[slot] for slot in states]
    fixed, moving = _by_motion(needed((*plan.evaluate, *plan.derive), rates), states)
    batched |= {op.target for op in fixed if isinstance(op, Load)} if batched else set()
    for operation in fixed:
        batched |= set() if batched.isdisjoint(operation.reads()) else {operation.target}
    # Plastic weights hold still here, so their sums are products too.
    steps = tuple(Assign(state, state) for state in states)
    held = replace(plan, setup=(), evaluate=moving, observe=(), close=(), derive=(), advance=steps)
    held = with_products(held, batched)
    more, products = _by_motion(held.evaluate, states)
    local = tuple(operation for operation in moving if operation.is_local)
    return (*fixed, *held.setup, *held.opening, *more), products, local


def _by_motion(operations: Operations, states: Iterable[Slot]) -> tuple[Operations, Operations]:
    """Those that do not depend on the state, and those that do."""
    moved, fixed, moving = set(states), [], []
    for operation in operations:
        if moved.isdisjoint(operation.reads()):
            fixed.append(operation)
        else:
            moved.add(operation.target)
            moving.append(operation)
    return tuple(fixed), tuple(moving)


def _by_differences(product: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """From its first argument, so that a product's rounding does not drown a small motion."""
    first: list[np.ndarray] = []

    def refined(values: np.ndarray) -> np.ndarray:
        if not first:
            first.extend((values.copy(), product(values)))
            return first[1]
        return first[1] + product(values - first[0])

    return refined


class Flow:
    """The units' rates of change, with all else as it is now. A state is (element, value)."""

    def __init__(
        self, binding: Binding, engine: Engine, states: list[Slot], elements: np.ndarray, now: int
    ) -> None:
        plan = binding.plain_plan
        carried = {slot: _rows(engine.read(slot), elements) for slot in plan.carried}
        machine = machine_at(binding, carried, elements, now, np.dtype(np.float64))
        batched = frozenset(slot for slot, x in machine.values.items() if len(x) > 1)
        fixed, moving, within_cells = plan.kept(_operations, tuple(states), batched)
        machine.run(fixed)
        shortcuts = engine.shortcuts()
        if binding.dtype != np.float64:
            shortcuts = {key: _by_differences(product) for key, product in shortcuts.items()}
        repeater = Repeater(machine, states, len(elements), shortcuts)
        changes = [call("mul", plan.rates[slot], StepSize()) for slot in states]
        self._sizes = [slot.space.size for slot in states]
        wanted = list(zip(changes, self._sizes, strict=True))
        self._whole = repeater.function(moving, wanted)
        self._within = lambda *parts: repeater.function(within_cells, wanted)(*parts)
        ends = np.cumsum(self._sizes)
        self._firsts = ends - self._sizes
        self._parts = list(map(slice, self._firsts.tolist(), ends.tolist()))
        self.start = np.empty((len(elements), ends[-1]))
        for slot, part in zip(states, self._parts, strict=True):
            self.start[:, part] = carried[slot]

    def change(self, state: np.ndarray, within_cells: bool = False) -> np.ndarray:
        """Euler's step. `within_cells` keeps the synaptic sums of the last call."""
        changes = self._within if within_cells else self._whole
        if len(self._parts) == 1:
            return changes(state)[0]
        # NumPy is quickest on contiguous arrays.
        return np.concatenate(changes(*[state[:, part].copy() for part in self._parts]), axis=1)

    def step(
        self, state: np.ndarray, method: Method, length: float = 1, parts: int = 1
    ) -> np.ndarray:
        """The state after `length` of the network's steps, taken as `parts` equal ones."""
        for _ in range(parts):
            changes = [self.change(state)]
            for weights in (*method.stages, method.weights):
                terms = (w * length / parts * k for w, k in zip(weights, changes, strict=True) if w)
                moved = sum(terms, state)
                changes += [] if weights is method.weights else [self.change(moved)]
            state = moved
        return state

    def follow(
        self, state: np.ndarray, method: Method, count: int, length: float = 1, parts: int = 1
    ) -> np.ndarray:
        """The states over (step, element, value)."""
        path = [state]
        for _ in range(count):
            path.append(self.step(path[-1], method, length, parts))
        return np.array(path)

    def sizes(self, values: np.ndarray) -> np.ndarray:
        """The norm of each variable, in place of its units' values."""
        return np.sqrt(np.add.reduceat(values * values, self._firsts, axis=-1))

    def spread(self, sizes: np.ndarray) -> np.ndarray:
        """Each variable's number at all of its units."""
        return np.repeat(sizes, self._sizes, axis=-1)

    def weights(self, path: np.ndarray) -> np.ndarray:
        """What gives each variable the same speed, whatever its unit. One at rest gets 0."""
        speed, level = (self.sizes(x).max(axis=0) for x in (np.diff(path, axis=0), path))
        return self.spread(np.where(speed > 1e-6 * level, 1 / speed, 0))

    def liveliest(self, path: np.ndarray, count: int) -> np.ndarray:
        """The places of the values that move most: so many of each variable."""
        moves = np.ptp(path, axis=0).max(axis=0)
        return np.concatenate([p.start + np.argsort(-moves[p])[:count] for p in self._parts])

    @cached_property
    def fastest_rate(self) -> float:
        """Of any motion, per step, also of one that has died out. By power iteration."""
        state = self.start
        scale, base = self.spread(self.sizes(state)) + 1e-30, self.change(state)
        kick, gains = np.cos(np.arange(state.shape[1]) ** 2.0) + 0 * state, []
        for _ in range(4):
            kick *= 1e-6 / norm(kick)[:, None]
            kick = (self.change(state + scale * kick) - base) / scale
            gains.append(1e6 * norm(kick))
        return float(np.nan_to_num(np.sqrt(gains[-1] * gains[-2])).max())


def norm(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(values, values))
