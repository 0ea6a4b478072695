"""How much of one input another input cancels, as a prediction or tight inhibition does."""

from collections.abc import Sequence

import xarray as xr

from ratesim.analyses.labelled import as_names, averaged_dims, common_unit, require_dims
from ratesim.errors import RatesimError


def cancellation(
    signal: xr.DataArray,
    target: xr.DataArray,
    *,
    over: str | Sequence[str] | None = None,
    pool: str | Sequence[str] = (),
) -> xr.Dataset:
    """How far the fluctuations of `signal` oppose those of `target`. Their means do not count.

    Parameters
    ----------
    signal, target
        Two inputs of the same units, such as ``drives.net`` and its stimulus.
    over
        The dimensions along which they fluctuate; `trial` and `time` by default.
    pool
        Dimensions, such as `unit`, over which the covariances and variances are added up.

    Returns
    -------
    xarray.Dataset
        `share`, which is -cov(signal, target) / var(target): 1 if the signal is minus the target,
        and negative if it amplifies. The shares of several signals add up to that of their sum.
        `correlation` is that of -signal with the target. Both are NaN for a constant target, and
        the correlation also for a constant signal.
    """
    arrays = {"the signal": signal, "the target": target}
    for what, array in arrays.items():
        require_dims(array, as_names(pool), what)
    dims = averaged_dims(target, over, ["trial", "time"])
    require_dims(signal, dims, "the signal")
    if all(target.sizes[dim] < 2 for dim in dims):
        raise RatesimError(
            "The target needs at least 2 samples to fluctuate. Name their dimension with over=."
        )
    common_unit(arrays, "The two inputs", "Convert one of them.")
    try:
        signal, target = xr.align(signal, target, join="exact")
    except ValueError as error:
        raise RatesimError(f"The signal and the target have other labels: {error}") from None

    def centred(values: xr.DataArray) -> xr.DataArray:
        # From the first sample, so that a constant leaves no rounding error.
        change = values.astype(float) - values.isel(dict.fromkeys(dims, 0), drop=True)
        return change - change.mean(dims, skipna=False)

    a, b = centred(signal), centred(target)
    summed = list(dict.fromkeys([*dims, *as_names(pool)]))
    both, own, other = ((x * y).sum(summed, skipna=False) for x, y in ((a, b), (a, a), (b, b)))
    result = xr.Dataset({"share": -both / other, "correlation": -both / (own * other) ** 0.5})
    return result.map(lambda values: values.drop_attrs(deep=False), keep_attrs=False).compute()
