"""Circuits of excitatory and inhibitory cell types.

As in most papers, every weight is positive and the equations subtract the inhibitory input.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

import ratesim as rs
from ratesim import Hz, ms

SIGMOID_CELL = """
    dr/dt = (-r + sigmoid(I_e - I_i + drive)) / tau : 1
    I_e : 1
    I_i : 1
    drive : 1
"""
LINEAR_CELL = """
    dr/dt = (-r + relu(I_e - I_i + drive)) / tau : Hz
    I_e : Hz
    I_i : Hz
    drive : Hz
"""
POWER_CELL = """
    dr/dt = (-r + k * relu(I_e - I_i + drive)**n) / tau : 1
    I_e : 1
    I_i : 1
    drive : 1
"""
CELL_TYPE_WEIGHTS = {
    ("E", "E"): 0.8, ("E", "PV"): 1.0, ("E", "SOM"): 0.8, ("E", "VIP"): 0.5,
    ("PV", "E"): 1.0, ("PV", "PV"): 1.0,
    ("SOM", "E"): 1.0, ("SOM", "PV"): 0.5, ("SOM", "VIP"): 0.4,
    ("VIP", "SOM"): 0.6,
}  # fmt: skip


def wilson_cowan(
    drive: float = -2.0, *, w_ee: float = 12.0, w_ei: float = 10.0, w_ie: float = 12.0
) -> rs.Network:
    """A Wilson-Cowan pair, which rests under a weak drive and oscillates under a stronger one.

    Parameters
    ----------
    drive
        The external input to E. That to I is -4.
    w_ee, w_ei, w_ie
        Positive weights, named target first: `w_ei` is from I to E.

    Returns
    -------
    The populations ``E`` and ``I``, of one unit each, whose ``r`` lies between 0 and 1.
    """
    cells = _cell_types(SIGMOID_CELL, {"E": 10 * ms, "I": 10 * ms})
    cells["E"].drive, cells["I"].drive = drive, -4.0
    weights = {("E", "E"): w_ee, ("I", "E"): w_ei, ("E", "I"): w_ie}
    return rs.Network(*cells.values(), *_wire(cells, weights), dt=0.1 * ms, method="rk4")


def inhibition_stabilized(
    *, w_ee: float = 2.0, w_ei: float = 2.0, w_ie: float = 2.5, w_ii: float = 1.0
) -> rs.Network:
    """A threshold-linear pair. With ``w_ee > 1``, more drive to I lowers I's own rate.

    Parameters
    ----------
    w_ee, w_ei, w_ie, w_ii
        Positive weights, named target first: `w_ei` is from I to E.

    Returns
    -------
    The populations ``E`` and ``I``, of one unit each, with ``r`` and ``drive`` in Hz.
    """
    cells = _cell_types(LINEAR_CELL, {"E": 20 * ms, "I": 10 * ms})
    cells["E"].drive, cells["I"].drive = 20 * Hz, 10 * Hz
    weights = {("E", "E"): w_ee, ("I", "E"): w_ei, ("E", "I"): w_ie, ("I", "I"): w_ii}
    return rs.Network(*cells.values(), *_wire(cells, weights, "Hz"), dt=0.1 * ms)


def supralinear(units: int = 60, *, k: float = 0.04, n: float = 2.0) -> rs.Network:
    """A stabilised supralinear network on a ring of orientations.

    Responses to two weak stimuli add to more than their sum, and to two strong ones to less.

    Parameters
    ----------
    units
        Of each type. Their coordinate ``orientation`` runs from 0 to 180 degrees.
    k, n
        The factor and the exponent of the power law.

    Returns
    -------
    The populations ``E`` and ``I``. Give a stimulus to the ``drive`` of both.
    """
    orientation = np.linspace(0, 180, units, endpoint=False)
    ring = {"dims": "orientation", "coords": {"orientation": orientation}}
    cells = _cell_types(POWER_CELL, {"E": 20 * ms, "I": 10 * ms}, units, {"k": k, "n": n}, **ring)
    apart = (orientation[:, None] - orientation + 90) % 180 - 90
    profile = np.exp(-0.5 * (apart / 32) ** 2) * 180 / units
    per_degree = {("E", "E"): 0.044, ("I", "E"): 0.023, ("E", "I"): 0.042, ("I", "I"): 0.018}
    weights = {pair: strength * profile for pair, strength in per_degree.items()}
    return rs.Network(*cells.values(), *_wire(cells, weights), dt=0.5 * ms)


def interneuron_circuit(weights: Mapping[tuple[str, str], float] | None = None) -> rs.Network:
    """Pyramidal cells with PV, SOM and VIP interneurons. VIP inhibits SOM, and so frees E.

    Parameters
    ----------
    weights
        Positive weights by (source, target), which replace or join the default ones.

    Returns
    -------
    The populations ``E``, ``PV``, ``SOM`` and ``VIP``, of one unit each, with ``r`` and ``drive``
    in Hz.
    """
    cells = _cell_types(LINEAR_CELL, {"E": 20 * ms, "PV": 10 * ms, "SOM": 20 * ms, "VIP": 20 * ms})
    for name, drive in {"E": 15, "PV": 12, "SOM": 5, "VIP": 3}.items():
        cells[name].drive = drive * Hz
    projections = _wire(cells, {**CELL_TYPE_WEIGHTS, **(weights or {})}, "Hz")
    return rs.Network(*cells.values(), *projections, dt=0.1 * ms)


def _cell_types(
    equations: str,
    time_constants: Mapping[str, Any],
    units: int = 1,
    params: Mapping[str, Any] | None = None,
    **layout: Any,
) -> dict[str, rs.Population]:
    return {
        name: rs.Population(
            units,
            equations,
            name=name,
            params={"tau": tau, **(params or {})},
            sign="excitatory" if name == "E" else "inhibitory",
            **layout,
        )
        for name, tau in time_constants.items()
    }


def _wire(
    cells: Mapping[str, rs.Population], weights: Mapping[tuple[str, str], Any], unit: str = "1"
) -> list[rs.Synapses]:
    projections = []
    for pair, w in weights.items():
        if len(pair) != 2 or not set(pair) <= set(cells):
            raise rs.RatesimError(f"{pair!r} must be a (source, target) pair of {list(cells)}.")
        source, target = pair
        line = f"{'I_e' if source == 'E' else 'I_i'}_post = w * r_pre : {unit} (summed)"
        projections.append(rs.Synapses(cells[source], cells[target], line, w=w))
    return projections
