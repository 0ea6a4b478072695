"""`Stimulus`: a DataArray whose arithmetic is that of functions of time."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pint
import xarray as xr

from ratesim.errors import RatesimError

# Sums of times are rounded to this many digits, so that 0.1 + 0.2 falls on the step at 0.3.
TIME_DIGITS = 12

_units = pint.get_application_registry()
_SUMS = {"add", "subtract", "maximum", "minimum", "fmax", "fmin", "hypot", "remainder"}
_TESTS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
# What the time coordinate of sampled stimuli remembers, in its own unit.
_TIMES_IN_ATTRS = ("duration", "briefest", "bare_times")


def outranks_quantities(cls: type) -> Any:
    """Have pint leave `quantity * array` to this subclass, as it does to DataArray itself."""
    upcast: Any = pint.compat.upcast_type_map
    upcast[f"{cls.__module__}.{cls.__qualname__}"] = cls
    return cls


def _operators(ufunc: np.ufunc) -> tuple[Any, Any]:
    def forward(self: "Stimulus", other: Any) -> Any:
        return combine(ufunc, self, other)

    def reflected(self: "Stimulus", other: Any) -> Any:
        return combine(ufunc, other, self)

    return forward, reflected


def _still_a_stimulus(method: Callable[..., xr.DataArray]) -> Any:
    def wrapped(self: "Stimulus", *args: Any, **options: Any) -> Any:
        return Stimulus(method(self, *args, **options))

    return wrapped


@outranks_quantities
class Stimulus(xr.DataArray):
    """Each value holds until the next. Arithmetic keeps the times and units of both sides."""

    __slots__ = ()
    __pandas_priority__ = 5000  # above a DataFrame's

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __pow__, __rpow__ = _operators(np.power)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lt__, __gt__ = _operators(np.less)
    __le__, __ge__ = _operators(np.less_equal)
    __eq__, __ne__ = _operators(np.equal)[0], _operators(np.not_equal)[0]
    # The times may change, so these make a new array.
    __iadd__, __isub__, __imul__, __itruediv__ = __add__, __sub__, __mul__, __truediv__

    astype = _still_a_stimulus(xr.DataArray.astype)
    clip = _still_a_stimulus(xr.DataArray.clip)
    fillna = _still_a_stimulus(xr.DataArray.fillna)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc.nout == 1 and not ufunc.signature:
            if len(inputs) == 2:
                return combine(ufunc, *inputs)
            return Stimulus(ufunc(xr.DataArray(self)))
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def where(self, cond: Any, *args: Any, **options: Any) -> Any:
        own = xr.DataArray(self)
        if _is_timed(own) and isinstance(cond, xr.DataArray) and _is_timed(cond):
            own, cond = _on_common_times(self, cond)
        return Stimulus(own.where(cond, *args, **options))

    def reindex(self, indexers: Any = None, *args: Any, **options: Any) -> Any:
        """As for any DataArray, but times in another unit are converted."""
        own, time = xr.DataArray(self), {**(indexers or {}), **options}.get("time")
        if time is None or not _is_timed(own):
            return Stimulus(own.reindex(indexers, *args, **options))
        attrs = _time(self, getattr(time, "attrs", {}).get("units"))[1]
        own = own.assign_coords(time=("time", _time(self, attrs.get("units"))[0], attrs))
        result = own.reindex(indexers, *args, **options)
        return Stimulus(result.assign_coords(time=("time", result.time.values, attrs)))

    def briefest_excursion(self) -> float:
        """The shortest time for which it goes one way before it turns back. A run's dt must fit."""
        if "briefest" in self.time.attrs:
            return float(self.time.attrs["briefest"])
        levels = plain(self)[0].transpose(..., "time").values.astype(float)
        jumps = np.diff(levels.reshape(-1, self.sizes["time"]), prepend=0)
        jumps[np.abs(jumps) <= 1e-12 * np.abs(levels).max()] = 0
        rows, places = np.nonzero(jumps)
        turns = (np.diff(rows) == 0) & (np.diff(np.sign(jumps[rows, places])) != 0)
        turns &= (places[:-1] > 0) | (levels.reshape(jumps.shape)[rows[1:], places[1:]] == 0)
        return float(np.diff(self.time.values[places])[turns].min(initial=np.inf))


def rounded(times: np.ndarray) -> np.ndarray:
    digits = [float(f"{time:.{TIME_DIGITS}g}") for time in np.ravel(times)]
    return np.reshape(digits, np.shape(times))


def plain(value: Any) -> tuple[Any, Any]:
    """The magnitude of a number, quantity or DataArray, and its unit or None."""
    if isinstance(value, pint.Unit):
        return 1.0, value
    if isinstance(value, pint.Quantity):
        return value.magnitude, value.units
    if not isinstance(value, xr.DataArray):
        return value, None
    if isinstance(value.data, pint.Quantity):
        return value.copy(data=value.data.magnitude), value.data.units
    is_bare = value.attrs.get("units", "1") in ("", "1", "dimensionless")
    return value, None if is_bare else _units.Unit(value.attrs["units"])


