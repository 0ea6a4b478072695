"""The BOLD signal of fMRI, from any variable of a population."""

from typing import Any

import ratesim as rs
from ratesim import second

BALLOON = """
    ds/dt = (gain * activity - gamma * (f - 1)) / second**2 - kappa * s : Hz
    df/dt = s : 1
    dv/dt = (f - outflow) / tau : 1
    dq/dt = (f * extraction / rho - outflow * q / v) / tau : 1
    outflow = exp(log(v) / alpha) : 1
    extraction = 1 - exp(log(1 - rho) / f) : 1
    bold = V0 * (7 * rho * (1 - q) + 2 * (1 - q / v) + (2 * rho - 0.2) * (1 - v)) : 1
"""


def bold(
    population: rs.Population, variable: str, *, gain: Any = None, name: str = "bold"
) -> list[rs.Population]:
    """The Balloon-Windkessel model, as objects to add to a network whose time has a unit.

    It acts on nothing, so the rest of the network does what it did under the same `method`.

    Parameters
    ----------
    population, variable
        The activity that dilates the vessels.
    gain
        Makes the activity a plain number. By default it is 1 over the variable's unit.

    Returns
    -------
    One population with the same units, at rest. ``bold`` is the signal's relative change, and its
    states are the dilating signal ``s``, inflow ``f``, volume ``v`` and deoxyhaemoglobin ``q``.
    """
    if not isinstance(population, rs.Population):
        raise rs.RatesimError(f"bold takes a Population, such as net['E'], not {population!r}.")
    activity, unit = rs.link(population, variable), getattr(population.get(variable), "units", 1)
    params = {"activity": activity, "gain": 1 / unit if gain is None else gain}
    params |= {"kappa": 0.65 / second, "gamma": 0.41, "tau": 0.98 * second}
    params |= {"alpha": 0.32, "rho": 0.34, "V0": 0.02}
    vessels = rs.Population(
        population.shape, BALLOON, name=name, params=params, dims=population.dims,
        coords=population.coords, bounds={"f": (1e-6, None)},
    )  # fmt: skip
    vessels.f = vessels.v = vessels.q = 1
    return [vessels]
