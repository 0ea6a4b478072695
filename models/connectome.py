"""Brain regions as Hopf oscillators, coupled through a connectome with conduction delays."""

from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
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
    matrix, delays, names = _between_regions(weights, delays)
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


def _between_regions(weights: Any, delays: Any) -> tuple[scipy.sparse.csr_array, Any, np.ndarray]:
    """The scaled weights without their diagonal, the delays in their order, and the names."""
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
    matrix /= np.abs(matrix).sum(axis=1).mean() or 1
    return scipy.sparse.csr_array(matrix), read.delay, names
