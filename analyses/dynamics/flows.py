"""The flow between fixed points: phase planes, and the largest Lyapunov exponent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import integrate

from ratesim.analyses.dynamics.equilibria import described, limits, search
from ratesim.analyses.dynamics.system import System
from ratesim.analyses.statistics import mean_interval
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim import Network

BLOCKS = 10
# The distance to the neighbouring trajectory, relative to the size of the state.
SEPARATION = 1e-8
DIVERGED = 1e100


def phase_plane(
    net: Network,
    ranges: Mapping[str, tuple[Any, Any]],
    *,
    inputs: Mapping[str, Any] | None = None,
    state: Any = None,
    resolution: int = 101,
    ignore_delays: bool = False,
) -> xr.Dataset:
    """The flow over two state variables.

    Parameters
    ----------
    ranges
        (low, high) for the horizontal and then the vertical variable, such as
        ``{"E.r": (0, 1), "I.r": (0, 1)}``. "E.r[3]" is one unit of a larger population.
    state
        Where the other variables are held, if there are any. By default at their initial values.

    Returns
    -------
    xarray.Dataset
        `dx` and `dy` over (`y`, `x`): derivatives, or in a discrete model the change in one step.
        With only two state variables, also the `fixed_points` within the ranges.
    """
    system = System(net, inputs, ignore_delays)
    if not isinstance(ranges, Mapping) or len(ranges) != 2:
        raise RatesimError("Give two variables with ranges: {'E.r': (0, 1), 'I.r': (0, 1)}.")
    index = []
    for key in ranges:
        place = system.place(key)
        if place.stop - place.start > 1:
            raise RatesimError(f"'{key}' has several units. Choose one, such as '{key}[0]'.")
        index.append(place.start)
    ends = np.array([limits(system, key, pair) for key, pair in ranges.items()])
    x, y = (np.linspace(low, high, resolution) for low, high in ends)
    row = np.tile(system.state(state), (resolution, 1))
    row[:, index[0]] = x
    flow = np.empty((resolution, resolution, 2))
    for k, height in enumerate(y):
        row[:, index[1]] = height
        flow[k] = system.motion(row)[:, index]
    across, up = ranges
    result = xr.Dataset(
        {"dx": (("y", "x"), flow[..., 0]), "dy": (("y", "x"), flow[..., 1])},
        coords={"x": ("x", x, system.unit_attrs(across)), "y": ("y", y, system.unit_attrs(up))},
    )
    if system.size == 2:
        low, high = ends[np.argsort(index)].T
        result.update(described(system, search(system, low, high, [], None, 0)))
    return result.assign_attrs(x=across, y=up)


def lyapunov_exponent(
    net: Network,
    duration: Any,
    *,
    transient: Any = None,
    inputs: Mapping[str, Any] | None = None,
    state: Any = None,
    rtol: float = 1e-5,
    seed: int = 0,
    ignore_delays: bool = False,
) -> xr.Dataset:
    """The largest Lyapunov exponent of the noise-free dynamics: positive means chaos.

    A small displacement is carried along the trajectory and kept at unit length; the exponent is
    its mean rate of growth. Differential equations are solved by SciPy with adaptive steps, so
    the network's `dt` and method play no part.

    Parameters
    ----------
    duration
        The time to average over.
    transient
        The time to discard before that; a fifth of `duration` by default.
    state
        Where to start; by default the initial state. A start exactly on a fixed point, even an
        unstable one, would never leave it, so it is displaced by about 0.01.
    seed
        Of that displacement.

    Returns
    -------
    xarray.Dataset
        `exponent`, in natural logarithms per unit of time; `blocks`, its value in each tenth of
        the duration; and from those, `sem` and the 95% interval `low` to `high`.
    """
    system = System(net, inputs, ignore_delays)
    length = system.duration(duration, "duration")
    skipped = length / 5 if transient is None else system.duration(transient, "transient")
    if not (length >= BLOCKS * system.dt and skipped >= 0):
        raise RatesimError(f"duration must be at least {BLOCKS} steps, and transient at least 0.")
    direction = np.random.default_rng(seed).normal(size=system.size)
    direction /= np.linalg.norm(direction)
    point = system.state(state)
    # A tiny push leaves any symmetric subspace, but would linger by an unstable fixed point.
    push = 1e-6 if system.motion(point).any() else 0.01 * np.sqrt(system.size)
    point = point + push * (1 + np.abs(point)) * direction
    edges = np.append(0, skipped + np.linspace(0, length, BLOCKS + 1))
    if system.discrete:
        edges = np.rint(edges / system.dt) * system.dt
    growth = []
    for span in np.diff(edges):
        if system.discrete:
            point, direction, grown = _iterate(system, point, direction, round(span / system.dt))
        else:
            point, direction, grown = _integrate(system, point, direction, span, rtol)
        growth.append(grown)
    coords = {"time": ("time", edges[2:], {"units": system.time_unit or "1"})}
    blocks = xr.DataArray(growth[1:] / np.diff(edges)[1:], coords, "time", attrs=system.rate_attrs)
    with np.errstate(invalid="ignore"):
        result = mean_interval(blocks, "time").rename(mean="exponent")
    return result.assign(blocks=blocks)


def _with_neighbour(
    system: System, point: np.ndarray, direction: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The field, and the Jacobian times `direction`, from one call on two nearby states."""
    size = np.linalg.norm(point)
    if not size < DIVERGED:
        raise RatesimError("The trajectory diverges, so it has no Lyapunov exponent.")
    gap = SEPARATION * (1 + size)
    here, near = system(np.stack([point, point + gap * direction]))
    return here, (near - here) / gap


def _iterate(
    system: System, point: np.ndarray, direction: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray, float]:
    grown = 0.0
    for _ in range(steps):
        point, moved = _with_neighbour(system, point, direction)
        stretch = np.linalg.norm(moved)
        # A silent relu forgets every displacement at once.
        grown += np.log(stretch) if stretch else -np.inf
        direction = moved / stretch if stretch else direction
    return point, direction, grown


def _integrate(
    system: System, point: np.ndarray, direction: np.ndarray, span: float, rtol: float
) -> tuple[np.ndarray, np.ndarray, float]:
    size = system.size

    def derivative(_: float, joined: np.ndarray) -> np.ndarray:
        # The length drifts with the solver's error, and must not change how fast it turns.
        length = np.linalg.norm(joined[size:-1])
        along = joined[size:-1] / length
        velocity, moved = _with_neighbour(system, joined[:size], along)
        rate = along @ moved
        return np.concatenate([velocity, length * (moved - rate * along), [rate]])

    start = np.concatenate([point, direction / np.linalg.norm(direction), [0.0]])
    tolerances = np.concatenate([np.full(size, rtol * 1e-4), np.full(size + 1, rtol)])
    solver = integrate.RK45(derivative, 0, start, span, rtol=rtol, atol=tolerances)
    while solver.status == "running":
        solver.step()
    if solver.status == "failed":
        raise RatesimError("The trajectory diverges or jumps, so it has no Lyapunov exponent.")
    return solver.y[:size], solver.y[size:-1], solver.y[-1]
