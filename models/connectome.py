"""Models of brain regions, coupled through a connectome with conduction delays."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pint
import scipy.sparse
import xarray as xr

import ratesim as rs
from ratesim import Hz, ms

REGION = """
    dx/dt = (growth * x + coupling * I_x) / tau - omega * y + noise * xi_x / sqrt(tau) : 1
    dy/dt = (growth * y + coupling * I_y) / tau + omega * x + noise * xi_y / sqrt(tau) : 1
    growth = a - x**2 - y**2 : 1
    omega = 2 * pi * frequency : Hz
    I_x : 1
    I_y : 1
"""
POOL = """
    H(x) = x / (1 - exp(-d * x))
    r = H(a * current - b) : Hz
    I_local : 1
    I_inh : 1
    drive : nA
"""
EXCITATORY = """
    dS/dt = -S / tau + (1 - S) * gamma * r + noise * xi / sqrt(ms) : 1
    current = I_0 + drive + J * (recurrence * I_local + coupling * I_far) - J_inh * I_inh : nA
    I_far : 1
"""
INHIBITORY = """
    dS/dt = -S / tau + r + noise * xi / sqrt(ms) : 1
    current = I_0 + drive + J * I_local - J_inh * I_inh : nA
"""


def hopf_connectome(
    weights: Any,
    delays: Any = None,
    *,
    coupling: float = 1.0,
    a: Any = -0.05,
    frequency: Any = 10 * Hz,
    noise: float = 0.02,
    dt: Any = 0.5 * ms,
    seed: int = 0,
) -> rs.Network:
    """A Stuart-Landau oscillator in each region, pulled towards the delayed state of the others.

    Parameters
    ----------
    weights
        A square array indexed [post, pre], such as ``read_connectome(path).weights``, whose labels
        name the regions. The diagonal is left out, and the rest is scaled so that the weights
        onto a region add up to 1 on average.
    delays
        One time or a [post, pre] array of times, as from `ratesim.data.conduction_delays`.
    coupling
        Multiplies all weights. It is the parameter ``regions.coupling``, and so can be swept.
    a
        Above 0 a lone region oscillates with amplitude sqrt(a). Below, it rings under noise.
    frequency
        Of a lone region. Like `a`, it may have one value for each region.

    Returns
    -------
    The population ``regions`` (``x`` and ``y`` over ``region``), and the synapses ``tracts_x``
    and ``tracts_y``.
    """
    matrix, delays, names = _between_regions(weights, delays)
    matrix /= np.abs(matrix).sum(axis=1).mean() or 1
    params = {"a": a, "frequency": frequency, "coupling": coupling, "noise": noise, "tau": 20 * ms}
    regions = rs.Population(
        len(names), REGION, name="regions", params=params, dims="region", coords={"region": names}
    )
    regions.x = 0.01  # off the fixed point, which a region without noise would never leave
    tracts = [
        rs.Synapses(
            regions,
            regions,
            f"I_{v}_post = w * ({v}_pre - {v}_post) : 1 (summed)",
            w=scipy.sparse.csr_array(matrix),
            delay=delays,
            name=f"tracts_{v}",
        )
        for v in "xy"
    ]
    return rs.Network(regions, *tracts, dt=dt, method="heun", seed=seed)


def wong_wang(
    weights: Any = ((0,),),
    delays: Any = None,
    *,
    coupling: float = 0.6,
    recurrence: Any = 1.4,
    inhibition: Any = 1.0,
    noise: float = 0.005,
    trainable: Iterable[str] | Mapping[str, Any] = (),
    dt: Any = 1 * ms,
    seed: int = 0,
) -> rs.Network:
    """An excitatory and an inhibitory Wong-Wang pool in each region, with neurolib's constants.

    Parameters
    ----------
    weights, delays
        As for `hopf_connectome`, but the weights are not scaled. By default there is one region.
    coupling
        Multiplies all weights between regions. It is ``E.coupling``.
    recurrence, inhibition
        The gain of a region's own excitation, and its inhibition in nA: ``E.recurrence`` and
        ``E.J_inh``. Either may have one value for each region.
    noise
        The spread that white noise adds to each ``S`` in 1 ms.
    trainable
        The names of ``E`` that training may change.

    Returns
    -------
    The populations ``E`` and ``I`` over ``region``, with the synaptic gate ``S``, the rate ``r``
    and the input ``drive``. ``tracts`` joins the regions.
    """
    matrix, delays, names = _between_regions(weights, delays)
    nA = pint.Quantity(1.0, "nA")
    common: dict[str, Any] = {
        "dims": "region",
        "coords": {"region": names},
        "bounds": {"S": (0, 1)},
    }
    shared = {"J": 0.15 * nA, "noise": noise}
    own = {"a": 310 * Hz / nA, "b": 125 * Hz, "d": 160 * ms, "tau": 100 * ms, "I_0": 0.382 * nA}
    own |= {"gamma": 0.641, "coupling": coupling, "recurrence": recurrence}
    own["J_inh"] = inhibition if hasattr(inhibition, "units") else np.asarray(inhibition) * nA
    E = rs.Population(
        len(names), POOL + EXCITATORY, name="E", params=shared | own, trainable=trainable, **common
    )
    own = {"a": 615 * Hz / nA, "b": 177 * Hz, "d": 87 * ms, "tau": 10 * ms, "I_0": 0.2674 * nA}
    own["J_inh"] = 1 * nA
    I = rs.Population(len(names), POOL + INHIBITORY, name="I", params=shared | own, **common)
    local = [
        rs.Synapses(pre, post, f"{target}_post = w * S_pre (summed)", w=rs.connect.one_to_one())
        for pre, target in ((E, "I_local"), (I, "I_inh"))
        for post in (E, I)
    ]
    line = "I_far_post = w * S_pre (summed)"
    tracts = rs.Synapses(E, E, line, w=matrix, delay=delays, name="tracts")
    return rs.Network(E, I, *local, tracts, dt=dt, method="euler", seed=seed)


def _between_regions(weights: Any, delays: Any) -> tuple[np.ndarray, Any, np.ndarray]:
    """The weights without their diagonal, the delays in their order, and the names."""
    if isinstance(weights, xr.Dataset | str | PathLike):
        raise rs.RatesimError(
            "weights must be a matrix: brain.weights, with brain = data.read_connectome(path)."
        )
    if len(shape := np.shape(weights)) != 2 or shape[0] != shape[1]:
        raise rs.RatesimError(f"weights must be a square matrix, not of shape {shape}.")
    axes = weights.axes if isinstance(weights, pd.DataFrame) else []
    if isinstance(weights, xr.DataArray):
        dims = sorted(weights.dims, key=lambda dim: dim != "post")
        axes = [weights[dim].values for dim in dims if dim in weights.coords]
    if len(axes) == 2 and set(axes[0]) != set(axes[1]):
        raise rs.RatesimError("weights must name the same regions along post and pre.")
    names = np.asarray(axes[0]) if axes else np.arange(shape[0])
    # A projection matches labels, so one is made here only to read both matrices.
    regions = rs.Population(shape[0], "I", name="regions", coords={"unit": names} if axes else {})
    line = "I_post = w * I_pre (summed)"
    read = rs.Synapses(regions, regions, line, w=weights, delay=delays, name="tracts")
    matrix = read.w.toarray() if scipy.sparse.issparse(read.w) else read.w
    np.fill_diagonal(matrix, 0)
    return matrix, read.delay, names
