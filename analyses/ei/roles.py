"""Two tests that sort units by their role, from the work on emergent predictive coding."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import stats

from ratesim.analyses.labelled import along, as_names, averaged_dims, require_dims, with_units
from ratesim.errors import RatesimError, suggest


def drive_roles(
    drives: xr.Dataset,
    *,
    inputs: str | Sequence[str] | None = None,
    measure: str = "net",
    over: str | Sequence[str] | None = None,
) -> xr.Dataset:
    """Sort units into input-driven and feedback-driven (de Groot 2020, Algorithm 1).

    Parameters
    ----------
    drives
        The result of `drive`. The thesis takes the last step, ``drives.isel(time=-1)``.
    inputs
        The sources that count as input. The default is the stimulus: what the run's inputs or
        time drive. All other projections are feedback, and a bias or a background is neither.
    measure
        "net" takes the positive part of the summed input, as the thesis does. "exc" adds up the
        excitatory contributions before inhibition cancels them.
    over
        Dimensions to average over; `trial` and `time` by default.

    Returns
    -------
    xarray.Dataset
        The mean excitation from `input` and from `feedback`, and the masks `input_driven` and
        `feedback_driven`. A unit for which the two are equal, such as a silent one, is in neither.
    """
    require_dims(drives, ["source"], "the drive")
    if measure not in ("net", "exc"):
        raise RatesimError(f"measure must be 'net' or 'exc'; got {measure!r}.")
    sources = [str(name) for name in drives.source.values]
    for name in as_names(inputs or []):
        if name not in sources:
            raise RatesimError(f"'{name}' is no source of this drive. {suggest(name, sources)}")
    is_external = drives.external.values if "external" in drives.coords else False
    is_input = _stimuli(drives) if inputs is None else np.isin(sources, as_names(inputs))
    is_feedback = ~(is_input | is_external)
    if not (is_input.any() and is_feedback.any()):
        raise RatesimError(
            f"Roles need both a stimulus and feedback among the sources ({', '.join(sources)}). "
            "Name those that are the stimulus with inputs=."
        )
    averaged = averaged_dims(drives, over, ["trial", "time"])
    means = {
        side: drives[measure]
        .isel(source=chosen)
        .sum("source", skipna=False)
        .clip(min=0)
        .mean(averaged, skipna=False)
        for side, chosen in (("input", is_input), ("feedback", is_feedback))
    }
    result = xr.Dataset(means).compute()
    given, fed_back = result.input, result.feedback
    masks = xr.Dataset({"input_driven": given > fed_back, "feedback_driven": fed_back > given})
    result = with_units(result, drives.exc)
    return result.assign(with_units(masks, None)).assign_attrs(drives.attrs, measure=measure)


def _stimuli(drives: xr.Dataset) -> np.ndarray:
    """Beside other stimuli, one that never changes may be a bias. Then none is chosen."""
    given = drives.coords["is_stimulus" if "is_stimulus" in drives.coords else "external"].values
    if given.sum() < 2:
        return given
    chosen, dims = drives.net.isel(source=given), averaged_dims(drives, None, ["trial", "time"])
    changes = chosen.max(dims) > chosen.min(dims)
    return given & changes.any([dim for dim in changes.dims if dim != "source"]).values.all()


def median_roles(
    preactivation: xr.DataArray,
    labels: ArrayLike,
    *,
    dim: str = "trial",
    threshold: float = 2.576,
) -> xr.Dataset:
    """Find units whose median preactivation for some class is far from zero (Ali et al. 2021).

    The robust deviation is the median absolute deviation, scaled to equal the standard deviation
    of normal data. It is the spread over trials, not a standard error, so more trials do not make
    more units pass.

    Parameters
    ----------
    preactivation
        Values at one time, over `dim` and units.
    labels
        The class of each trial.

    Returns
    -------
    xarray.Dataset
        Over `label`: `median`, `deviation` and the mask `selective`, true where
        abs(median) > threshold * deviation. `predictive` is true where any class is.
    """
    require_dims(preactivation, [dim], "the preactivation")
    classes = np.asarray(along(labels, preactivation, dim, "The labels"))
    if classes.shape != (preactivation.sizes[dim],):
        raise RatesimError(
            f"Give one label for each of the {preactivation.sizes[dim]} samples along '{dim}'; "
            f"the labels have shape {classes.shape}."
        )
    names, counts = np.unique(classes, return_counts=True)
    if counts.min() < 2:
        raise RatesimError(f"Class {names[counts.argmin()]} has one trial, and so no deviation.")
    samples = preactivation.compute()
    rows = []
    for name in names:
        group = samples.isel({dim: classes == name})
        deviation = group.reduce(stats.median_abs_deviation, dim, scale="normal")
        rows.append(xr.Dataset({"median": group.median(dim, skipna=False), "deviation": deviation}))
    result = xr.concat(rows, "label", data_vars="all", coords="minimal", compat="override")
    result = with_units(result, preactivation).assign_coords(label=names)
    selective = (abs(result["median"]) > threshold * result.deviation).drop_attrs(deep=False)
    result = result.assign(selective=selective, predictive=selective.any("label"))
    return result.assign_attrs(threshold=threshold)
