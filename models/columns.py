"""Neural mass models of a cortical column."""

from typing import Any

import ratesim as rs
from ratesim import Hz, ms, mV

RATE = """
    r = highest / (1 + exp(steepness * (midpoint - v))) : Hz
"""
# A synapse is a critically damped filter, from the rate that arrives to a potential.
EXCITED = """
    dv_e/dt = z_e : mV
    dz_e/dt = (A * (r_e + drive) - 2 * z_e - v_e / tau_e) / tau_e : mV/ms
    r_e : Hz
    drive : Hz
"""
INHIBITED = """
    dv_i/dt = z_i : mV
    dz_i/dt = (B * r_i - 2 * z_i - v_i / tau_i) / tau_i : mV/ms
    r_i : Hz
"""
PYRAMIDAL = RATE + EXCITED + INHIBITED + "v = v_e - v_i : mV"
INTERNEURON = RATE + EXCITED + "v = v_e : mV"


def jansen_rit(
    drive: Any = 220 * Hz,
    *,
    connectivity: float = 135.0,
    A: Any = 3.25 * mV,
    B: Any = 22 * mV,
    dt: Any = 0.5 * ms,
) -> rs.Network:
    """The Jansen-Rit column, whose pyramidal potential shows an alpha rhythm.

    Parameters
    ----------
    drive
        The rate that reaches the pyramidal cells from outside. It is ``pyramidal.drive``.
    connectivity
        The number of contacts C. The four projections have C, 0.8 C, 0.25 C and 0.25 C.
    A, B
        The gains of an excitatory and of an inhibitory synapse.

    Returns
    -------
    The populations ``pyramidal``, ``excitatory`` and ``inhibitory``, of one unit each, with the
    potential ``v`` and the rate ``r``. ``pyramidal.v`` stands for the EEG.
    """
    shared = {"highest": 5 * Hz, "steepness": 0.56 / mV, "midpoint": 6 * mV}
    shared |= {"A": A, "tau_e": 10 * ms}
    params = shared | {"B": B, "tau_i": 20 * ms}
    pyramidal = rs.Population(1, PYRAMIDAL, name="pyramidal", params=params, sign="excitatory")
    pyramidal.drive = drive
    excitatory, inhibitory = (
        rs.Population(1, INTERNEURON, name=sign, params=shared, sign=sign)
        for sign in ("excitatory", "inhibitory")
    )
    wiring = [
        (pyramidal, excitatory, "r_e", 1.0),
        (excitatory, pyramidal, "r_e", 0.8),
        (pyramidal, inhibitory, "r_e", 0.25),
        (inhibitory, pyramidal, "r_i", 0.25),
    ]
    synapses = [
        rs.Synapses(pre, post, f"{target}_post = w * r_pre : Hz (summed)", w=share * connectivity)
        for pre, post, target, share in wiring
    ]
    return rs.Network(pyramidal, excitatory, inhibitory, *synapses, dt=dt, method="rk4")
