"""The flow over two state variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ratesim.analyses.dynamics.modes import described
from ratesim.analyses.dynamics.search import search
from ratesim.analyses.dynamics.solving import solve
from ratesim.analyses.dynamics.states import one_state
from ratesim.analyses.dynamics.system import Dynamics, check_count
from ratesim.analyses.dynamics.threads import with_one_pool
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim import Network


@with_one_pool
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
        Where to hold other variables. Any that it does not give are at the values where they come
        to rest, at each place in the plane.

    Returns
    -------
    xarray.Dataset
        `dx` and `dy` over (`y`, `x`): derivatives, or in a discrete model the change in one step.
        If no variable is held, also the `fixed_points` within the ranges.
    """
    system = Dynamics(net, inputs, ignore_delays)
    if not isinstance(ranges, Mapping) or len(ranges) != 2:
        raise RatesimError("Give two variables with ranges: {'E.r': (0, 1), 'I.r': (0, 1)}.")
    check_count("resolution", resolution, 2)
    index = []
    for key in ranges:
        place = system.place(key)
        if place.stop - place.start > 1:
            raise RatesimError(f"'{key}' has several units. Choose one, such as '{key}[0]'.")
        index.append(place.start)
    ends = np.array([system.limits(key, pair) for key, pair in ranges.items()])
    x, y = (np.linspace(low, high, resolution) for low, high in ends)
    given = one_state(system, state, np.full(system.size, np.nan))
    others = ~np.isin(np.arange(system.size), index)
    free, held = others & np.isnan(given), others & ~np.isnan(given)
    row = np.tile(np.where(held, given, system.initial), (resolution, 1))
    row[:, index[0]] = x
    flow = np.empty((resolution, resolution, 2))
    for k, height in enumerate(y):
        row[:, index[1]] = height
        row = _at_rest(system, row, free) if free.any() else row
        flow[k] = system.motion(row)[:, index]
    across, up = ranges
    result = xr.Dataset(
        {"dx": (("y", "x"), flow[..., 0]), "dy": (("y", "x"), flow[..., 1])},
        coords={"x": ("x", x, system.unit_attrs(across)), "y": ("y", y, system.unit_attrs(up))},
    )
    if not held.any():
        low, high = np.full((2, system.size), [[-np.inf], [np.inf]])
        low[index], high[index] = ends.T
        result.update(described(system, search(system, low, high, [], None, 0)))
    treated = " or ".join(["held"] * bool(held.any()) + ["at rest"] * bool(free.any()))
    return result.assign_attrs(x=across, y=up, others=treated)


def _at_rest(system: Dynamics, states: np.ndarray, free: np.ndarray) -> np.ndarray:
    states, found = solve(system, states, free)
    for piece in system.pieces(len(states)) if found.all() else ():
        matrices = system.jacobian(states[piece])[:, free][:, :, free]
        found[piece] = (system.rates(np.linalg.eigvals(matrices)).real < 0).all(1)
    if not found.all():
        names = [key for key, place in system.variables.items() if free[place].any()]
        raise RatesimError(
            f"The other variables ({', '.join(names)}) do not come to rest everywhere in this "
            "plane. Say where to hold them with state=, such as a fixed point or "
            f"{{'{names[0]}': 0}}."
        )
    return states
