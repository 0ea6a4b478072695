"""Excitation and inhibition: how balanced a population's input is, and what it costs."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pint
import xarray as xr

from ratesim.analyses.labelled import (
    as_names,
    averaged_dims,
    common_unit,
    in_pieces,
    projection_attrs,
    projections,
    require_dims,
    split_of,
    stack,
    unit_dims,
    variable_of,
    with_units,
)
from ratesim.errors import RatesimError


def balance(drives: xr.Dataset, over: str | Sequence[str] | None = None) -> xr.Dataset:
    """Net over total input: 1 for pure excitation, 0 in balance, -1 for pure inhibition.

    Parameters
    ----------
    drives
        The result of `drive`, or a selection of its sources.
    over
        Dimensions to average the input over before dividing. The default is `time`; give
        ``[]`` for the balance at each instant.

    Returns
    -------
    xarray.Dataset
        `exc`, `inh`, `net`, `total` (exc - inh) and `balance`, which is NaN without any input.
    """
    summed = _all_sources(drives)
    averaged = averaged_dims(summed, over, ["time"])
    result = summed.mean(averaged, skipna=False).compute() if averaged else summed
    result = result.assign(net=result.exc + result.inh, total=result.exc - result.inh)
    ratio = (result.net / result.total).drop_attrs(deep=False)
    return with_units(result, drives.exc).assign(balance=ratio).assign_attrs(drives.attrs)


def ei_correlation(drives: xr.Dataset, max_lag: Any = None) -> xr.Dataset:
    """How closely, and how late, inhibition follows excitation.

    At each lag this is Pearson's correlation of exc(t) with -inh(t + lag), over the samples that
    overlap. Leave out the initial transient first: it correlates everything.

    Parameters
    ----------
    drives
        The result of `drive`. Average it over units first for the population's signal.
    max_lag
        The longest lag, as a quantity or in the unit of `time`. The default is a tenth of the
        recording, and at most 100 samples.

    Returns
    -------
    xarray.Dataset
        `correlation` over `lag`; its value `at_zero`; its largest value `peak`, and `peak_lag`,
        positive where inhibition comes later. All are NaN where either input is constant.
    """
    summed = _all_sources(drives).compute()
    require_dims(summed, ["time"], "the drive")
    time = summed.time
    gaps = np.diff(time.values)
    if len(time) < 4 or not np.allclose(gaps, gaps[0], rtol=1e-6):
        raise RatesimError("A correlation over time needs at least 4 evenly spaced samples.")
    if max_lag is None:
        reach = min(len(time) // 10, 100)
    else:
        reach = int(np.floor(_in_unit_of(time, max_lag) / gaps[0] + 1e-6))
    if not 0 <= reach <= len(time) // 2:
        raise RatesimError(f"max_lag={max_lag} must lie between 0 and half of the recording.")
    shifts = np.arange(-reach, reach + 1)
    time_unit = {"units": time.attrs["units"]} if "units" in time.attrs else {}
    correlation = xr.apply_ufunc(
        _lagged_pearson,
        summed.exc,
        -summed.inh,
        kwargs={"shifts": shifts},
        input_core_dims=[["time"], ["time"]],
        output_core_dims=[["lag"]],
        keep_attrs=False,
    ).assign_coords(lag=("lag", np.round(shifts * gaps[0], 10), time_unit))
    peak = correlation.reduce(np.fmax.reduce, "lag")
    peak_lag = correlation.fillna(-2).idxmax("lag").where(peak.notnull())
    return xr.Dataset(
        {
            "correlation": correlation,
            "at_zero": correlation.isel(lag=reach, drop=True),
            "peak": peak,
            "peak_lag": peak_lag.assign_attrs(time_unit),
        },
        attrs=drives.attrs,
    )


def energy(rec: xr.DataTree, activity: str | Sequence[str]) -> xr.Dataset:
    """Two proxies of metabolic cost, for each population and for all of them together.

    Parameters
    ----------
    activity
        One variable for each population to count, such as ``["E.r", "I.r"]``.

    Returns
    -------
    xarray.Dataset
        Over `population`, per unit: `activity`, the mean absolute value of the variable, and
        `transmission`, the mean of exc - inh over the synapses that a unit receives.
        `mean_activity` and `mean_transmission` weigh every unit of every population alike. If a
        projection has no one effect, the transmission is left out, with a warning.
    """
    parts, sizes, rates, currents, unsplit = {}, [], {}, {}, []
    rec = in_pieces(rec)
    for key in as_names(activity):
        population, _, name = key.partition(".")
        if not name or population in parts:
            raise RatesimError(f"Name one variable for each population, like 'E.r'; got '{key}'.")
        dims = unit_dims(rec, population)
        rates[key] = variable_of(rec, population, name)
        level = abs(rates[key]).mean(dims, skipna=False)
        transmission = xr.zeros_like(level)
        for source in projections(rec, "post", population):
            if "effect" not in projection_attrs(rec, source):
                unsplit.append(source)
                continue
            split = split_of(rec, source, ("exc", "inh"))
            currents[source] = split.exc
            transmission = transmission + (split.exc - split.inh).mean(dims, skipna=False)
        parts[population] = xr.Dataset({"activity": level, "transmission": transmission})
        sizes.append(int(np.prod([rates[key].sizes[dim] for dim in dims])))
    result = stack(parts, "population").compute().assign_coords(units=("population", sizes))
    measures = {"activity": rates, "transmission": currents}
    if unsplit:
        warnings.warn(
            f"The transmission is left out, since there is no one effect of {', '.join(unsplit)}. "
            "To have it, give those synapses effect=+1 or effect=-1, and run again.",
            stacklevel=2,
        )
        result, measures = result.drop_vars("transmission"), {"activity": rates}
    for name, arrays in measures.items():
        like = common_unit(arrays, f"The terms of the {name}", "Count populations one by one.")
        mean = result[name].weighted(result["units"]).mean("population", skipna=False)
        result.update(with_units(xr.Dataset({name: result[name], f"mean_{name}": mean}), like))
    return result.rename(units="count")


def _all_sources(drives: xr.Dataset) -> xr.Dataset:
    if not isinstance(drives, xr.Dataset) or not {"exc", "inh"} <= set(drives.data_vars):
        raise RatesimError("Expected the result of drive(rec, population), with exc and inh.")
    signs = drives[["exc", "inh"]]
    return signs.sum("source", skipna=False) if "source" in signs.dims else signs


def _in_unit_of(time: xr.DataArray, value: Any) -> float:
    if not isinstance(value, pint.Quantity):
        return float(value)
    try:
        return float(value.to(time.attrs.get("units", "1")).magnitude)
    except pint.DimensionalityError:
        raise RatesimError(f"{value} is not in the unit of the recording's time.") from None


def _lagged_pearson(first: np.ndarray, second: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    count = first.shape[-1]
    result = np.empty((*first.shape[:-1], len(shifts)))
    for column, shift in enumerate(shifts):
        a = _standardized(first[..., max(0, -shift) : count - max(0, shift)])
        b = _standardized(second[..., max(0, shift) : count - max(0, -shift)])
        result[..., column] = np.vecdot(a, b)
    return result.clip(-1, 1)


def _standardized(values: np.ndarray) -> np.ndarray:
    """Centred and of norm 1; NaN where the values differ by rounding error only."""
    mean = values.mean(-1, keepdims=True)
    centred = values - mean
    norm = np.sqrt(np.vecdot(centred, centred))[..., None]
    rounding = 16 * np.finfo(values.dtype).eps * np.abs(mean) * np.sqrt(values.shape[-1])
    return centred / np.where(norm > rounding, norm, np.nan)
