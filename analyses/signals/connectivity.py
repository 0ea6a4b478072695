"""Correlations between the signals of units, and how they change over time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ratesim.analyses.labelled import as_names, require_dims
from ratesim.analyses.signals.sampling import Sampling, require_signal
from ratesim.errors import RatesimError

Dims = str | Sequence[str] | None


def functional_connectivity(x: Any, dim: Dims = None) -> Any:
    """Pearson's correlation over time between all units, over (`post`, `pre`).

    Other dimensions are kept. A unit that never changes has NaN.

    Parameters
    ----------
    x
        A signal such as ``rec["E"].r``. A torch tensor of (..., time, unit) gives a tensor, through
        which gradients flow.
    dim
        The dimensions that number the units. By default those after `time`, as in a recording.
    """
    if hasattr(x, "detach"):
        if dim is not None or x.ndim < 2:
            raise RatesimError("A tensor is read as (..., time, unit), and takes no dim=.")
        return _correlations(x)
    values, others, dims = _by_unit(x, dim)
    labels = others.coords.to_dataset().coords
    matrix = xr.DataArray(_correlations(values), labels, (*others.dims, "post", "pre"))
    if len(dims) == 1:
        own = x[dims[0]]
        return matrix.rename("correlation").assign_coords(
            {end: (end, own.values, own.attrs) for end in ("post", "pre")}
        )
    numbers = np.arange(values.shape[-1])
    return matrix.rename("correlation").assign_coords(post=numbers, pre=numbers)


def fcd(x: xr.DataArray, window: Any, step: Any, dim: Dims = None) -> xr.DataArray:
    """Functional connectivity dynamics, over (`window`, `other_window`).

    Each entry correlates the functional connectivities of two sliding windows, over the pairs of
    different units. Windows are labelled by their first time.

    Parameters
    ----------
    x, dim
        As for `functional_connectivity`, but labelled.
    window, step
        The length of a window, and the time from one to the next. Both are rounded to samples.
    """
    sampling = Sampling.of(x)
    length, stride = sampling.samples_in(window, "window", 3), sampling.samples_in(step, "step", 1)
    values, others, _ = _by_unit(x, dim)
    if values.shape[-1] < 3:
        raise RatesimError("fcd correlates the pairs of units, so it needs at least three units.")
    firsts, pairs = (
        range(0, sampling.length - length + 1, stride),
        np.triu_indices(values.shape[-1], 1),
    )
    patterns = [_correlations(values[..., k : k + length, :])[..., *pairs] for k in firsts]
    times, ends = x["time"][list(firsts)], ("window", "other_window")
    labels = others.coords.to_dataset().coords
    matrix = xr.DataArray(_correlations(np.stack(patterns, -1)), labels, (*others.dims, *ends))
    return matrix.rename("fcd").assign_coords({e: (e, times.values, times.attrs) for e in ends})


def _by_unit(x: xr.DataArray, dim: Dims) -> tuple[np.ndarray, xr.DataArray, list[str]]:
    """The values as (..., time, unit), an array over the other dimensions, and the units' dims."""
    require_signal(x)
    names = [str(name) for name in x.dims]
    dims = names[names.index("time") + 1 :] if dim is None else as_names(dim)
    dims = names[:1] if not dims and len(names) == 2 else dims
    if not dims or "time" in dims or (dim is None and "trial" in dims):
        raise RatesimError(f"Say with dim= which of the dimensions {names} number the units.")
    require_dims(x, dims, "the signal")
    ordered = x.transpose(..., "time", *dims)
    others = ordered.isel(dict.fromkeys(["time", *dims], 0), drop=True)
    return np.asarray(ordered, np.float64).reshape(*others.shape, x.sizes["time"], -1), others, dims


@np.errstate(invalid="ignore")
def _correlations(values: Any) -> Any:
    """Between the columns, in what NumPy and torch have in common."""
    shifted = values - values[..., :1, :]  # so that a constant is exactly zero
    centred = shifted - shifted.mean(-2)[..., None, :]
    scaled = centred / ((centred**2).sum(-2) ** 0.5)[..., None, :]
    return scaled.swapaxes(-1, -2) @ scaled
