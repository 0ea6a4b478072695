"""Excitation and inhibition: what a population receives, how balanced it is, and what it costs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pint
import xarray as xr

from ratesim.analyses.external import ExternalInputs
from ratesim.analyses.labelled import (
    as_names,
    averaged_dims,
    projections,
    require_dims,
    stack,
    unit_dims,
    value_of,
    variable_of,
    with_units,
)
from ratesim.errors import RatesimError, suggest

External = str | Sequence[str] | Mapping[str, xr.DataArray | float] | None


def drive(
    rec: xr.DataTree, population: str, *, target: str | None = None, external: External = None
) -> xr.Dataset:
    """A population's input, by source and by sign.

    Parameters
    ----------
    rec
        A recording, or a part of one such as ``rec.sel(time=slice(100, None))``.
    target
        Count only what is summed into this variable, such as one gate of an LSTM.
    external
        The external inputs. By default, the terms that the equations add to the synaptic
        input and that depend on no state. Otherwise names of recorded variables, or a mapping
        from labels to values, positive where they excite.

    Returns
    -------
    xarray.Dataset
        `exc` (>= 0), `inh` (<= 0) and `net` over `source` and the recording's dimensions.
        Sources are the projections, then the external inputs; the coordinate `external` tells
        which is which.
    """
    dims = unit_dims(rec, population)
    names = projections(rec, "post", population)
    parts = {
        name: xr.Dataset({sign: variable_of(rec, name, sign) for sign in ("exc", "inh")})
        for name in names
        if target in (None, _attrs(rec, name)["target"])
    }
    effects = {_attrs(rec, name)["target"]: int(_attrs(rec, name)["effect"]) for name in names}
    if target is not None and target not in effects:
        raise RatesimError(
            f"No synapses sum into '{population}.{target}'. {suggest(target, effects)}"
        )
    synaptic = len(parts)
    for name, values in _external(rec, population, effects, target, external).items():
        label = f"{population}.{name}" if name in parts else name
        signs = xr.Dataset({"exc": values.clip(min=0), "inh": values.clip(max=0)})
        parts[label] = with_units(signs, values)
    if not parts:
        raise RatesimError(f"'{population}' has no synaptic or external input.")
    like = _common_unit(
        {name: part.exc for name, part in parts.items()},
        f"The inputs of '{population}'",
        "Choose among them with target= and external=.",
    )
    result = stack(dict(zip(parts, xr.broadcast(*parts.values()), strict=True)), "source")
    result["net"] = result.exc + result.inh
    result = result.assign_coords(external=("source", np.arange(len(parts)) >= synaptic))
    result = result.transpose("source", ..., "time", *dims, missing_dims="ignore")
    result.attrs = {"population": population, "dims": " ".join(dims)}
    return with_units(result, like)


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
    result = summed.mean(averaged_dims(summed, over, ["time"]), skipna=False)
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
    summed = _all_sources(drives)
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
        `mean_activity` and `mean_transmission` weigh every unit of every population alike.
    """
    parts, sizes, rates, currents = {}, [], {}, {}
    for key in as_names(activity):
        population, _, name = key.partition(".")
        if not name or population in parts:
            raise RatesimError(f"Name one variable for each population, like 'E.r'; got '{key}'.")
        dims = unit_dims(rec, population)
        rates[key] = variable_of(rec, population, name)
        level = abs(rates[key]).mean(dims, skipna=False)
        transmission = xr.zeros_like(level)
        for source in projections(rec, "post", population):
            currents[source] = variable_of(rec, source, "exc")
            both = currents[source] - variable_of(rec, source, "inh")
            transmission = transmission + both.mean(dims, skipna=False)
        parts[population] = xr.Dataset({"activity": level, "transmission": transmission})
        sizes.append(int(np.prod([rates[key].sizes[dim] for dim in dims])))
    result = stack(parts, "population").assign_coords(units=("population", sizes))
    for name, arrays in (("activity", rates), ("transmission", currents)):
        like = _common_unit(arrays, f"The terms of the {name}", "Count populations one by one.")
        mean = result[name].weighted(result["units"]).mean("population", skipna=False)
        result.update(with_units(xr.Dataset({name: result[name], f"mean_{name}": mean}), like))
    return result.rename(units="count")


def _attrs(rec: xr.DataTree, name: str) -> dict[Any, Any]:
    return rec.children[name].attrs if name in rec.children else rec[f"final/{name}"].attrs


def _external(
    rec: xr.DataTree,
    population: str,
    effects: dict[str, int],
    target: str | None,
    external: External,
) -> dict[str, xr.DataArray]:
    """The external inputs by name, positive where they excite."""
    if isinstance(external, Mapping):
        return {name: xr.DataArray(values).astype(float) for name, values in external.items()}
    if external is None:
        if not effects:
            raise RatesimError(
                f"No synapses sum into '{population}', so its inputs cannot be told from its other "
                "parameters. Name them with external=."
            )
        chosen = effects if target is None else {target: effects[target]}
        return ExternalInputs(rec, population, set(effects)).beside(chosen)
    found = {}
    for name in as_names(external):
        values = value_of(rec, population, name)
        if "effect" not in values.attrs:
            raise RatesimError(
                f"Whether '{population}.{name}' excites or inhibits is not known. Give its signed "
                f"values, as external={{'{name}': values}}."
            )
        found[name] = (values.attrs["effect"] * values).assign_attrs(values.attrs)
    return found


def _common_unit(arrays: dict[str, xr.DataArray], what: str, advice: str) -> xr.DataArray | None:
    """One of the arrays that have a unit, after checking that they agree."""
    stated = {name: array for name, array in arrays.items() if "units" in array.attrs}
    if len({array.attrs["units"] for array in stated.values()}) > 1:
        listed = ", ".join(f"{name} in '{array.attrs['units']}'" for name, array in stated.items())
        raise RatesimError(f"{what} have different units and cannot be added: {listed}. {advice}")
    return next(iter(stated.values()), None)


def _all_sources(drives: xr.Dataset) -> xr.Dataset:
    if not isinstance(drives, xr.Dataset) or not {"exc", "inh"} <= set(drives.data_vars):
        raise RatesimError("Expected the result of drive(rec, population), with exc and inh.")
    signs = drives[["exc", "inh"]].compute()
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
