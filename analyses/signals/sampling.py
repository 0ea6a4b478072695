"""The even grid of times on which a signal was sampled."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ratesim.analyses.labelled import require_dims
from ratesim.errors import RatesimError
from ratesim.units import ONE, Unit, magnitude_in, parse_unit, second


class Sampling(NamedTuple):
    interval: float
    unit: Unit
    length: int

    @classmethod
    def of(cls, x: xr.DataArray) -> "Sampling":
        """Without a time coordinate, time counts samples."""
        require_signal(x)
        times, unit = x["time"].values, parse_unit(x["time"].attrs.get("units", "1"))
        if times.dtype.kind in "mM":
            times, unit = (times - times[0]) / np.timedelta64(1, "s"), second
        interval = float(times[-1] - times[0]) / (len(times) - 1)
        if not (interval > 0 and np.allclose(np.diff(times), interval, rtol=1e-3, atol=0)):
            raise RatesimError("The signal's times must rise in even steps. Use .interp(time=...).")
        return cls(interval, unit, len(times))

    def samples_in(self, span: Any, what: str, least: int) -> int:
        """The nearest number of samples in a span of time."""
        like = what if self.unit == ONE else f"{what}, like the signal's time,"
        exact = magnitude_in(span, self.unit, like) / self.interval
        if exact.ndim or not least - 1e-6 <= exact < self.length + 0.5:
            raise RatesimError(
                f"{what} must span from {least} to the signal's {self.length} samples, but {span} "
                f"is {np.round(exact, 2)}."
            )
        return round(float(exact))


def require_signal(x: Any) -> None:
    require_dims(x, ["time"], "the signal")
    if not isinstance(x, xr.DataArray):
        raise RatesimError("Give one variable as the signal, such as rec['E'].r.")
    if x.sizes["time"] < 2:
        raise RatesimError("The signal needs at least two samples in time.")
