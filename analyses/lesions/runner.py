"""Run many lesions of one network on the same trials, a bounded number at a time."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ratesim.analyses.labelled import as_names
from ratesim.description.lesions import lesion_mask
from ratesim.errors import RatesimError, suggest
from ratesim.units import magnitude_in, unit_label, unmasked

if TYPE_CHECKING:
    from ratesim import Network, Population

Measure = Callable[[xr.DataTree], xr.DataArray | float]
# Row-major unit numbers for each lesioned population, and None for each lesioned projection.
Cut = dict[str, np.ndarray | None]

BATCH_DIM = "lesion_in_batch"
LARGEST_BATCH = 256
# A run holds working arrays beside its recording.
MEMORY_PER_RECORDED_BYTE = 3


class LesionRunner:
    """Measures the intact network once, and then any number of lesions."""

    def __init__(
        self,
        net: Network,
        measure: Measure,
        duration: Any,
        onset: Any,
        memory: float,
        run_options: dict[str, Any],
    ) -> None:
        if "to" in run_options:
            raise RatesimError("A lesion study keeps only its measure, so it does not take to=.")
        self.net, self.measure, self.duration = net, measure, duration
        self.onset = float(magnitude_in(0 if onset is None else onset, net.clock.unit, "onset"))
        span = net.clock.time(net.clock.count(duration, "The duration"))
        if self.onset < 0 or self.onset >= span:
            raise RatesimError(f"onset={onset} lies outside the run, so no lesion would act.")
        self.options = {"progress": False, **run_options}
        rec = net.run(duration, **self.options)
        self.start = net.clock.time(rec["final"].attrs["step"]) - span
        if (shared := self.options.get("shared_noise")) is not None:
            self.options["shared_noise"] = [*as_names(shared), BATCH_DIM]
        self.intact = self._measured(rec)
        fitting = memory // (MEMORY_PER_RECORDED_BYTE * _bytes_held(rec))
        self.batch_size = int(np.clip(fitting, 1, LARGEST_BATCH))

    def measure_each(self, cuts: Iterable[Cut]) -> Iterator[xr.DataArray]:
        """The measure under each lesion in turn."""
        waiting = iter(cuts)
        while batch := list(islice(waiting, self.batch_size)):
            measures = self._run(batch)
            # A tree's nodes refer to each other, so only the collector frees a recording.
            gc.collect()
            yield from measures

    def _run(self, batch: list[Cut]) -> list[xr.DataArray]:
        lesioned = self.net
        for name in dict.fromkeys(name for cut in batch for name in cut):
            lesioned = lesioned.lesion(name, self._mask(name, batch))
        rec = lesioned.run(self.duration, **self.options)
        # The measure sees one lesion at a time, so that no reduction can mix them.
        measures = [self._measured(rec.isel({BATCH_DIM: k}, drop=True)) for k in range(len(batch))]
        # A batch may add in another order than the intact run did, and rounding is no effect.
        rounding = 16 * np.finfo(rec.attrs["precision"]).eps * abs(self.intact)
        return [m.where(~(abs(m - self.intact) <= rounding), self.intact) for m in measures]

    def _measured(self, rec: xr.DataTree) -> xr.DataArray:
        value = self.measure(rec)
        if not isinstance(value, xr.DataArray | float | int | np.number):
            raise RatesimError(
                f"The measure must return a DataArray or a number, not {type(value).__name__}."
            )
        # astype copies: a view would keep the whole recording alive.
        return xr.DataArray(value).astype(float, copy=True)

    def _mask(self, name: str, batch: list[Cut]) -> xr.DataArray:
        coords = {BATCH_DIM: np.arange(len(batch))}
        if name in self.net.synapses:
            mask = xr.DataArray([name in cut for cut in batch], coords=coords)
        else:
            population = self.net.populations[name]
            flat = np.zeros((len(batch), population.size), bool)
            for row, cut in zip(flat, batch, strict=True):
                row[cut.get(name, [])] = True
            shaped = flat.reshape(-1, *population.shape)
            mask = xr.DataArray(shaped, coords=coords, dims=(BATCH_DIM, *population.dims))
        if not self.onset:
            return mask
        attrs = {"units": unit_label(self.net.clock.unit)}
        time = xr.DataArray([0.0, self.start + self.onset], dims="time", attrs=attrs)
        return mask & xr.DataArray([False, True], coords={"time": time})


def _bytes_held(rec: xr.DataTree) -> int:
    """Unlike `nbytes`, this counts a constant once, however often a recording repeats it."""
    arrays = [array.values for node in rec.subtree for array in node.data_vars.values()]
    return 1 + sum(
        a.itemsize * int(np.prod(a.shape, where=np.not_equal(a.strides, 0))) for a in arrays
    )


def as_cut(net: Network, lesion: Any) -> Cut:
    """Read a lesion given as a name, as (name, units), or as a mapping of names to units."""
    if isinstance(lesion, str):
        lesion = {lesion: None}
    elif isinstance(lesion, tuple) and len(lesion) == 2 and isinstance(lesion[0], str):
        lesion = dict([lesion])
    if not isinstance(lesion, Mapping) or not lesion:
        raise RatesimError(
            "A lesion is a name, a pair (population, units), or a mapping from names to units; "
            f"got {type(lesion).__name__}."
        )
    cut: Cut = {}
    for name, units in lesion.items():
        if name not in net.synapses:
            cut[name] = unit_numbers(population_of(net, name), units)
        elif units is None:
            cut[name] = None
        else:
            raise RatesimError(f"'{name}' is a projection: it is lesioned whole, without units.")
    return cut


def population_of(net: Network, name: str) -> Population:
    """A population by name."""
    if name not in net.populations:
        known = [*net.populations, *net.synapses]
        raise RatesimError(f"The network has no population '{name}'. {suggest(name, known)}")
    return net.populations[name]


def per_unit(population: Population, values: Any, what: str) -> np.ndarray:
    """One value for each unit, in row-major order."""
    if not isinstance(values, xr.DataArray) or set(values.dims) & set(population.dims):
        is_flat = np.ndim(values) == 1 < len(population.dims) and not hasattr(values, "dims")
        values = values if is_flat else population.layout.fixed_value(values, what)
    array = np.asarray(unmasked(values, what))
    if array.shape not in (population.shape, (population.size,)):
        raise RatesimError(
            f"{what} needs one value for each unit of '{population.name}', in shape "
            f"{population.shape}; got {array.shape}."
        )
    return array.ravel()


def unit_numbers(population: Population, units: Any) -> np.ndarray:
    """The distinct units that indices, a slice or a boolean mask select."""
    mask = lesion_mask(population, units)
    if mask.dims != population.dims:
        raise RatesimError(
            f"A lesion of '{population.name}' in a study has one mask over {population.dims}, not "
            f"over {mask.dims}. Give each lesion its own label, and its start as onset=."
        )
    return np.flatnonzero(np.broadcast_to(mask.values, population.shape))
