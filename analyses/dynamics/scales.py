"""The size of each state variable, found from how the dynamics answer to it.

A current of 2 nA is 2e-9 if it is declared in amp, and may start at 0. So neither 1 nor the initial
value will do. Each variable is displaced over many decades, to see where the answer bends.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from ratesim.analyses.dynamics.system import Dynamics

DISTANCES = np.logspace(-20, 15, 71) * 1.0123  # off the round numbers at which kinks lie
NUDGE = 1e-5
MOST_PROBED_ALONE = 32
BEND = 0.1  # a change in the power with which the answer grows


class Scales(NamedTuple):
    """For each component: its size, and the range of distances over which its effect bends."""

    size: np.ndarray
    fine: np.ndarray
    coarse: np.ndarray


def find_scales(system: Dynamics) -> Scales:
    """Units are probed one by one in a small network, and else each variable's all at once."""
    places = [slice(k, k + 1) for k in range(system.size)]
    places = list(system.variables.values()) if system.size > MOST_PROBED_ALONE else places
    groups = np.zeros((len(places), system.size), bool)
    for group, place in zip(groups, places, strict=True):
        group[place] = True
    pattern = np.random.default_rng(0).uniform(0.5, 1, system.size)
    fine, coarse, rest, *_ = _probe(system, system.initial, groups * pattern)
    least = np.maximum(rest, np.abs(groups * system.initial).max(1))
    size, linear = np.maximum(fine, least), fine == 0
    if not size.any():  # as with a product of two variables that both start at 0
        size[:] = _probe(system, system.initial, pattern[None])[0]
    # What shows no bend is measured against the others, once they have been displaced.
    earlier = np.zeros_like(size)
    for _ in range(3):
        if not linear.any() or np.array_equal(size, earlier):  # a probe would find the same again
            break
        earlier = size.copy()
        base = system.initial + 0.3 * (size @ groups) * pattern
        first, last, rest, nearest, farthest = _probe(system, base, groups[linear] * pattern)
        fine[linear] = np.where(first > 0, first, nearest)
        coarse[linear] = np.max([coarse[linear], last, farthest], axis=0)
        size[linear] = np.maximum(
            least[linear], np.where(first > 0, first, rest.clip(0, 100 * nearest))
        )
        linear[linear] = first == 0
    size[size == 0] = size.max() or 1
    fine, coarse = np.where(fine > 0, fine, size), np.maximum(coarse, size)
    return Scales(size @ groups, fine @ groups, coarse @ groups)


def _probe(system: Dynamics, base: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Five distances along each direction, or 0 where there is none.

    They are those of the first and the last bend, that which undoes its own motion, and the nearest
    and farthest that undo any one component's.
    """
    # Over direction, sign, distance and component.
    steps = directions[:, None, None] * np.outer([1, -1], DISTANCES)[..., None]
    with np.errstate(all="ignore"):
        resting = system.motion(base)
        motion, slope = system.motion_along(base + steps, steps)
        answer, nudged = motion - resting, system.motion(base + (1 + NUDGE) * steps) - motion
        # Rounding makes false bends, but where it does, the derivative disagrees with a nudge.
        is_real = (np.abs(nudged / NUDGE - slope) < 0.01 * np.abs(slope)) & (abs(slope) > 1e-200)
        power = np.where(slope == 0, 0, np.where(is_real, slope / answer, np.nan))
        bends = (np.abs(np.diff(power, axis=2)) > BEND).max(axis=(1, 3))
        own, answer = directions != 0, np.abs(answer).max(1)
        own_rest = _first(
            np.where(own[:, None], answer, 0).max(2)
            >= np.where(own, abs(resting), 0).max(1)[:, None]
        )
        rests = _first(answer >= np.abs(resting))
    found = np.zeros((5, len(directions)))
    found[2] = own_rest
    for k, undone in enumerate(rests):
        if (places := DISTANCES[1:][bends[k]]).size:
            found[:2, k] = places[0], places[places < 1e8 * places[0]][-1]
        if undone.any():
            found[3:, k] = undone[undone > 0].min(), undone.max()
    return found


def _first(reached: np.ndarray) -> np.ndarray:
    """The distance, along the second axis, at which it turns true."""
    return np.where(reached.any(1) & ~reached[:, 0], DISTANCES[reached.argmax(1)], 0)
