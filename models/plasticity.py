"""Single cells whose synapses learn while the network runs."""

from typing import Any

import numpy as np

import ratesim as rs
from ratesim import Hz, ms, second

OJA = """
    y_post = w * x_pre : 1 (summed)
    dw/dt = y_post * (x_pre - y_post * w) / tau_w : 1 (clock-driven)
"""
CHANNEL = """
    dz/dt = -z / tau + sqrt(2 / tau) * xi : 1    # unit variance
    r = rate * relu(1 + depth * z) : Hz
"""
INTERNEURON = """
    dr/dt = (-r + I_e) / tau : Hz
    I_e : Hz
"""
CELL = """
    dr/dt = (-r + relu(I_e - I_i)) / tau : Hz
    I_e : Hz
    I_i : Hz
"""
EXCITATION = "I_e_post = w * r_pre : Hz (summed)"
LEARNING_INHIBITION = """
    I_i_post = w * r_pre : Hz (summed)
    dw/dt = eta * r_pre * (r_post - target) : 1 (clock-driven)
"""


def oja(inputs: int = 2, *, tau_w: Any = 1 * second, seed: int = 0) -> rs.Network:
    """A linear cell under Oja's rule, whose weights turn to its input's first principal component.

    Parameters
    ----------
    inputs
        The number of input units. Drive ``inputs.x`` with data of mean zero, one sample a
        millisecond.
    tau_w
        The time constant of learning, for inputs of variance 1.
    seed
        Fixes the small initial weights.

    Returns
    -------
    The populations ``inputs`` (``x``) and ``cell`` (``y``), and the synapses ``inputs_to_cell``.
    """
    source = rs.Population(inputs, "x : 1", name="inputs")
    cell = rs.Population(1, "y : 1", name="cell")
    weights = np.random.default_rng(seed).normal(0, 0.2 / np.sqrt(inputs), (1, inputs))
    hebbian = rs.Synapses(source, cell, OJA, w=weights, params={"tau_w": tau_w})
    return rs.Network(source, cell, hebbian, dt=1 * ms, seed=seed)


def inhibitory_plasticity(
    channels: int = 8, *, target: Any = 5 * Hz, eta: Any = 4 * ms, seed: int = 0
) -> rs.Network:
    """A cell whose inhibition learns to mirror its excitation, and so holds it at a target rate.

    Each channel fluctuates around 10 Hz. It excites the cell, with a weight that peaks at the
    middle channel, and inhibits it through an interneuron, with a weight that starts at zero.

    Parameters
    ----------
    target
        Inhibition from an active interneuron grows while the cell fires above this rate.
    eta
        The learning rate, a time.
    seed
        Fixes the fluctuations.

    Returns
    -------
    The populations ``channels``, ``I`` and ``cell``. The plastic synapses are ``I_to_cell``.
    """
    noise = {"tau": 50 * ms, "rate": 10 * Hz, "depth": 0.5}
    source = rs.Population(channels, CHANNEL, name="channels", params=noise, sign="excitatory")
    relay = rs.Population(
        channels, INTERNEURON, name="I", params={"tau": 2 * ms}, sign="inhibitory"
    )
    cell = rs.Population(1, CELL, name="cell", params={"tau": 10 * ms})
    tuning = 0.3 + np.exp(-(np.linspace(-2, 2, channels) ** 2))
    return rs.Network(
        source,
        relay,
        cell,
        rs.Synapses(source, cell, EXCITATION, w=tuning[None]),
        rs.Synapses(source, relay, EXCITATION, w=rs.connect.one_to_one()),
        rs.Synapses(relay, cell, LEARNING_INHIBITION, w=0, params={"eta": eta, "target": target}),
        dt=1 * ms,
        seed=seed,
    )
