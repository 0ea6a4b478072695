"""Choose starts for the solver, until new ones find nothing new."""

from __future__ import annotations

import warnings

import numpy as np
from scipy.spatial.distance import cdist

from ratesim.analyses.dynamics.solving import fixed_from, isolated, solve, verified
from ratesim.analyses.dynamics.system import Dynamics
from ratesim.errors import RatesimError

# The distance between distinct points, relative to each variable's size. That of a point which is
# not isolated is larger, as rounding blurs it.
DISTINCT = 1e-7
BLURRED = 1e-3
RELAXATION = 100  # steps


def search(
    system: Dynamics,
    low: np.ndarray,
    high: np.ndarray,
    guesses: list[np.ndarray],
    samples: int | None,
    seed: int,
) -> np.ndarray:
    """The distinct fixed points found between `low` and `high`."""
    rng, found = np.random.default_rng(seed), _Found(system, low, high)
    # A start costs more in a larger network.
    first = int(np.clip(3200 // system.size, 4, 256))
    most = int(np.clip(2**17 / system.size**1.3, 16, 2**15)) if samples is None else samples
    used = min(first, most)
    # From a symmetric initial state the dynamics may lead only to saddles.
    origins = np.vstack([system.initial, _random_starts(system, low, high, 2, rng)])
    random = _random_starts(system, low, high, used, rng)
    led_to = relaxed(system, np.vstack([origins, random[: used // 3]]), RELAXATION)
    found.add(np.vstack([system.initial, *guesses, led_to, random[used // 3 :]]))
    while used < most:
        count = min(used, most - used)
        mixed = _mixtures(system, found.states, count // 2, rng)
        starts = np.vstack([mixed, _random_starts(system, low, high, count - len(mixed), rng)])
        led = np.flatnonzero(rng.random(count) < 0.25)[:first]
        starts[led] = relaxed(system, starts[led], RELAXATION)
        is_growing, used = found.add(starts), used + count
        if samples is None and not is_growing:
            break
        if samples is None and used == most:
            warnings.warn(
                f"After {used} starts the search was still finding new fixed points, so there are "
                "probably more. Narrow it with bounds=, or give more samples=.",
                stacklevel=4,
            )
    return in_order(system, found.states)


def reached_from(system: Dynamics, state: np.ndarray) -> np.ndarray:
    """The fixed point that the dynamics lead to from `state`, or else one near it."""
    points, found = fixed_from(
        system, np.vstack([relaxed(system, state[None], 4 * RELAXATION), state])
    )
    if found.any():
        return points[found][0]
    anywhere = np.full(system.size, np.inf)
    points = search(system, -anywhere, anywhere, [], 32, 0)
    if not len(points):
        raise RatesimError("No fixed point was found from this state. Give one from fixed_points.")
    return points[np.linalg.norm((points - state) / system.scales.size, axis=1).argmin()]


def relaxed(system: Dynamics, states: np.ndarray, steps: int) -> np.ndarray:
    """Where the dynamics lead after a while, which is a good guess at a stable fixed point."""
    with np.errstate(all="ignore"):
        if system.discrete:
            for _ in range(2 * steps):
                states = system(states)
            return states
        # Heun's method, with a step for each state: one step for all would follow the worst.
        states, step = states.copy(), np.full((len(states), 1), system.dt)
        for _ in range(steps):
            first = step * system(states)
            second = step * system(states + first)
            reach = 0.01 * system.scales.size + np.abs(states) + np.abs(first)
            error = np.nan_to_num(np.abs((second - first) / reach).max(1), nan=1e9) / 0.02
            states[error < 1] += ((first + second) / 2)[error < 1]
            step *= np.clip(0.8 / np.sqrt(error), 0.1, 3)[:, None]
        return states


def distinct(system: Dynamics, states: np.ndarray, known: np.ndarray, radius: float) -> np.ndarray:
    """The indices of those states that lie near no known one, and no earlier one."""
    places, taken = (np.arcsinh(x / system.scales.size) for x in (states, known))
    left, kept = np.arange(len(states)), []
    for first in range(0, len(taken), 256):
        left = left[cdist(places[left], taken[first : first + 256], "chebyshev").min(1) > radius]
    while left.size:
        kept.append(left[0])
        left = left[np.abs(places[left] - places[left[0]]).max(1) > radius]
    return np.array(kept, int)


def in_order(system: Dynamics, states: np.ndarray) -> np.ndarray:
    """By their mean, and then by each component."""
    keys = (states / system.scales.size.max()).round(8)
    return states[np.lexsort((*keys.T[::-1], keys.mean(1).round(7)))]


class _Found:
    def __init__(self, system: Dynamics, low: np.ndarray, high: np.ndarray) -> None:
        self._system, self._low, self._high = system, low, high
        self.states = np.empty((0, system.size))

    def add(self, starts: np.ndarray) -> bool:
        """Whether they lead to a new isolated point. On a continuum, every start finds another."""
        system = self._system
        states, found = solve(system, starts)
        states, found = verified(system, self._new(states[found], DISTINCT))
        states = self._new(states[found], DISTINCT)
        alone = isolated(system, states)
        self.states = np.vstack([self.states, states[alone]])
        self.states = np.vstack([self.states, self._new(states[~alone], BLURRED)])
        return bool(alone.any())

    def _new(self, states: np.ndarray, radius: float) -> np.ndarray:
        slack = DISTINCT * self._system.reach(states)
        states = states[((states >= self._low - slack) & (states <= self._high + slack)).all(1)]
        return states[distinct(self._system, states, self.states, radius)]


def _random_starts(
    system: Dynamics, low: np.ndarray, high: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    shape, (_, fine, coarse) = (count, system.size), system.scales
    kind = np.arange(count)[:, None]
    # Rates are mostly positive, so every other start is.
    signed = rng.uniform(np.where(kind % 2, -1, 0), 1, shape)
    decade = np.where(kind % 8 < 6, rng.random((count, 1)) ** 2, rng.random(shape))
    starts = signed * fine / 2 * (10 * coarse / fine) ** decade + system.initial * (kind % 3 > 0)
    redrawn = np.isfinite(low) & ((kind % 4 < 2) | (starts < low) | (starts > high))
    starts[redrawn] = rng.uniform(*(np.broadcast_to(end, shape)[redrawn] for end in (low, high)))
    return starts


def _mixtures(
    system: Dynamics, points: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Parts of a network combine their states, and between two attractors lies a saddle."""
    if len(points) < 2 or not count:
        return points[:0]
    pairs = rng.integers(len(points), size=count)
    near, far = points[pairs], points[pairs - rng.integers(1, len(points), size=count)]
    crossed = np.where(rng.random(near.shape) < 0.5, near, far)
    half = count // 2
    far = np.where(np.arange(count)[:, None] % 2, far, crossed)[:half]
    near, along = near[:half], (far - near[:half]) / system.scales.size**2
    # Bisect for where the motion turns from one end to the other, however narrow that place is.
    for halving in range(16):
        middle = near + (far - near) * (0.5 if halving else rng.uniform(0.1, 0.9, (half, 1)))
        onwards = (system.motion(middle) * along).sum(1, keepdims=True) > 0
        near, far = np.where(onwards, near, middle), np.where(onwards, middle, far)
    return np.vstack([near, crossed[half:]])
