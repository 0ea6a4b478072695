"""The size of each state variable, found from how the dynamics answer to it.

A current of 2 nA is 2e-9 if it is declared in amp, and may start at 0. So neither 1 nor the initial
value will do. Each variable is displaced over many decades, to see where the answer bends.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from ratesim.analyses.dynamics.system import System

DISTANCES = np.logspace(-20, 15, 71) * 1.0123  # off the round numbers at which kinks lie
NUDGES = (1e-4, -np.pi * 1e-6)
MOST_PROBED_ALONE = 32
BEND = 0.1  # a change in the power with which the answer grows


class Scales(NamedTuple):
    """For each component: its size, and the range of distances over which its effect bends."""

    size: np.ndarray
    fine: np.ndarray
    coarse: np.ndarray


def find_scales(system: System) -> Scales:
    """Units are probed one by one in a small network, and else each variable's all at once."""
    groups = list(system.variables.values())
    if system.size <= MOST_PROBED_ALONE:
        groups = [slice(k, k + 1) for k in range(system.size)]
    rng = np.random.default_rng(0)
    pattern = rng.uniform(0.5, 1, system.size)
    size, fine, coarse = np.zeros((3, system.size))
    base = system.initial
    # A variable that enters linearly gets its size from the others, once they have been displaced.
    for _ in range(3):
        for group in (group for group in groups if not fine[group].any()):
            fine[group], coarse[group], rest = _probe(system, base, group, pattern)
            found = max(fine[group].max(), rest, np.abs(system.initial[group]).max())
            size[group] = np.maximum(size[group], found)
        if fine.all():
            break
        if not size.any():  # as with a product of two variables that both start at 0
            size[:] = _probe(system, base, slice(None), pattern)[0]
        base = system.initial + 0.3 * size * pattern
    size[size == 0] = size.max() or 1
    return Scales(size, np.where(fine > 0, fine, size), np.maximum(coarse, size))


def _probe(
    system: System, base: np.ndarray, group: slice, pattern: np.ndarray
) -> tuple[float, float, float]:
    """The first and last bend, and how far the group is from its own rest. 0 where there is none."""
    direction = np.zeros(system.size)
    direction[group] = pattern[group]
    steps = np.multiply.outer(np.outer(1 + np.array([0, *NUDGES]), [1, -1]), DISTANCES)
    with np.errstate(all="ignore"):
        resting = system.motion(base)
        answer, *nudged = system.motion(base + steps[..., None] * direction) - resting
        power, again = (
            np.log(a / answer) / np.log1p(n) for a, n in zip(nudged, NUDGES, strict=True)
        )
        # Rounding makes steps, whose slopes disagree between two nudges or are 0.
        power[~(np.abs(power - again) < 0.01 * np.abs(power))] = np.nan
        changes = np.abs(np.diff(power, axis=1)) > BEND
        # Past a threshold, or short of a ceiling, the power is known on one side only.
        known, moved = np.isfinite(power), np.abs(np.diff(answer, axis=1))
        changes |= known[:, :-1] & ~known[:, 1:] & (moved < 10 * np.abs(answer[:, :-1]))
        changes |= known[:, 1:] & (answer[:, :-1] == 0)
        undone = np.abs(answer[..., group]).max(axis=(0, 2)) >= np.abs(resting[group]).max()
    bends = DISTANCES[1:][changes.any(axis=(0, 2))]
    rest = DISTANCES[undone.argmax()] if undone.any() and not undone[0] else 0.0
    return (bends[0], bends[bends < 300 * bends[0]][-1], rest) if bends.size else (0.0, 0.0, rest)
