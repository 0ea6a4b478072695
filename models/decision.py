"""An excitatory-inhibitory network that learns which of two noisy inputs is the stronger."""

from typing import TYPE_CHECKING

import numpy as np

import ratesim as rs
from ratesim import ms

if TYPE_CHECKING:
    from torch import Tensor

SENSOR = """
    r = 1 + evidence + noise * sqrt(tau) * xi : 1
    evidence : 1
"""
CELL = """
    dx/dt = (-x + I_e - I_i + bias) / tau + noise * sqrt(2 / tau) * xi : 1
    r = relu(x) : 1
    I_e : 1
    I_i : 1
    bias : 1
"""
DT = 20 * ms
COHERENCES = (0.1, 0.2, 0.4, 0.8)


def decision_network(excitatory: int = 32, inhibitory: int = 8, *, seed: int = 0) -> rs.Network:
    """An untrained network under Dale's law, for `ratesim.train`.

    All weights can learn, and so can each cell's bias and time constant.

    Parameters
    ----------
    excitatory, inhibitory
        The numbers of cells.
    seed
        Fixes the initial weights and the noise.

    Returns
    -------
    The populations ``sensors`` (two, driven by ``evidence``), ``E``, ``I`` and ``choice``. The
    network's answer is the unit of ``choice`` with the larger ``I_e`` at the end of a trial.
    """
    rng = np.random.default_rng(seed)
    sensors = rs.Population(
        2, SENSOR, name="sensors", params={"noise": 0.25, "tau": 100 * ms}, sign="excitatory"
    )
    E, I = (
        rs.Population(
            size,
            CELL,
            name=name,
            params={"tau": np.full(size, 0.1) * rs.second, "noise": 0.05},
            sign=sign,
            trainable={"bias": None, "tau": (2 * DT, None)},
        )
        for name, size, sign in (("E", excitatory, "excitatory"), ("I", inhibitory, "inhibitory"))
    )
    choice = rs.Population(2, "I_e : 1", name="choice")
    pairs = [(pre, post) for pre in (sensors, E, I) for post in (E, I)] + [(E, choice)]
    projections = [
        rs.Synapses(
            pre,
            post,
            f"{'I_i' if pre is I else 'I_e'}_post = w * r_pre : 1 (summed)",
            w=rng.exponential(1 / pre.size, (post.size, pre.size)),
            trainable=True,
        )
        for pre, post in pairs
    ]
    return rs.Network(sensors, E, I, choice, *projections, dt=DT, seed=seed)


def decision_trials(trials: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Evidence for `decision_network`, and the right answers. The network adds the noise.

    Returns
    -------
    evidence
        Over (trial, unit), for ``sensors.evidence``: half of a coherence of 0.1, 0.2, 0.4 or 0.8
        for one sensor, and minus as much for the other.
    answers
        The stronger sensor of each trial, 0 or 1.
    """
    rng = np.random.default_rng(seed)
    answers, coherence = rng.integers(2, size=trials), rng.choice(COHERENCES, trials)
    return coherence[:, None] * np.where(answers[:, None] == np.arange(2), 0.5, -0.5), answers


def decision_loss(outputs: dict[str, "Tensor"], answers: "Tensor") -> "Tensor":
    """The cross-entropy of the choice at the last step."""
    from torch.nn.functional import cross_entropy

    return cross_entropy(outputs["choice.I_e"][:, -1], answers.long())
