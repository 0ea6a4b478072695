"""One population wired onto itself: at random, or around a ring."""

import numpy as np

import ratesim as rs
from ratesim import ms

TANH_CELL = """
    dx/dt = (-x + gain * I) / tau : 1
    r = tanh(x) : 1
    I : 1
"""
RING_CELL = """
    dr/dt = (-r + relu(I + drive - threshold)) / tau : 1
    drive = contrast * (1 - depth + depth * cos(2 * (preferred - stimulus) * pi / 180)) : 1
    I : 1
"""
CURRENT = "I_post = w * r_pre : 1 (summed)"


def random_tanh(units: int = 1000, gain: float = 2.0, *, seed: int = 0) -> rs.Network:
    """A random network of tanh units: silent below a gain of 1 and, if large, chaotic above.

    Parameters
    ----------
    gain
        Multiplies the weights, which are normal with variance 1 / units. It is the parameter
        ``cells.gain``, and so can be swept.
    seed
        Fixes the weights and the initial state.

    Returns
    -------
    The population ``cells``, with the state ``x`` and the rate ``r``.
    """
    cells = rs.Population(units, TANH_CELL, name="cells", params={"gain": gain, "tau": 10 * ms})
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(units, units)) / np.sqrt(units)
    cells.x = rng.normal(size=units)
    loop = rs.Synapses(cells, cells, CURRENT, w=weights)
    return rs.Network(cells, loop, dt=1 * ms, method="rk4", seed=seed)


def ring(
    units: int = 180, *, uniform: float = -8.0, tuned: float = 8.0, depth: float = 0.1
) -> rs.Network:
    """The ring model of orientation tuning, in which the recurrence sets the tuning width.

    Parameters
    ----------
    uniform, tuned
        Units an angle d apart are joined by ``(uniform + tuned * cos(2 d)) / units``. With
        ``tuned > 2`` the ring makes a bump of its own.
    depth
        How strongly the input is tuned, from 0 to 0.5.

    Returns
    -------
    The population ``ring``, over ``orientation`` from -90 to 90 degrees. Its parameters
    ``contrast`` (2, against a ``threshold`` of 1) and ``stimulus`` (0 degrees) set the input.
    """
    preferred = np.linspace(-90, 90, units, endpoint=False)
    params = {"tau": 10 * ms, "threshold": 1.0, "preferred": preferred}
    stimulus = {"contrast": 2.0, "stimulus": 0.0, "depth": depth}
    cells = rs.Population(
        units,
        RING_CELL,
        name="ring",
        params=params | stimulus,
        dims="orientation",
        coords={"orientation": preferred},
    )
    weights = (uniform + tuned * np.cos(2 * np.radians(preferred[:, None] - preferred))) / units
    return rs.Network(cells, rs.Synapses(cells, cells, CURRENT, w=weights), dt=0.5 * ms)
