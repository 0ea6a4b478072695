"""Slow points: local minima of the speed, which organise what a trained network does."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ratesim.analyses.dynamics.descent import Speed, descend
from ratesim.analyses.dynamics.modes import described
from ratesim.analyses.dynamics.search import BLURRED, distinct
from ratesim.analyses.dynamics.solving import solve, verified
from ratesim.analyses.dynamics.states import many_states
from ratesim.analyses.dynamics.system import Dynamics, check_count
from ratesim.analyses.dynamics.threads import with_one_pool

if TYPE_CHECKING:
    from ratesim import Network

CANDIDATES = 20_000


@with_one_pool
def slow_points(
    net: Network,
    states: Any,
    *,
    inputs: Mapping[str, Any] | None = None,
    samples: int = 128,
    seed: int = 0,
    ignore_delays: bool = False,
) -> xr.Dataset:
    """Local minima of the speed, found by descending from states that the network visits.

    Parameters
    ----------
    states
        A recording or a part of one, the outputs of a torch module, a mapping by name, or an array
        or tensor of (..., state). Every time and batch element counts.
    inputs
        Constant inputs, as for `Network.run`. Those of the recording play no part.
    samples
        The most states to start from. They are chosen to lie far apart.

    Returns
    -------
    xarray.Dataset
        Over `point`, slowest first: `speed`, the length of d(state)/dt or of a step's change over
        dt; `fixed`, whether it is a true fixed point; and the variables of `stability`.
    """
    system = Dynamics(net, inputs, ignore_delays)
    check_count("samples", samples, 1)
    rng = np.random.default_rng(seed)
    starts = _far_apart(system, many_states(system, states), samples, rng)
    # A start that lies exactly on a maximum would stay there.
    starts = starts + 1e-5 * system.scales.size * rng.normal(size=starts.shape)
    speed = Speed(system)
    points, unfinished = descend(speed, starts)
    if unfinished:
        warnings.warn(f"{unfinished} descents reached no minimum, and are left out.", stacklevel=3)

    def near(states: np.ndarray) -> np.ndarray:
        return (np.abs(states - points) <= BLURRED * system.reach(points)).all(1)

    solved, fixed = solve(system, points)
    fixed &= near(solved)
    is_true = np.ones(len(points), bool)
    solved[fixed], is_true[fixed] = verified(system, solved[fixed])
    # A speed that falls for ever behind a closing gate has no minimum.
    is_made_by_gate = Speed(system.unsaturated())(points) > 1.1 * speed(points)
    kept = np.where(fixed, is_true & near(solved), ~is_made_by_gate)
    points, fixed = np.where(fixed[:, None], solved, points)[kept], fixed[kept]
    order = np.argsort(speed(points), kind="stable")
    order = order[distinct(system, points[order], points[:0], BLURRED)]
    return described(system, points[order], fixed=fixed[order]).assign(
        speed=("point", speed(points[order]), speed.attrs), fixed=("point", fixed[order])
    )


def _far_apart(
    system: Dynamics, states: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """A network spends its time at attractors, so a random choice would miss the saddles."""
    if len(states) <= count:
        return states
    states = states[rng.permutation(len(states))[: max(CANDIDATES, count)]]
    places = (states - states.mean(0)) / system.by_variable(states.std(0)).clip(1e-300)
    squares = np.einsum("ij,ij->i", places, places)
    nearest, chosen = np.full(len(states), np.inf), [0]
    while len(chosen) < count:
        last = chosen[-1]
        nearest = np.minimum(nearest, squares + squares[last] - 2 * places @ places[last])
        chosen.append(int(nearest.argmax()))
    return states[np.unique(chosen)]
