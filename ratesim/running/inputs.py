"""Labelled inputs as flat arrays on the step grid."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr

from ratesim.backends.protocol import Feed
from ratesim.description.clock import Clock
from ratesim.description.connection import per_synapse, refuse_repeats
from ratesim.description.variables import Variable
from ratesim.errors import RatesimError
from ratesim.running.batch import Batch
from ratesim.units import (
    ONE,
    as_numbers,
    conversion,
    magnitude_in,
    ms,
    parse_unit,
    second,
    unit_label,
    with_unit,
)

ENDLESS = 2**60  # steps, for a run whose end is not known


@dataclass(frozen=True)
class Signal:
    """One input. Sample j holds from step `starts[j]`; without `starts` there is only one."""

    dims: tuple[str, ...]  # its batch dimensions, which the rows run over
    data: np.ndarray  # (rows, samples, size or 1)
    starts: np.ndarray | None = None

    def fixed(self, batch: Batch) -> np.ndarray:
        return self.data[batch.rows(self.dims), 0] if self.dims else self.data[:, 0]

    def preceded_by(self, value: np.ndarray, first_step: int) -> "Signal":
        """The same signal, with `value` until its first sample."""
        assert self.starts is not None
        if self.starts[0] <= first_step:
            return self
        rows, samples, size = len(self.data), self.data.shape[1], self.data.shape[2]
        data = np.empty((rows, samples + 1, max(size, value.shape[1])))
        data[:, 0], data[:, 1:] = value, self.data
        return replace(self, data=data, starts=np.insert(self.starts, 0, first_step))

    def unended(self) -> "Signal":
        """The same signal without its last sample."""
        assert self.starts is not None
        return replace(self, data=np.ascontiguousarray(self.data[:, :-1]), starts=self.starts[:-1])

    def feed(self, steps: range, rows: np.ndarray | None, dtype: np.dtype) -> Feed:
        """Only the samples that these steps read are converted."""
        assert self.starts is not None
        first, last = np.searchsorted(self.starts, [steps.start, steps.stop - 1], "right") - 1
        begins = np.maximum(self.starts[first : last + 1], steps.start)
        lengths = np.diff(begins, append=steps.stop)
        used = first + np.flatnonzero(lengths)
        samples = np.repeat(np.arange(len(used)), lengths[used - first])
        adjacent = used[-1] - used[0] == len(used) - 1
        data = self.data[:, used[0] : used[-1] + 1] if adjacent else self.data[:, used]
        return Feed(np.ascontiguousarray(data, dtype), rows, samples)


def read_signal(
    value: Any, variable: Variable, batch: Batch, clock: Clock, steps: range, what: str
) -> Signal:
    """Check a value against its variable, and add its batch dimensions to `batch`."""
    if not isinstance(value := variable.layout.labelled(value, what), xr.DataArray):
        return Signal((), _plain(value, variable, what).reshape(1, 1, -1))
    array = variable.layout.arrange(value, what)
    dims = tuple(str(d) for d in array.dims if d != "time" and d not in variable.layout.dims)
    batch.add(array, dims, what)
    array = array if array.dims[: len(dims)] == dims else array.transpose(*dims, ...)
    flat = variable.flat(magnitude_in(array, variable.unit, what))
    shape = prod(flat.shape[: len(dims)]), array.sizes.get("time", 1), flat.shape[-1]
    data = flat.reshape(shape)
    return Signal(
        dims, data, _starts(value, data, clock, steps, what) if "time" in array.dims else None
    )


def _plain(value: Any, variable: Variable, what: str) -> np.ndarray:
    if variable.wiring is not None:
        refuse_repeats(value, what)
    numbers = magnitude_in(value, variable.unit, what)
    if numbers.shape not in ((), variable.layout.shape):
        shaped = f"an array of shape {variable.layout.shape}, " if variable.layout.dims else ""
        dims = ("trial", "time", *variable.layout.dims)
        raise RatesimError(
            f"{what} must be a number, {shaped}or a DataArray, but has shape {numbers.shape}. Name "
            f"its dimensions, as in xr.DataArray(values, dims={dims})."
        )
    if variable.wiring is not None:
        return per_synapse(numbers, variable.wiring)
    return numbers.toarray() if scipy.sparse.issparse(numbers) else numbers


def _starts(
    array: xr.DataArray, data: np.ndarray, clock: Clock, steps: range, what: str
) -> np.ndarray:
    """The step from which each sample holds."""
    count = array.sizes["time"]
    if "time" not in array.coords or not count:
        if count != len(steps):
            raise RatesimError(
                f"{what} has {count} samples in time, but the run has {len(steps)} steps. Give it "
                "one sample a step, or a time coordinate."
            )
        return np.arange(steps.start, steps.stop)
    coordinate, label = array.coords["time"], f"The time of {what[0].lower()}{what[1:]}"
    if coordinate.dtype.kind == "m":
        seconds = with_unit(coordinate.values / np.timedelta64(1, "s"), second)
        times = magnitude_in(seconds, clock.unit, label)
    elif "units" in coordinate.attrs:
        times = magnitude_in(coordinate, clock.unit, f"{label}, like dt,")
    else:
        times = as_numbers(coordinate.values, label)
    if not (np.isfinite(times).all() and np.all(np.diff(times) > 0)):
        raise RatesimError(f"{label} must increase from sample to sample. Use .sortby('time').")
    exact = times.astype(np.float64) / clock.dt
    slack = np.minimum(1e-6 + 4 * np.finfo(times.dtype).eps * np.abs(exact), 0.4)
    if clock.unit != ONE and coordinate.dtype.kind != "m":
        _check_bare_times(coordinate.attrs, times, clock, steps, label)
    hint = "Its unit may be wrong: set the time coordinate's 'units' attribute."
    if exact[0] - slack[0] > steps.stop:
        raise RatesimError(
            f"{what} starts at {clock.describe(times[0])}, after the run's end at "
            f"{clock.describe(clock.time(steps.stop))}. {hint}"
        )
    holds = np.diff(exact) + slack[1:] + slack[:-1]
    if count > 1 and holds.min() < 1:
        brief = _briefest(data, holds) * clock.dt
        brief = min(brief, times[-1] - times[0]) if holds.sum() < 1 else brief
        if hasattr(array, "briefest_excursion"):  # only a stimulus can tell pulses from samples
            unit = coordinate.attrs.get("units")
            scale = conversion(parse_unit(unit), clock.unit) if unit else 1
            brief = min(brief, array.briefest_excursion() * scale)
        if brief / clock.dt + 2 * slack.max() < 1:
            raise RatesimError(
                f"{what} comes and goes in {clock.describe(float(f'{brief:.3g}'))}, within one "
                f"step of dt = {clock.describe(clock.dt)}. Use a smaller dt. {hint}"
            )
    return np.ceil(np.clip(exact - slack, -(2**62), 2**62)).astype(np.int64)


def _briefest(data: np.ndarray, holds: np.ndarray) -> float:
    """In steps, the shortest pulse that stands alone between long holds of one value."""
    around = np.pad(holds, 1, constant_values=np.inf)
    lone = np.flatnonzero(
        (holds < 1) & (np.minimum(around[:-2], around[2:]) >= np.maximum(1, 3 * holds))
    )
    before, during, after = data[:, np.maximum(lone - 1, 0)], data[:, lone], data[:, lone + 1]
    before = np.where(lone[:, None] == 0, 0 * before, before)
    return holds[lone[((before == after) & (during != after)).any(axis=(0, 2))]].min(initial=np.inf)


def _check_bare_times(
    attrs: Any, times: np.ndarray, clock: Clock, steps: range, label: str
) -> None:
    """Times without a unit are in that of dt, unless they only make sense in another."""
    if "units" in attrs:
        if "bare_times" not in attrs:  # which a sum of stimuli keeps of a side without a unit
            return
        if parse_unit(attrs["units"]) != clock.unit:
            raise RatesimError(
                f"{label} joins times in {attrs['units']} with times that have no unit, and so are "
                f"in {unit_label(clock.unit)}, like dt. Give those a unit before combining them."
            )
        times = np.atleast_1d(attrs["bare_times"])
    other = ms if clock.unit == second else second
    if _fits_better(times, conversion(other, clock.unit) or 1, clock, steps):
        within = ", within one step" if times[-1] < clock.dt else ""
        raise RatesimError(
            f"{label} has no unit, so like dt it would end at {clock.describe(times[-1])}{within}. "
            f"It seems to be in {other}s. Say which, as in array.time.attrs['units'] = "
            f"'{unit_label(other)}'."
        )


def _fits_better(times: np.ndarray, factor: float, clock: Clock, steps: range) -> bool:
    """Whether the times suit the run only when multiplied by `factor`."""
    if len(times) < 2 or times[-1] <= 0:
        return False
    share = times[-1] / clock.time(steps.stop)
    gaps = np.diff(times) / clock.dt
    spans_the_run = 0.25 <= share * factor <= 1.25
    if factor < 1:  # and as they are, the run would see next to nothing of them
        return spans_the_run and gaps.min() * factor > 0.999 and len(times) > 2
    if len(times) <= 8:  # a few whole numbers, or a pulse of one step, are how a kick is written
        is_kick = (times == np.round(times)).all() or abs(gaps.min() - 1) < 1e-6
        return spans_the_run and not is_kick
    gap = np.median(gaps)
    is_over_at_once = gap < 0.999 and share < 0.0101 and len(steps) < ENDLESS
    return bool(spans_the_run or is_over_at_once or (gap < 0.0051 and share < 0.5))


def with_times(value: Any, clock: Clock) -> Any:
    """An array whose times no longer depend on this clock, so that it suits another step."""
    if not isinstance(value, xr.DataArray) or "time" not in value.dims:
        return value
    if "time" not in value.coords:
        value = value.assign_coords(time=clock.time(np.arange(value.sizes["time"])))
    if value.time.dtype.kind == "m" or "units" in value.time.attrs:
        return value
    return value.assign_coords(time=value.time.assign_attrs(units=unit_label(clock.unit)))
