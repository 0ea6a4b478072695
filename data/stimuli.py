"""Steps, pulses, sinusoids and gratings, as labelled arrays that `inputs=` accepts.

Times are quantities such as ``100 * ms``, or plain numbers in the unit of `dt`. An amplitude, and
most other arguments, may be a DataArray: over the population's units for a pattern, or over a new
dimension with a coordinate for a sweep. Stimuli add, subtract and multiply as functions of time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pint
import xarray as xr

from ratesim.data.arithmetic import Stimulus, combine, plain, rounded
from ratesim.errors import RatesimError


def step(start: Any, amplitude: Any = 1.0, *, baseline: Any = 0.0) -> xr.DataArray:
    """`baseline` until `start`, and `baseline + amplitude` from then on."""
    (begin,), unit = _in_one_unit(start=start)
    time = _edges([begin], unit)
    return _scaled(time >= _rounded(begin), amplitude, baseline)


def pulse(
    start: Any,
    duration: Any,
    amplitude: Any = 1.0,
    *,
    baseline: Any = 0.0,
    period: Any = None,
    count: int = 1,
) -> xr.DataArray:
    """`baseline + amplitude` from `start` for `duration`, and `baseline` at all other times.

    With `period` and `count` it is a train of pulses, `period` from one onset to the next.
    """
    if not isinstance(count, int | np.integer) or count < 1 or (count > 1) != (period is not None):
        raise RatesimError("A train of pulses needs both a period and a whole count of 2 or more.")
    (begin, length, gap), unit = _in_one_unit(
        start=start, duration=duration, period=duration if period is None else period
    )
    if (length <= 0).any() or (gap < length).any():
        raise RatesimError("A pulse's duration must be positive, and no longer than its period.")
    onsets = begin + gap * xr.DataArray(np.arange(count), dims="pulse_number")
    onsets, offsets = _rounded(onsets), _rounded(onsets + length)
    time = _edges([onsets, offsets], unit)
    return _scaled(((time >= onsets) & (time < offsets)).any("pulse_number"), amplitude, baseline)


def staircase(times: Any, values: Any) -> xr.DataArray:
    """Each of `values` from its time to the next. Before the first, the parameter's own value."""
    starts, time_unit = _in_one_unit(**{f"times[{k}]": time for k, time in enumerate(times)})
    levels, unit = _in_one_unit(**{f"values[{k}]": value for k, value in enumerate(values)})
    if not starts or len(starts) != len(levels):
        raise RatesimError(f"Give one value for each time; got {len(levels)} for {len(starts)}.")
    if any(start.ndim for start in starts) or (np.diff(np.array(starts)) <= 0).any():
        raise RatesimError("The times of a staircase must be single times in increasing order.")
    time = xr.Variable("time", _rounded(xr.DataArray(np.array(starts))).values, time_unit)
    joined = xr.concat(xr.broadcast(*levels), "time").assign_coords(time=time)
    return Stimulus(joined.assign_attrs(unit))


def sinusoid(
    frequency: Any,
    duration: Any,
    dt: Any,
    amplitude: Any = 1.0,
    *,
    baseline: Any = 0.0,
    phase: Any = 0.0,
) -> xr.DataArray:
    """``baseline + amplitude * sin(2 pi frequency t + phase)``, sampled every `dt`.

    After `duration` it is `baseline`.
    """
    cycles, time = _cycles(frequency, duration, dt)
    wave = xr.apply_ufunc(np.sin, 2 * np.pi * cycles + _radians(phase, "phase"))
    return _scaled(_ended(wave, time), amplitude, baseline)


def grating(
    shape: Sequence[int],
    wavelength: Any,
    *,
    orientation: Any = 0.0,
    phase: Any = 0.0,
    amplitude: Any = 1.0,
    baseline: Any = 0.0,
    frequency: Any = None,
    duration: Any = None,
    dt: Any = None,
    dims: Sequence[str] = ("y", "x"),
) -> xr.DataArray:
    """A sinusoidal grating on a sheet, static or drifting.

    The value is ``baseline + amplitude * cos(2 pi (u / wavelength - frequency t) + phase)``, with
    ``u = x cos(orientation) - y sin(orientation)`` in units from the centre of the sheet. Rows are
    displayed downwards, so the grating turns anticlockwise.

    Parameters
    ----------
    orientation, phase
        In radians, unless they state a unit. The orientation is the direction across the bars: at
        0 they are vertical, and drift towards +x.
    frequency, duration, dt
        Give all three for a drifting grating, which is sampled every `dt`, and is `baseline`
        after `duration`.
    """
    if np.shape(shape) != (2,) or len(dims) != 2:
        raise RatesimError(f"A grating needs a sheet's (rows, columns); got {shape} over {dims}.")
    spacing, unit = _split(wavelength, "wavelength")
    if unit is not None or (spacing <= 0).any():
        raise RatesimError("wavelength must be a positive plain number: units for each cycle.")
    y, x = (
        xr.DataArray(np.arange(size) - (size - 1) / 2, dims=dim)
        for size, dim in zip(shape, dims, strict=True)
    )
    theta = _radians(orientation, "orientation")
    cycles = (x * np.cos(theta) - y * np.sin(theta)) / spacing
    drift = [value is not None for value in (frequency, duration, dt)]
    if any(drift) and not all(drift):
        raise RatesimError("A drifting grating needs all of frequency, duration and dt.")
    if all(drift):
        passed, time = _cycles(frequency, duration, dt)
        cycles = cycles - passed
    wave = xr.apply_ufunc(np.cos, 2 * np.pi * cycles + _radians(phase, "phase"))
    wave = _ended(wave, time) if all(drift) else wave
    return _scaled(wave, amplitude, baseline).transpose(..., *dims)


