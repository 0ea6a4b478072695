"""The largest Lyapunov exponent."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import integrate

from ratesim.analyses.dynamics.modes import VISIBLE
from ratesim.analyses.dynamics.states import one_state
from ratesim.analyses.dynamics.system import Dynamics
from ratesim.analyses.dynamics.threads import with_one_pool
from ratesim.analyses.statistics import mean_interval
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim import Network

BLOCKS = 10
# The distance to the neighbouring trajectory, relative to the size of the state.
SEPARATION = 1e-8
DIVERGED = 1e100

# From a state, a direction and a number of steps, to both after them and the logarithm of growth.
Stretching = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray, float]]


@with_one_pool
def lyapunov_exponent(
    net: Network,
    duration: Any,
    *,
    transient: Any = None,
    inputs: Mapping[str, Any] | None = None,
    state: Any = None,
    rtol: float | None = None,
    seed: int = 0,
    ignore_delays: bool = False,
) -> xr.Dataset:
    """The largest Lyapunov exponent of the noise-free dynamics: positive means chaos.

    A small displacement is carried along the trajectory and kept at unit length; the exponent is
    its mean rate of growth. The steps are those of `run`, with the network's `dt` and method.

    Parameters
    ----------
    duration
        The time to average over.
    transient
        The time to discard before that; a fifth of `duration` by default.
    state
        Where to start; by default the initial state. A start exactly on a fixed point, even an
        unstable one, would never leave it, so it is displaced by about 1% of its size.
    rtol
        Solve the differential equations themselves, with SciPy's adaptive steps and this tolerance.
        The result then has `run_exponent` too, and `step_matters` if the two disagree.
    seed
        Of that displacement.

    Returns
    -------
    xarray.Dataset
        `exponent`, in natural logarithms per unit of time; `blocks`, its value in each tenth of
        the duration; and from those, `sem` and the 95% interval `low` to `high`.
    """
    system = Dynamics(net, inputs, ignore_delays)
    length = system.duration(duration, "duration")
    skipped = length / 5 if transient is None else system.duration(transient, "transient")
    if not (length >= BLOCKS * system.dt and skipped >= 0):
        raise RatesimError(f"duration must be at least {BLOCKS} steps, and transient at least 0.")
    if rtol is not None and not 0 < rtol < 1:
        raise RatesimError(f"rtol must lie between 0 and 1, not {rtol}.")
    sizes, point = system.scales.size, one_state(system, state)
    direction = np.random.default_rng(seed).normal(size=system.size)
    direction /= np.linalg.norm(direction)
    # A tiny push leaves any symmetric subspace, but would linger by an unstable fixed point.
    push = 1e-6 if system.motion(point).any() else 0.01 * np.sqrt(system.size)
    point = point + push * system.reach(point) * direction
    edges = np.rint(np.append(0, skipped + np.linspace(0, length, BLOCKS + 1)) / system.dt)
    measured = partial(_measured, system, point, direction, edges.astype(int))
    result = run = measured(system.field.stretching(sizes))
    if rtol is not None and not system.discrete:
        result = measured(partial(_integrate, system, rtol))
    if result is None:
        raise RatesimError(
            "The trajectory diverges, so it has no Lyapunov exponent. If the equations should stay "
            "bounded, use a smaller dt."
        )
    if rtol is None:
        return result
    exponent = np.nan if run is None else run.exponent.item()
    allowed = VISIBLE * abs(result.exponent) + (result.high - result.exponent)
    allowed += 0 if run is None else run.high - run.exponent
    matters = result is not run and not abs(exponent - result.exponent) <= allowed
    if matters:
        warnings.warn(
            f"This is the exponent of the equations, but with dt = {net.dt} a run "
            + ("diverges." if run is None else f"has {exponent:.3g}. Leave out rtol for that."),
            stacklevel=3,
        )
    return result.assign(run_exponent=((), exponent, system.rate_attrs), step_matters=matters)


def _measured(
    system: Dynamics, point: np.ndarray, seed: np.ndarray, edges: np.ndarray, stretching: Stretching
) -> xr.Dataset | None:
    """None if the trajectory diverges."""
    direction, growth = seed, []
    for steps in np.diff(edges):
        # Rounding can wipe out a mode for good, and a silent relu the whole displacement.
        point, direction, grown = stretching(point, direction + 1e-6 * seed, int(steps))
        if np.isnan(grown) or not (np.abs(point) < DIVERGED).all():
            return None
        growth.append(grown)
    times = system.dt * edges
    coords = {"time": ("time", times[2:], {"units": system.time_unit or "1"})}
    blocks = xr.DataArray(growth[1:] / np.diff(times)[1:], coords, "time", attrs=system.rate_attrs)
    with np.errstate(invalid="ignore"):
        result = mean_interval(blocks, "time").rename(mean="exponent")
    return result.assign(blocks=blocks)


def _integrate(
    system: Dynamics, rtol: float, point: np.ndarray, direction: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """The `Stretching` of the equations themselves."""
    count, sizes = system.size, system.scales.size

    def derivative(_: float, joined: np.ndarray) -> np.ndarray:
        # The length drifts with the solver's error, and must not change how fast it turns.
        state, length = joined[:count], np.linalg.norm(joined[count:-1])
        along, gap = joined[count:-1] / length, SEPARATION * (1 + np.linalg.norm(state / sizes))
        velocity, near = system(np.stack([state, state + gap * sizes * along]))
        moved = (near - velocity) / (gap * sizes)
        rate = along @ moved
        return np.concatenate([velocity, length * (moved - rate * along), [rate]])

    start = np.concatenate([point, direction / np.linalg.norm(direction), [0.0]])
    tolerances = rtol * np.concatenate([1e-4 * sizes, np.ones(count + 1)])
    with np.errstate(all="ignore"):
        solver = integrate.RK45(derivative, 0, start, steps * system.dt, rtol=rtol, atol=tolerances)
        while solver.status == "running" and np.abs(solver.y[:count]).max() < DIVERGED:
            solver.step()
    grown = solver.y[-1] if solver.status == "finished" else np.nan
    return solver.y[:count], solver.y[count:-1], grown
