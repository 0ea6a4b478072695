"""Brain regions as Hopf oscillators, coupled through a connectome with conduction delays."""

from os import PathLike
from typing import Any

import numpy as np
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
    matrix, names = _between_regions(weights)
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
            w=matrix,
            delay=delays,
            name=f"tracts_{v}",
        )
        for v in "xy"
    ]
    return rs.Network(regions, *tracts, dt=dt, method="heun", seed=seed)


def _between_regions(weights: Any) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """The scaled weights without their diagonal, and the regions' names."""
    names = None
    if isinstance(weights, xr.DataArray) and set(weights.dims) == {"post", "pre"}:
        weights = weights.transpose("post", "pre")
        if {"post", "pre"} <= set(weights.coords):
            names = weights.post.values
            if sorted(names) != sorted(weights.pre.values):
                raise rs.RatesimError("weights must name the same regions along post and pre.")
            weights = weights.sel(pre=names)
    if isinstance(weights, xr.Dataset | str | PathLike):
        raise rs.RatesimError(
            "weights must be a matrix: brain.weights, with brain = data.read_connectome(path)."
        )
    matrix = np.array(weights.toarray() if scipy.sparse.issparse(weights) else weights, float)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise rs.RatesimError(f"weights must be a square matrix, not of shape {matrix.shape}.")
    np.fill_diagonal(matrix, 0)
    matrix /= np.abs(matrix).sum(axis=1).mean() or 1
    return scipy.sparse.csr_array(matrix), np.arange(len(matrix)) if names is None else names