def _split(value: Any, name: str) -> tuple[xr.DataArray, Any]:
    """Plain labelled numbers, and their unit or None."""
    if isinstance(value, pd.Series | pd.DataFrame) and all(axis.name for axis in value.axes):
        value = xr.DataArray(value, attrs=value.attrs)
    value, unit = plain(value)
    if not isinstance(value, xr.DataArray | int | float | np.number) and (
        not isinstance(value, np.ndarray) or value.ndim
    ):
        raise RatesimError(
            f"{name} must be a number, a quantity or a DataArray. Label several values: "
            "xr.DataArray(values, dims='unit') for one a unit, or "
            "xr.DataArray(values, coords={'level': values}) for a sweep."
        )
    numbers = (value if isinstance(value, xr.DataArray) else xr.DataArray(value)).astype(float)
    numbers.attrs = {}
    if not np.isfinite(numbers.values).all():
        raise RatesimError(f"{name} must be finite.")
    return numbers, unit


def _converted(numbers: xr.DataArray, unit: Any, wanted: Any, problem: str) -> xr.DataArray:
    if unit is None and wanted is None:
        return numbers
    if unit is None or wanted is None or not unit.is_compatible_with(wanted):
        raise RatesimError(problem)
    return numbers * (1.0 * unit).to(wanted).magnitude


def _in_one_unit(**values: Any) -> tuple[list[xr.DataArray], dict[str, str]]:
    """All values in the first unit among them, and that unit as attributes. 0 needs no unit."""
    parts = {name: _split(value, name) for name, value in values.items()}
    first, wanted = next(((n, u) for n, (_, u) in parts.items() if u is not None), ("", None))
    converted = [
        _converted(numbers, unit, wanted, f"{first} is in {wanted}, so {name} needs such a unit.")
        if numbers.any()
        else numbers
        for name, (numbers, unit) in parts.items()
    ]
    return converted, {} if wanted is None else {"units": f"{wanted:~}"}


def _radians(value: Any, name: str) -> xr.DataArray:
    numbers, unit = _split(value, name)
    return numbers if unit is None else _converted(numbers, unit, "rad", f"{name} is no angle.")


def _rounded(times: xr.DataArray) -> xr.DataArray:
    return times.copy(data=rounded(times.values))


def _time_axis(values: np.ndarray, unit: dict[str, str]) -> xr.DataArray:
    if unit and not pint.get_application_registry().Unit(unit["units"]).is_compatible_with("s"):
        raise RatesimError(f"Expected a time, not a value in {unit['units']}.")
    return xr.DataArray(values, coords={"time": ("time", values, unit)})


def _edges(times: list[xr.DataArray], unit: dict[str, str]) -> xr.DataArray:
    """Time 0, and every time at which the stimulus changes."""
    values = np.unique(np.concatenate([[0.0], *(_rounded(t).values.ravel() for t in times)]))
    if values[0] < 0:
        raise RatesimError("A stimulus cannot start before time 0.")
    return _time_axis(values, unit)


def _cycles(frequency: Any, duration: Any, dt: Any) -> tuple[xr.DataArray, xr.Variable]:
    """The number of cycles that have passed at each sample and at the end, and those times."""
    (gap, length), unit = _in_one_unit(dt=dt, duration=duration)
    if gap.ndim or length.ndim or not 0 < gap <= length:
        raise RatesimError("dt and duration must be single times, with 0 < dt <= duration.")
    samples = np.arange(np.ceil(float(length / gap) - 1e-9)) * float(gap)
    time = _time_axis(rounded(np.append(samples, length)), unit)
    rate = _converted(
        *_split(frequency, "frequency"),
        f"1/{unit['units']}" if unit else None,
        "Give frequency and times both with units (Hz and ms), or both as plain numbers.",
    )
    if (abs(rate) * gap > 0.5).any():
        raise RatesimError("The frequency leaves under 2 samples a cycle: use a smaller dt.")
    fastest = float(abs(rate).max())
    known = {"duration": time.values[-1], "briefest": 0.5 / fastest if fastest else np.inf}
    return rate * time, xr.Variable("time", time.values, unit | known)


def _ended(wave: xr.DataArray, time: xr.Variable) -> xr.DataArray:
    return wave.where(time < time[-1], 0.0).assign_coords(time=time)


def _scaled(waveform: xr.DataArray, amplitude: Any, baseline: Any) -> xr.DataArray:
    """The amplitude and the baseline may be stimuli themselves."""
    (size, offset), unit = _in_one_unit(amplitude=amplitude, baseline=baseline)
    result = combine(np.add, combine(np.multiply, Stimulus(waveform), size), offset)
    return result.assign_attrs(unit)