def combine(ufunc: np.ufunc, left: Any, right: Any) -> Any:
    """`ufunc` of two operands at every time at which either changes."""
    if any(isinstance(value, xr.Dataset | xr.DataTree | str | None) for value in (left, right)):
        return NotImplemented
    (left, left_unit), (right, right_unit) = plain(left), plain(right)
    left = _labelled(left, like=right)
    right = _labelled(right, like=left)
    left_factor, right_factor, unit = _units_of(ufunc, left, left_unit, right, right_unit)
    _check_labels(left, right)
    if _is_timed(left) and _is_timed(right):
        left, right = _on_common_times(left, right)
    operands = [
        xr.DataArray(value if factor == 1 else xr.DataArray(value) * factor)
        for value, factor in ((left, left_factor), (right, right_factor))
    ]
    with np.errstate(all="ignore"):
        result = xr.apply_ufunc(ufunc, *operands, join="inner", keep_attrs=True, dask="allowed")
    result.attrs = {} if unit is None else {"units": f"{unit:~}"}
    for operand in operands:
        if _is_timed(operand):
            result = result.assign_coords(time=operand.time.variable)
    return Stimulus(result.rename(None))


def _is_timed(array: xr.DataArray) -> bool:
    return "time" in array.indexes


def _labelled(value: Any, like: Any) -> xr.DataArray:
    """An operand as a DataArray. Samples without times take those of a sampled stimulus."""
    if isinstance(value, pd.Series | pd.DataFrame):
        if any(axis.name is None for axis in value.axes):
            raise RatesimError("Name the axes of a pandas table, as in .rename_axis('unit').")
        value = xr.DataArray(value)
    elif isinstance(value, xr.Variable):
        value = xr.DataArray(value)
    elif not isinstance(value, xr.DataArray):
        if np.ma.is_masked(value):
            raise RatesimError("A stimulus cannot be combined with masked entries. Use .filled(0).")
        value = np.asarray(value)
        if value.dtype.kind not in "fiubc" or value.ndim > np.ndim(like):
            raise RatesimError("A stimulus combines with numbers, quantities and DataArrays.")
        value = xr.DataArray(value, dims=like.dims[like.ndim - value.ndim :] if value.ndim else ())
        value = value.squeeze([d for d, n in value.sizes.items() if n == 1])
    if "time" not in value.dims or _is_timed(value) or "time" not in getattr(like, "indexes", ()):
        return value
    time, count = like.time.variable, value.sizes["time"]
    is_even = len(time) > 3 and np.ptp(np.diff(time.values[:-1])) < 1e-6 * float(time[1] - time[0])
    if (
        not (is_even or "duration" in time.attrs)
        or len(time) - _closes(like) > count
        or count > len(time)
    ):
        raise RatesimError(
            f"{count} samples without times do not line up with the stimulus. Give them a time "
            "coordinate, as in xr.DataArray(values, coords={'time': times})."
        )
    return value.assign_coords(time=time[:count])


def _closes(array: xr.DataArray) -> bool:
    """Whether its last sample is only the return to its baseline."""
    return bool(array.time.attrs.get("duration") == array.time.values[-1])


def _check_labels(left: xr.DataArray, right: xr.DataArray) -> None:
    """xarray would keep only the labels that both have."""
    for dim in set(left.dims) & set(right.dims) - {"time"}:
        differ = left.sizes[dim] != right.sizes[dim]
        if differ or (
            dim in left.indexes
            and dim in right.indexes
            and {*left.indexes[dim]} != {*right.indexes[dim]}
        ):
            raise RatesimError(
                f"The two stimuli have other labels along '{dim}'. Give both the same labels, or "
                "the dimensions different names."
            )


def _units_of(
    ufunc: np.ufunc, left: xr.DataArray, left_unit: Any, right: xr.DataArray, right_unit: Any
) -> tuple[float, float, Any]:
    """The factors for the two sides, and the unit of the result."""
    name, one = ufunc.__name__, _units.Unit("")
    if left_unit is None and right_unit is None:
        return 1, 1, None
    if name in _SUMS | _TESTS:
        unit = left_unit or right_unit
        if left_unit is None or right_unit is None:
            bare = left if left_unit is None else right
            if name in _TESTS or not bare.values.any():
                return 1, 1, None if name in _TESTS else unit
        elif right_unit.is_compatible_with(left_unit):
            return 1, (1.0 * right_unit).m_as(left_unit), None if name in _TESTS else unit
        raise RatesimError(
            f"Cannot {name} amplitudes in {left_unit or 'no unit'} and {right_unit or 'no unit'}. "
            "Give both a unit of one kind."
        )
    if name in ("multiply", "divide"):
        apply = operator.mul if name == "multiply" else operator.truediv
        product = apply(1.0 * (left_unit or one), 1.0 * (right_unit or one))
    elif name == "power" and right_unit is None and not right.ndim:
        return 1, 1, left_unit ** float(right) if right else None
    else:
        raise RatesimError(f"{name} needs amplitudes without a unit.")
    return (product.m_as(one), 1, None) if product.dimensionless else (1, 1, product.units)


