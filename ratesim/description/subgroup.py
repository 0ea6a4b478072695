"""Some of a population's units: ``pop[a:b]``, ``pop[[0, 3, 5]]`` or ``pop[mask]``."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from ratesim.description.layout import Layout
from ratesim.errors import RatesimError
from ratesim.units import Table, magnitude_in, unmasked, with_unit

if TYPE_CHECKING:
    from ratesim.description.population import Population

_MOST_SHOWN = 6


@dataclass(frozen=True)
class Selection:
    """Flat unit numbers in some order, and the shape that they form. It can be a dict's key."""

    shape: tuple[int, ...]
    packed: range | bytes

    @classmethod
    def of(cls, units: np.ndarray) -> "Selection":
        flat = units.astype(np.int64).ravel()
        is_run = (np.diff(flat) == 1).all()
        return cls(units.shape, range(flat[0], flat[-1] + 1) if is_run else flat.tobytes())

    @property
    def indices(self) -> np.ndarray:
        if isinstance(self.packed, range):
            return np.arange(self.packed.start, self.packed.stop)
        return np.frombuffer(self.packed, np.int64)

    @property
    def span(self) -> slice | np.ndarray:
        """An index into the population's flattened units. Adjacent ones give a slice."""
        own = self.packed
        return slice(own.start, own.stop) if isinstance(own, range) else self.indices

    def overlaps(self, other: "Selection") -> bool:
        return bool(np.isin(self.indices, other.indices).any())


@dataclass(frozen=True)
class _Units:
    population: "Population"
    selection: Selection


class Subgroup(_Units):
    """Some units of a population, chosen as in NumPy, each at most once.

    ``pop[a:b]``, ``pop[[0, 3, 5]]`` and a boolean ``pop[mask]`` choose along the first dimension.
    A mask of the population's whole shape gives a flat group of single units.
    """

    @classmethod
    def whole(cls, population: "Population") -> "Subgroup":
        return cls(population, Selection(population.shape, range(population.size)))

    @property
    def name(self) -> str:
        return self.population.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.selection.shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def indices(self) -> np.ndarray:
        """The numbers of its units among the population's flattened ones."""
        return self.selection.indices

    @property
    def span(self) -> slice | np.ndarray:
        """The same, as a slice if they are adjacent."""
        return self.selection.span

    @cached_property
    def layout(self) -> Layout:
        """Its units keep the labels and the numbers that they have in the population."""
        whole, rows = self.population.layout, self._rows()
        if rows is None:
            return Layout(("unit",), self.shape, {}, {"unit": self.indices})
        cut = {whole.dims[0]: rows}
        labels = {name: v.isel(cut, missing_dims="ignore") for name, v in whole.labels.items()}
        return Layout(whole.dims, self.shape, labels, {} if whole.dims[0] in labels else cut)

    @property
    def is_whole(self) -> bool:
        return self.selection == Subgroup.whole(self.population).selection

    @property
    def slice_ends(self) -> tuple[int, int] | None:
        """a and b, if it is ``pop[a:b]``."""
        own, width = self.selection.packed, prod(self.shape[1:])
        if isinstance(own, range) and len(self.shape) == len(self.population.shape):
            return own.start // width, own.stop // width
        return None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Subgroup":
        chosen = self._sliced(key) if isinstance(key, slice) else self._listed(key)
        units = self.indices.reshape(self.shape)[chosen]
        if not units.size:
            raise RatesimError(f"A subgroup of {self!r} must hold some of its {len(self)} rows.")
        if not isinstance(chosen, slice) and len(np.unique(units)) < units.size:
            raise RatesimError(
                f"A subgroup of {self!r} lists a unit more than once. For a mask of zeros and "
                "ones, use .astype(bool)."
            )
        return Subgroup(self.population, Selection.of(units))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "population" not in self.__dict__:
            raise AttributeError(name)
        name = self.population.known(name)
        values = self._flat(name)[self.span].reshape(self.shape)
        return with_unit(values, self.population.units[name])

    def __setattr__(self, name: str, value: Any) -> None:
        name = self.population.known(name)
        unit, what = self.population.units[name], f"'{self!r}.{name}'"
        numbers = magnitude_in(self.layout.fixed_value(value, what), unit, what)
        flat = self._flat(name)
        if numbers.shape not in ((), self.shape):
            raise RatesimError(f"{what} takes a number or an array of shape {self.shape}.")
        flat[self.span] = numbers.ravel()
        self.population.set(name, with_unit(flat.reshape(self.population.shape), unit))

    def __repr__(self) -> str:
        if ends := self.slice_ends:
            return self.name if self.is_whole else f"{self.name}[{ends[0]}:{ends[1]}]"
        rows = self._rows()
        if rows is None or len(rows) > _MOST_SHOWN:
            return f"{self.name}[{self.size:,} chosen units]"
        return f"{self.name}[{rows.tolist()}]"

    def _rows(self) -> np.ndarray | None:
        """Its places along the population's first dimension, unless it is a flat group."""
        if len(self.shape) != len(self.population.shape):
            return None
        width = prod(self.shape[1:])
        return self.indices[::width] // width

    def _flat(self, name: str) -> np.ndarray:
        stored = self.population.stored.get(name, 0.0)
        return np.broadcast_to(stored, self.population.shape).flatten()

    def _sliced(self, key: slice) -> slice:
        parts = key.start, key.stop, key.step
        if key.step == 0 or not all(isinstance(n, Integral | None) for n in parts):
            raise self._bad_key()
        if max(abs(key.start or 0), abs(key.stop or 0)) > len(self):
            raise RatesimError(
                f"{self.name}[{key.start}:{key.stop}] must hold some of its {len(self)} rows, "
                "and none beyond them."
            )
        return key

    def _listed(self, key: Any) -> np.ndarray:
        what = f"The subgroup of {self!r}"
        if isinstance(key, tuple):  # NumPy would read one index for each dimension
            raise self._bad_key()
        key = sorted(key) if isinstance(key, set | frozenset) else unmasked(key, what)
        if isinstance(key, xr.DataArray | Table) and np.asarray(key).dtype == bool:
            key = self.layout.labelled(key, what)
            mask = np.asarray(self.layout.fixed_value(key, what))
            is_rows = key.dims == self.layout.dims[:1]
            return mask.reshape(len(self), -1)[:, 0] if is_rows else mask
        chosen = np.asarray(key)
        if chosen.dtype == bool and chosen.shape not in (self.shape, self.shape[:1]):
            raise RatesimError(f"{what} needs a mask of shape {self.shape}, not {chosen.shape}.")
        if chosen.dtype == bool:
            return chosen
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise self._bad_key()
        if chosen.size and not -len(self) <= chosen.min() <= chosen.max() < len(self):
            raise RatesimError(
                f"{what} lists rows from {chosen.min()} to {chosen.max()}, but there are only "
                f"{len(self)}."
            )
        return chosen.astype(np.int64)

    def _bad_key(self) -> RatesimError:
        return RatesimError(
            f"A subgroup is a slice of integers, a list of them or a boolean mask, such as "
            f"{self.name}[10:20] or {self.name}[[0, 3, 5]]."
        )
