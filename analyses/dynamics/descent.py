"""Minimise the speed from a batch of starts."""

from __future__ import annotations

import numpy as np

from ratesim.analyses.dynamics.search import distinct
from ratesim.analyses.dynamics.solving import damped_step, solved
from ratesim.analyses.dynamics.system import Dynamics

RUNAWAY = 1e3
APPROACH = 40  # damped steps
EVALUATIONS = 4000
SETTLED = 1e-10  # a step, relative to each variable's size
LONGEST_STEP = 0.5  # so that a descent stays in its own valley


class Speed:
    """The length of the motion. Variables of different units count relative to their sizes."""

    def __init__(self, system: Dynamics) -> None:
        self.system, self.size = system, system.by_variable(system.scales.size)
        units = {system.unit_attrs(key)["units"] for key in system.variables}
        self.weights = np.full(system.size, 1 / system.dt if system.discrete else 1.0)
        self.attrs = system.rate_attrs
        if len(units) > 1:
            self.weights /= self.size
        elif (unit := units.pop()) != "1":
            self.attrs = {"units": f"{unit}/{system.time_unit}" if system.time_unit else unit}

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """At each state."""
        return np.linalg.norm(self.errors(states), axis=1)

    def errors(self, states: np.ndarray) -> np.ndarray:
        """What the speed is the length of."""
        return self.system.motion(states) * self.weights

    def slopes(self, states: np.ndarray) -> np.ndarray:
        """The Jacobian of `errors` by the state over its size."""
        return self.system.motion_jacobian(states) * np.outer(self.weights, self.size)

    def energy(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Half the squared speed, and its gradient by the state over its size."""
        import torch

        with torch.enable_grad():
            at = torch.tensor(states, requires_grad=True)
            motion = self.system.field(at) - at * self.system.discrete
            energy = (motion * torch.tensor(self.weights)).square().sum(1) / 2
            (gradient,) = torch.autograd.grad(energy.sum(), at)
        return energy.detach().numpy(), gradient.numpy() * self.size


def descend(speed: Speed, starts: np.ndarray) -> tuple[np.ndarray, int]:
    """The minima, and how many descents were still under way. Those that run away are dropped."""
    system, states = speed.system, starts[np.isfinite(speed(starts))]
    bound = RUNAWAY * (system.scales.coarse + np.abs(states).max(0, initial=0))
    with np.errstate(all="ignore"):
        for piece in system.pieces(len(states)):
            _approach(speed, states[piece])
        states = states[distinct(system, states, states[:0], 1e-6)]
        done = np.zeros(len(states), bool)
        at_once = min(1 + 2**23 // system.size**2, system.field.batch_limit)
        for first in range(0, len(states), at_once):
            piece = slice(first, first + at_once)
            done[piece] = _finish(speed, states[piece], bound)
    stayed = (np.abs(states) < bound).all(1)
    return states[done & stayed], int((stayed & ~done).sum())


def _approach(speed: Speed, states: np.ndarray) -> None:
    """In place. Gauss-Newton steps reach a fixed point fast, but only the region of a slow one."""
    errors, damping = speed.errors(states), np.full(len(states), 0.1)
    active = np.arange(len(states))
    for _ in range(APPROACH):
        slopes = speed.slopes(states[active])
        typical = np.einsum("bij,bij->b", slopes, slopes) / speed.system.size
        step = np.nan_to_num(damped_step(slopes, errors[active], damping[active] * typical))
        trial = states[active] + _shortened(step) * speed.size
        then = speed.errors(trial)
        better = np.square(then).sum(1) < np.square(errors[active]).sum(1)
        states[active[better]], errors[active[better]] = trial[better], then[better]
        damping[active] = (damping[active] * np.where(better, 0.2, 5)).clip(1e-14)
        if not (active := active[np.abs(step).max(1) > SETTLED]).size:
            break


def _finish(speed: Speed, states: np.ndarray, bound: np.ndarray) -> np.ndarray:
    """In place, by BFGS with a weak Wolfe search, which also follows a relu's crease."""
    count, size = states.shape
    slopes, identity = speed.slopes(states), np.broadcast_to(np.eye(size), (count, size, size))
    normal = slopes.mT @ slopes
    energy, gradient = speed.energy(states)
    floor = 1e-12 * np.einsum("bii->b", normal) + energy + 1e-300
    inverse = solved(normal + floor[:, None, None] * identity, identity)
    direction = _shortened(-np.einsum("bij,bj->bi", inverse, gradient))
    low, length, high = np.zeros(count), np.ones(count), np.full(count, np.inf)
    active, mark = np.arange(count), energy.copy()
    for evaluation in range(1, EVALUATIONS + 1):
        span = (np.minimum(high, 2 * length) - low)[active] * np.abs(direction[active]).max(1)
        active = active[(span > SETTLED) & (np.abs(states[active]) < bound).all(1)]
        if evaluation % 200 == 0:
            active, mark = active[energy[active] < (1 - 1e-7) * mark[active]], energy.copy()
        if not active.size:
            break
        step = length[active, None] * direction[active]
        then, turned = speed.energy(states[active] + step * speed.size)
        slope = (gradient[active] * step).sum(1)
        is_lower = then < energy[active] + 1e-4 * slope
        is_flatter = (turned * step).sum(1) > 0.9 * slope
        taken = is_lower & (is_flatter | (np.abs(step).max(1) >= LONGEST_STEP))
        high[active[~is_lower]], low[active[is_lower]] = (
            length[active[which]] for which in (~is_lower, is_lower)
        )
        length = np.where(high < np.inf, (low + high) / 2, 2 * low)
        moved, step, change = active[taken], step[taken], (turned - gradient[active])[taken]
        states[moved] += step * speed.size
        energy[moved], gradient[moved] = then[taken], turned[taken]
        inverse[moved] = updated = _updated(inverse[moved], step, change)
        direction[moved] = _shortened(-(updated @ gradient[moved, :, None])[..., 0])
        low[moved], length[moved], high[moved] = 0, 1, np.inf
    return ~np.isin(np.arange(count), active)


def _updated(inverse: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """BFGS's inverse Hessian, after a step that changed the gradient by `change`."""
    curvature = (step * change).sum(1, keepdims=True)
    step = np.where(curvature > 0, step / curvature, 0)
    mapped = (inverse @ change[..., None])[..., 0]
    other = (curvature + (change * mapped).sum(1, keepdims=True)) / 2 * step - mapped
    inverse += np.stack([step, other], 2) @ np.stack([other, step], 1)
    return inverse


def _shortened(steps: np.ndarray) -> np.ndarray:
    return steps / np.maximum(1, np.abs(steps).max(1, keepdims=True, initial=0) / LONGEST_STEP)
