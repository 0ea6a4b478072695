"""Notice when the method that ratesim chose visibly changes the dynamics at this step size.

A fixed step feeds whatever rotates: Euler adds half the square of the angle that a step turns.
So a few batch elements are followed ahead, without noise and with their inputs held. If their
velocity keeps turning, they are followed for some cycles under two methods, which must agree.
"""

import numpy as np

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.numpy_arrays import NumpyArrays
from ratesim.backends.protocol import Engine
from ratesim.errors import RatesimError
from ratesim.plan.integrators import METHODS, Method
from ratesim.plan.ordering import needed
from ratesim.plan.program import Plan, Slot
from ratesim.running.bind import ENDLESS, Binding

SHORTEST_RUN = 16  # steps
_SPACING = 32  # each check comes this many times as late as the last
_SMALL = 20_000  # values that a step computes, up to which a check takes no noticeable time
_LOOK_AHEAD, _LONGEST_TRIAL = 16, 256  # steps
_HARMLESS_TURN = {1: 0.06, 2: 0.3, 4: 0.9}  # radians in a step, by the method's order
_VISIBLE = 0.25  # a relative change of amplitude


class StepCheck:
    """`due` is the step of the next check."""

    def __init__(self, binding: Binding) -> None:
        self.binding, self._passed = binding, 0.0
        steps, plan, is_small = binding.steps, binding.plan, binding.plan.work <= _SMALL
        self._states = [slot for slot in plan.rates if slot.space.wiring is None]
        is_wanted = not binding.model.method_is_named and len(steps) >= SHORTEST_RUN
        self.due = 2 * ENDLESS
        if is_wanted and self._states and (is_small or _has_loop(plan, self._states)):
            self.due = min(steps.start + (0 if is_small else _SPACING**2), steps.stop)

    def if_due(self, engine: Engine, now: int) -> None:
        if now >= self.due:
            steps = self.binding.steps
            later = steps.start + _SPACING * max(1, now - steps.start)
            self.due = min(later, steps.stop) if now < steps.stop else 2 * ENDLESS
            with np.errstate(all="ignore"):
                self._check(engine, min(now, steps.stop - 1))

    def _check(self, engine: Engine, now: int) -> None:
        size, method = self.binding.batch.size, METHODS[self.binding.model.method]
        count = min(size, max(2, min(64, _SMALL // self.binding.plan.work)))
        elements = np.linspace(0, size - 1, count).astype(int)
        flow, harmless = (
            _Flow(self.binding, engine, self._states, elements, now),
            _HARMLESS_TURN[method.order],
        )
        path = flow.follow(method, 2)
        first, second = np.diff(path, axis=0)
        if not (_norm(second - first) > harmless / 2 * _norm(first)).any():
            return
        overshoots = (first * second).sum(-1) < -0.3 * _norm(first) ** 2
        for place in np.flatnonzero(overshoots & flow.is_moving(path))[:1]:
            exact = np.diff(flow.follow(METHODS["rk4"], 2, parts=8), axis=0)[:, place]
            if exact[0] @ exact[1] >= 0:
                raise self._error("overshoots and swings back", elements[place], now)
        turns = _sustained_turns(flow.scaled_velocities(flow.follow(method, _LOOK_AHEAD)), harmless)
        if (turn := turns.max()) > 1.5 * self._passed:
            element = elements[[turns.argmax()]]
            if _Flow(self.binding, engine, self._states, element, now).differs(method, turn):
                raise self._error("changes the size of an oscillation", element[0], now)
            self._passed = turn

    def _error(self, harm: str, element: int, now: int) -> RatesimError:
        model, place = self.binding.model, self.binding.batch.describe(int(element))
        better = "" if model.method == "rk4" else "method='rk4' (or 'heun' with noise), or "
        return RatesimError(
            f"dt = {model.clock.describe(model.clock.dt)} is too long for this network: at t = "
            f"{model.clock.describe(model.clock.time(now))}{f' ({place})' if place else ''}, the "
            f"method '{model.method}' {harm}. Give the Network {better}a smaller dt. To keep this "
            f"step as a part of the model, name method='{model.method}'."
        )


class _Flow:
    """The units' rates of change for some batch elements, with all else held as it is now."""

    def __init__(
        self, binding: Binding, engine: Engine, states: list[Slot], elements: np.ndarray, now: int
    ) -> None:
        plan, self._states, self._dt = binding.plan, states, binding.model.clock.dt
        present = binding.values | {slot: engine.read(slot) for slot in plan.carried}
        chosen = {s: v[elements] if len(v) > 1 else v for s, v in present.items()}
        self._machine = machine = Interpreter(plan, chosen, NumpyArrays(np.dtype(np.float64)))
        noises = {noise.slot: np.full((1, 1), 0.5 * noise.uniform) for noise in plan.noises}
        fed = binding.feeds(
            range(now, now + 1), [slot for slot in plan.loaded if slot not in noises]
        )
        held = {s: f.data[[0] if f.rows is None else f.rows[elements], 0] for s, f in fed.items()}
        machine.step, machine.load = now, (noises | held).__getitem__
        machine.run(plan.setup)
        self._rates = [plan.rates[slot] for slot in states]
        self._operations = needed((*plan.evaluate, *plan.derive), self._rates)
        ends = np.cumsum([slot.space.size for slot in states])
        self._parts = [slice(end - s.space.size, end) for s, end in zip(states, ends, strict=True)]
        self._start = np.empty((len(elements), ends[-1]))
        for slot, part in zip(states, self._parts, strict=True):
            self._start[:, part] = chosen[slot]

    def follow(self, method: Method, steps: int, parts: int = 1) -> np.ndarray:
        """The states over (step, element, value). Each step is taken in so many parts."""
        path, dt = [self._start], self._dt / parts
        for _ in range(steps * parts):
            slopes = [self._slope(path[-1])]
            for weights in (*method.stages, method.weights):
                moved = path[-1] + dt * sum(
                    w * k for w, k in zip(weights, slopes, strict=True) if w
                )
                slopes += [] if weights is method.weights else [self._slope(moved)]
            path.append(moved)
        return np.array(path[::parts])

    def is_moving(self, path: np.ndarray) -> np.ndarray:
        return _norm(path[1] - path[0]) > 0.01 * _norm(path[1])

    def scaled_velocities(self, path: np.ndarray) -> np.ndarray:
        """Each variable at the same size, whatever its unit. One that rests counts for nothing."""
        velocities = np.diff(path, axis=0)
        for part in self._parts:
            speed, level = (_norm(x[..., part]).max(axis=0)[:, None] for x in (velocities, path))
            velocities[..., part] /= np.where(speed > 1e-6 * level, speed, np.inf)
        return np.nan_to_num(velocities, posinf=0, neginf=0)

    def differs(self, method: Method, turn: float) -> bool:
        """Whether a better method gives a visibly other amplitude, where there still is one."""
        steps = int(np.clip(8 * np.pi / turn, 48, _LONGEST_TRIAL))
        better = METHODS["heun" if method.order == 1 and turn < 0.3 else "rk4"]
        paths = self.follow(method, steps), self.follow(better, steps, 1 + int(2 * turn))
        for part in self._parts:
            own, exact = (path[:, 0, part] for path in paths)
            early = _norm(exact[: steps // 2].std(axis=0))
            late = [_norm(path[steps // 2 :].std(axis=0)) for path in (own, exact)]
            is_there = max(late) > max(0.2 * early, 0.01 * _norm(exact).mean())
            if is_there and abs(late[0] - late[1]) > _VISIBLE * max(late):
                return True
        return False

    def _slope(self, state: np.ndarray) -> np.ndarray:
        machine, slope = self._machine, np.empty_like(state)
        machine.values.update(zip(self._states, (state[:, p] for p in self._parts), strict=True))
        machine.run(self._operations)
        for rate, part in zip(self._rates, self._parts, strict=True):
            slope[:, part] = machine.values[rate]
        return slope


def _norm(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(values, values))


def _sustained_turns(velocities: np.ndarray, harmless: float) -> np.ndarray:
    """The angle of a step for each element, or 0 where it is small, dies out or is only chaos."""
    by_element = velocities.transpose(1, 0, 2)
    gram = by_element @ by_element.transpose(0, 2, 1)
    speeds = np.sqrt(np.diagonal(gram, 0, 1, 2))
    cosines = np.diagonal(gram, 1, 1, 2) / (speeds[:, 1:] * speeds[:, :-1])
    turns = np.arccos(np.nan_to_num(cosines, nan=1).clip(-1, 1)).mean(axis=1)
    half = _LOOK_AHEAD // 2
    growth = np.log(speeds[:, half:].max(axis=1) / speeds[:, :half].max(axis=1)) / half
    spread = np.linalg.eigvalsh(gram)
    is_flat = (spread[:, -3] < 0.02 * spread[:, -2]) | (velocities.shape[-1] <= 16)
    lasts = growth > -(turns**2) - 0.02
    return np.where((turns > harmless) & lasts & (is_flat | (turns > 4 * harmless)), turns, 0)


def _has_loop(plan: Plan, states: list[Slot]) -> bool:
    """Whether any state acts back on itself through other units or other states."""
    operations = (*plan.evaluate, *plan.derive)
    acting = {}
    for state in states:
        before = needed(operations, [plan.rates[state]])
        mixing = [op for op in before if not op.is_local]
        through_units = needed(operations, [op.target for op in mixing])
        if any(state in op.reads() for op in through_units):
            return True
        acting[state] = {slot for op in before for slot in op.reads()} & set(states) - {state}
    while sources := [state for state, others in acting.items() if others.isdisjoint(acting)]:
        acting = {state: others for state, others in acting.items() if state not in sources}
    return bool(acting)
