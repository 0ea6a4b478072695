"""SciPy's standard errors, t-tests and bootstrap, along a named dimension of labelled data.

A NaN sample gives a NaN result: a run that diverged is never dropped silently.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats

from ratesim.analyses.labelled import require_dims, with_units
from ratesim.errors import RatesimError

BOOTSTRAP_VALUES_AT_ONCE = 4_000_000


def mean_interval(
    samples: xr.DataArray, dim: str = "trial", *, confidence: float = 0.95
) -> xr.Dataset:
    """The mean along `dim`, with its standard error and Student's confidence interval.

    Returns
    -------
    xarray.Dataset
        `mean`, `sem`, `low` and `high`; read the first as ``result["mean"]``.
    """
    _require_samples(samples, dim)
    mean = samples.mean(dim, skipna=False)
    sem = xr.apply_ufunc(stats.sem, samples.compute(), input_core_dims=[[dim]], kwargs={"axis": -1})
    margin = t_margin(sem, samples.sizes[dim] - 1, confidence)
    result = xr.Dataset({"mean": mean, "sem": sem, "low": mean - margin, "high": mean + margin})
    return with_units(result, samples).assign_attrs(confidence=confidence, n=samples.sizes[dim])


def welch_test(
    a: xr.DataArray, b: xr.DataArray, dim: str = "trial", *, confidence: float = 0.95
) -> xr.Dataset:
    """Welch's two-sided test of two independent samples, which may differ in size.

    Returns
    -------
    xarray.Dataset
        `difference` (a - b) with its interval `low` to `high`, and `t`, `df` and `p`.
    """
    _require_samples(a, dim)
    _require_samples(b, dim)
    a, b = _aligned(a, b, exclude=[dim])
    errors = [x.var(dim, ddof=1, skipna=False) / x.sizes[dim] for x in (a, b)]
    df = satterthwaite(errors, [a.sizes[dim] - 1, b.sizes[dim] - 1])
    difference = a.mean(dim, skipna=False) - b.mean(dim, skipna=False)
    return _t_test(difference, (errors[0] + errors[1]) ** 0.5, df, confidence, like=a)


def paired_test(
    a: xr.DataArray, b: xr.DataArray, dim: str = "trial", *, confidence: float = 0.95
) -> xr.Dataset:
    """The two-sided t-test of two conditions measured on the same trials.

    Returns the same variables as `welch_test`. Conditions that agree on every trial have p = 1.
    """
    _require_samples(a, dim)
    _require_samples(b, dim)
    a, b = _aligned(a, b, exclude=[])
    change = a.astype(float) - b
    count = change.sizes[dim]
    sem = (change.var(dim, ddof=1, skipna=False) / count) ** 0.5
    return _t_test(change.mean(dim, skipna=False), sem, xr.DataArray(count - 1), confidence, like=a)


def bootstrap_interval(
    samples: xr.DataArray,
    dim: str = "trial",
    *,
    statistic: Callable[..., Any] = np.mean,
    confidence: float = 0.95,
    resamples: int = 9999,
    method: str = "percentile",
    seed: int = 0,
) -> xr.Dataset:
    """A bootstrap confidence interval of any statistic, from `scipy.stats.bootstrap`.

    Parameters
    ----------
    statistic
        A function of an array and `axis`, such as `numpy.median`.
    method
        "percentile", "basic" or "BCa". BCa is undefined where all samples are equal.

    Returns
    -------
    xarray.Dataset
        `estimate`, `sem`, `low` and `high`.
    """
    _require_samples(samples, dim)
    require_confidence(confidence)

    def resample(values: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = values.reshape(-1, values.shape[-1])
        found = np.empty((4, len(rows)))
        # SciPy holds every resampled statistic, so take a few rows at a time, on the same draws.
        step = max(1, BOOTSTRAP_VALUES_AT_ONCE // resamples)
        for first in range(0, len(rows), step):
            part = rows[first : first + step]
            result = stats.bootstrap(
                (part,),
                statistic,
                axis=-1,
                n_resamples=resamples,
                batch=max(1, BOOTSTRAP_VALUES_AT_ONCE // part.size),
                confidence_level=confidence,
                method=method,
                rng=np.random.default_rng(seed),
            )
            found[:, first : first + step] = (
                statistic(part, axis=-1),
                result.standard_error,
                *result.confidence_interval,
            )
        return tuple(found.reshape(4, *values.shape[:-1]))

    names = ("estimate", "sem", "low", "high")
    parts = xr.apply_ufunc(
        resample, samples.compute(), input_core_dims=[[dim]], output_core_dims=[[]] * len(names)
    )
    result = xr.Dataset(dict(zip(names, parts, strict=True)))
    return with_units(result, samples).assign_attrs(confidence=confidence, n=samples.sizes[dim])


def t_margin(sem: xr.DataArray, df: xr.DataArray | int, confidence: float) -> xr.DataArray:
    """Half the width of Student's interval."""
    require_confidence(confidence)
    return sem * xr.apply_ufunc(stats.t.ppf, (1 + confidence) / 2, df)


def satterthwaite(variances: list[xr.DataArray], dfs: list[int]) -> xr.DataArray:
    """Degrees of freedom of a sum of estimated variances."""
    zero = xr.DataArray(0.0)
    spread = sum((part**2 / df for part, df in zip(variances, dfs, strict=True)), zero)
    return (sum(variances, zero) ** 2 / spread).where(spread != 0, min(dfs))


def require_confidence(confidence: float) -> None:
    """Refuse a confidence level given in percent."""
    if not 0 < confidence < 1:
        raise RatesimError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence}.")


def _t_test(
    difference: xr.DataArray,
    sem: xr.DataArray,
    df: xr.DataArray,
    confidence: float,
    like: xr.DataArray,
) -> xr.Dataset:
    t = (difference / sem).where(difference != 0, 0.0)
    margin = t_margin(sem, df, confidence)
    sized = {"difference": difference, "low": difference - margin, "high": difference + margin}
    plain = xr.Dataset({"t": t, "df": df, "p": 2 * xr.apply_ufunc(stats.t.sf, abs(t), df)})
    result = with_units(xr.Dataset(sized), like).assign(with_units(plain, None))
    return result.assign_attrs(confidence=confidence)


def _require_samples(samples: xr.DataArray, dim: str) -> None:
    require_dims(samples, [dim], "the samples")
    if samples.sizes[dim] < 2:
        raise RatesimError(
            f"A spread needs at least 2 samples along '{dim}'; there is {samples.sizes[dim]}."
        )


def _aligned(a: xr.DataArray, b: xr.DataArray, exclude: list[str]) -> tuple[xr.DataArray, ...]:
    try:
        return xr.align(a, b, join="exact", exclude=exclude)
    except ValueError as error:
        raise RatesimError(f"The two samples do not have the same labels: {error}") from None
