"""Power spectra."""

from typing import Any

import numpy as np
import scipy.signal
import xarray as xr

from ratesim.analyses.signals.sampling import Sampling
from ratesim.units import ONE, Hz, conversion, parse_unit, second, unit_label


def spectrum(x: xr.DataArray, segment: Any = None) -> xr.DataArray:
    """The one-sided power spectral density over `frequency`, by Welch's method.

    Its integral is the variance. Frequencies are in Hz, or in cycles per unit of a plain time.
    Other dimensions are kept.

    Parameters
    ----------
    x
        A signal over evenly spaced `time`, such as ``rec["E"].r``.
    segment
        The length in time of the half-overlapping Hann windows, whose inverse is the resolution.
        By default a quarter of the signal, but no less than 256 samples if it has that many.
    """
    sampling = Sampling.of(x)
    length = max(sampling.length // 4, min(sampling.length, 256))
    length = length if segment is None else sampling.samples_in(segment, "segment", 2)
    seconds = conversion(sampling.unit, second)
    interval = sampling.interval * (seconds or 1)
    power = xr.apply_ufunc(
        lambda values: scipy.signal.welch(values, 1 / interval, nperseg=length)[1],
        x.compute(),
        input_core_dims=[["time"]],
        output_core_dims=[["frequency"]],
        keep_attrs="drop_conflicts",
    )
    unit = Hz if seconds else ONE / sampling.unit
    frequency = xr.Variable(
        "frequency", np.fft.rfftfreq(length, interval), {"units": unit_label(unit)}
    )
    order = ["frequency" if dim == "time" else dim for dim in x.dims]
    power = power.assign_coords(frequency=frequency).transpose(*order).rename("power")
    own = x.attrs.get("units")
    power.attrs = {"units": unit_label(parse_unit(own) ** 2 / unit)} if own else {}
    return power
