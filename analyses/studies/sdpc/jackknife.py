"""Intervals for any statistic, and for differences of statistics on the same samples.

A resampled statistic is a dataset of the ``estimate`` and of its value ``without`` each ``block``
of the samples. Subtracting two of them pairs the blocks.
"""

import numpy as np
import xarray as xr

from ratesim.analyses.statistics import t_margin


def mean(samples: xr.DataArray) -> xr.Dataset:
    """The resampled mean along ``block``, of the samples that are not NaN."""
    total, known = samples.sum("block"), samples.notnull()
    count = known.sum("block")
    without = (total - samples.fillna(0)) / (count - known)
    return xr.Dataset({"estimate": total / count, "without": without})


def d_prime(differences: xr.DataArray) -> xr.Dataset:
    """The resampled d' of `ratesim.analyses.detectability`, along ``block``."""
    first, second = mean(differences), mean(differences**2)
    count = differences.sizes["block"]
    used = xr.Dataset({"estimate": count, "without": count - 1})
    return (first / np.sqrt((second - first**2) * used / (used - 1))).where(first != 0, 0.0)


def interval(resampled: xr.Dataset) -> xr.Dataset:
    """The ``estimate``, and ``low`` and ``high`` at 95%."""
    estimate, count = resampled.estimate, resampled.sizes["block"]
    error = np.sqrt((count - 1) * resampled.without.var("block", skipna=False))
    margin = t_margin(xr.DataArray(error), count - 1, 0.95)
    return xr.Dataset({"estimate": estimate, "low": estimate - margin, "high": estimate + margin})


def bounds(interval: xr.Dataset) -> dict[str, float]:
    """One interval, as a claim shows it."""
    return {name: float(interval[name]) for name in ("estimate", "low", "high")}