def _time(array: xr.DataArray, unit: str | None) -> tuple[np.ndarray, dict[str, Any]]:
    """Its times and their attributes, converted if both it and `unit` state a unit."""
    times, attrs = array.time.values, dict(array.time.attrs)
    if times.dtype.kind == "m":
        times, attrs = times / np.timedelta64(1, "s"), {"units": "s"}
    if times.dtype.kind not in "fiu" or (np.diff(times) <= 0).any():
        raise RatesimError("The times of a stimulus must be numbers that increase.")
    if times.dtype.itemsize < 8:  # float32's 0.1 stands for 0.1
        times = times.astype(str).astype(float)
    if attrs.get("units") in ("", "1", "dimensionless"):
        del attrs["units"]
    if (
        unit in (None, "", "1")
        or "units" not in attrs
        or _units.Unit(unit) == _units.Unit(attrs["units"])
    ):
        return times, attrs
    if "bare_times" in attrs or not _units.Unit(unit).is_compatible_with(attrs["units"]):
        raise RatesimError(f"Cannot convert times to {unit}. Give every time a unit of time.")
    factor = _units.Quantity(1.0, attrs["units"]).m_as(unit)
    scaled = {k: float(rounded(attrs[k] * factor)) for k in _TIMES_IN_ATTRS if k in attrs}
    return rounded(times * factor), attrs | scaled | {"units": unit}


def _on_common_times(left: xr.DataArray, right: xr.DataArray) -> list[xr.DataArray]:
    """Both at the times of either. One that has not begun yet is 0."""
    stated = [_time(array, None)[1] for array in (left, right)]
    stated.sort(key=lambda attrs: "bare_times" not in attrs)
    unit = next((attrs["units"] for attrs in stated if "units" in attrs), None)
    sides = [(array, *_time(array, unit)) for array in (left, right)]
    union = np.union1d(sides[0][1], sides[1][1])
    # Times that differ by rounding are one time, which the last of them samples for all.
    is_last = np.append(np.diff(union) > 10.0 ** (1 - TIME_DIGITS) * np.abs(union[1:]), True)
    latest, times = union[is_last], union[np.roll(is_last, 1)]
    for (array, own, _), (other, others, _) in (sides, sides[::-1]):
        is_recording = "variable" in array.attrs  # which is compared at its own times
        if is_recording and _closes(other) and len(own) == len(others) - 1 == len(times) - 1:
            latest, times = latest[:-1], own
    time = xr.Variable("time", times, _joined_attrs(sides, times, unit))
    held = []
    for array, own, _ in sides:
        samples = np.searchsorted(own, latest, "right") - 1
        bare = xr.DataArray(array).drop_vars(
            [n for n, c in array.coords.items() if "time" in c.dims]
        )
        taken = bare.isel(time=np.maximum(samples, 0))
        if samples[0] < 0:
            taken = taken.where(xr.Variable("time", samples >= 0), taken.dtype.type(0))
        held.append(taken.assign_coords(time=time))
    return held


def _joined_attrs(
    sides: list[tuple[xr.DataArray, np.ndarray, dict[str, Any]]], times: np.ndarray, unit: Any
) -> Mapping[str, Any]:
    """What a run needs in order to check the joined times against its dt."""
    joined: dict[str, Any] = {"units": unit} if unit else {}
    stated = [attrs for _, _, attrs in sides]
    if ends := [attrs["duration"] for attrs in stated if "duration" in attrs]:
        joined["duration"] = max(ends)
    briefest, is_sampled = np.inf, False
    for array, own, attrs in sides:
        is_sampled |= "briefest" in attrs or (not isinstance(array, Stimulus) and len(own) > 8)
        if isinstance(array, Stimulus):
            converted = array.assign_coords(time=("time", own, attrs))
            briefest = min(briefest, converted.briefest_excursion())
    if is_sampled:  # from here on, its jumps do not tell pulses from samples
        joined["briefest"] = briefest
    # Times without a unit are in that of dt, which only the run can compare with `unit`.
    bare = [attrs["bare_times"] for attrs in stated if "bare_times" in attrs]
    on_one_grid = min(len(own) for _, own, _ in sides) >= max(9, len(times) - 1)
    if unit and not on_one_grid:
        bare += [own for _, own, attrs in sides if "units" not in attrs and own.any()]
    return joined | ({"bare_times": max(bare, key=np.size)} if bare else {})
