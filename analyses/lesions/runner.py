"""Run many lesions of one network on the same trials, a bounded number at a time."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from math import ceil
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ratesim.analyses.labelled import as_names
from ratesim.analyses.lesions.means import Windows
from ratesim.analyses.lesions.reading import Reading
from ratesim.description.lesions import lesion_mask
from ratesim.errors import RatesimError, suggest
from ratesim.running.at_once import NeedsValues, at_once, is_pure
from ratesim.running.trees import Nodes, element
from ratesim.units import magnitude_in, unit_label, unmasked

if TYPE_CHECKING:
    from ratesim import Network, Population

Measure = Callable[[xr.DataTree], xr.DataArray | float]
# Row-major unit numbers for each lesioned population, and None for each lesioned projection.
Cut = dict[str, np.ndarray | None]
Trees = list[weakref.ref[xr.DataTree]]

BATCH_DIM = "lesion_in_batch"
LARGEST_BATCH = 256
SHORTEST_WINDOW = 4  # steps, for their mean to be worth recording in their place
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
        self._memory, self._whole_bytes = memory, _bytes_held(rec)
        self._reading: Reading | None = None
        self._keys: list[str] = []
        self.intact = self._measure_intact(rec)
        self._windows = self._find_windows(rec)

    @property
    def batch_size(self) -> int:
        held = self._read_bytes if self._reading else self._whole_bytes
        held = self._window_bytes if self._windows else held
        return int(np.clip(self._memory // (MEMORY_PER_RECORDED_BYTE * held), 1, LARGEST_BATCH))

    def measure_each(self, cuts: Iterable[Cut]) -> Iterator[xr.DataArray]:
        """The measure under each lesion in turn."""
        waiting, size = iter(cuts), self.batch_size
        if count := length_hint(waiting):  # batches of one size reuse each other's memory
            size = ceil(count / ceil(count / size))
        while batch := list(islice(waiting, size)):
            trees: Trees = []
            measures = self._run(batch, trees)
            # A tree's nodes refer to each other, so only the collector frees a recording.
            for generation in (1, 2):
                if any(tree() is not None for tree in trees):
                    gc.collect(generation)
            yield from measures
            yield from self.measure_each(batch[len(measures) :])
            size = min(size, self.batch_size)

    def _measure_intact(self, rec: xr.DataTree) -> xr.DataArray:
        """Unless told what to record, this also finds out what the measure reads."""
        if self.options.get("record") is not None:
            return self._measured(rec)
        reading = Reading(rec)
        try:
            intact = self._measured(reading.watched(rec))
        except Exception:  # it may need plain arrays, as for writing to them
            return self._measured(rec)
        reading.forget()
        self._reading = reading
        read = [(owner, rec[owner][name]) for owner, name in sorted(reading.read)]
        self._keys = [f"{owner}.{array.attrs['variable']}" for owner, array in read]
        sampled = sum(_own_bytes(np.asarray(array)) for _, array in read)
        self._read_bytes = _bytes_held(rec.children["final"]) + sampled
        return intact

    def _find_windows(self, rec: xr.DataTree) -> Windows | None:
        """None unless the measure can do with the means of long windows."""
        if self.options.get("every") is not None or not is_pure(self.measure):
            return None
        with suppress(NeedsValues, Exception):
            windows = Windows(rec)
            is_same = self._measured(windows.shown(rec)).equals(self.intact)
            if is_same and windows.read and windows.length >= SHORTEST_WINDOW:
                windows.is_fixed = True
                read = (rec[path] for path, key in windows.keys.items() if key in windows.read)
                sizes = (a.nbytes // (windows.length if "time" in a.dims else 1) for a in read)
                self._window_bytes = _bytes_held(rec.children["final"]) + sum(sizes)
                return windows
        return None

    def _run(self, batch: list[Cut], trees: Trees) -> list[xr.DataArray]:
        """Stops short if the measure turns to something that was left out."""
        lesioned, windows, options = self.net, self._windows, dict[str, Any](self.options)
        reading = None if windows else self._reading
        if windows:
            every = windows.length * self.net.dt
            options |= {"record": sorted(windows.read), "every": every, "average": True}
            batch = [{}, *batch]  # a running sum rounds in its own way, so it has its own baseline
        elif reading:
            options["record"] = self._keys
        for name in dict.fromkeys(name for cut in batch for name in cut):
            lesioned = lesioned.lesion(name, self._mask(name, batch))
        rec = lesioned.run(self.duration, **options)
        nodes = reading.completed(rec.to_dict()) if reading else rec.to_dict()
        # A batch may add in another order than the intact run did, and rounding is no effect.
        rounding = 16 * np.finfo(rec.attrs["precision"]).eps * abs(self.intact)
        trees.append(weakref.ref(rec))
        del rec
        if not windows:
            measures = self._measures(nodes, len(batch), trees, reading)
            return self._beyond(rounding, self.intact, measures)
        sampled = (node for path, node in nodes.items() if not path.startswith("/final"))
        with suppress(NeedsValues, Exception):  # the whole recording gives the better message
            # xarray's mean would skip a NaN.
            if all(np.isfinite(a.values).all() for n in sampled for a in n.data_vars.values()):
                baseline, *measures = self._measures(nodes, len(batch), trees, None, windows.shown)
                return self._beyond(rounding, baseline, measures)
        self._windows = None
        return []

    def _measures(
        self,
        nodes: Nodes,
        count: int,
        trees: Trees,
        reading: Reading | None,
        shown: Callable[[Any], Any] = lambda rec: rec,
    ) -> list[xr.DataArray]:
        whole = at_once(self.measure, _noted(element(nodes, {}), trees), [BATCH_DIM], shown)
        if isinstance(whole, xr.DataArray):
            first = whole.isel({BATCH_DIM: 0}, drop=True)
            if _are_alike(first, self.intact):
                return [first.copy(deep=False, data=row) for row in whole.values.astype(float)]
        measures = []
        for k in range(count):
            gc.collect(1)  # while the last tree is young, and so is quickly found
            # The measure sees one lesion at a time, so that no reduction can mix them.
            try:
                measured = self._measured(
                    shown(_noted(element(nodes, {BATCH_DIM: k}, drop=True), trees))
                )
            except Exception:
                if not (reading and reading.has_missed):
                    raise
            if reading and reading.has_missed:
                self._reading = None
                break
            measures.append(measured)
        return measures

    @np.errstate(invalid="ignore")
    def _beyond(
        self, rounding: xr.DataArray, baseline: xr.DataArray, measures: list[xr.DataArray]
    ) -> list[xr.DataArray]:
        """The measures, with the intact value wherever they are within rounding of the baseline."""
        intact = self.intact
        if not all(_are_alike(measured, intact) for measured in (baseline, *measures)):
            return [each.where(~(abs(each - baseline) <= rounding), intact) for each in measures]
        for each in measures:
            is_same = abs(each.data - baseline.data) <= rounding.data
            each.data = np.where(is_same, intact.data, each.data)
        return measures

    def _measured(self, rec: xr.DataTree) -> xr.DataArray:
        value = self.measure(rec)
        if not isinstance(value, xr.DataArray | float | int | np.number):
            raise RatesimError(
                f"The measure must return a DataArray or a number, not {type(value).__name__}."
            )
        array = value if isinstance(value, xr.DataArray) else xr.DataArray(value)
        # astype copies: a view would keep the whole recording alive.
        return array.copy(deep=False, data=array.data.astype(float))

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


def _are_alike(one: xr.DataArray, other: xr.DataArray) -> bool:
    if (one.dims, one.shape, set(one.coords)) != (other.dims, other.shape, set(other.coords)):
        return False
    labels, others = one.coords.variables, other.coords.variables
    return all(label.equals(others[name]) for name, label in labels.items())


def _noted(tree: xr.DataTree, trees: Trees) -> xr.DataTree:
    trees.append(weakref.ref(tree))
    return tree


def _bytes_held(rec: xr.DataTree) -> int:
    return 1 + sum(_own_bytes(a.values) for node in rec.subtree for a in node.data_vars.values())


def _own_bytes(array: np.ndarray) -> int:
    """Unlike `nbytes`, this counts a constant once, however often a recording repeats it."""
    return array.itemsize * int(np.prod(array.shape, where=np.not_equal(array.strides, 0)))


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
