"""The batch dimensions of a run, gathered from its inputs and flattened into one axis."""

from collections.abc import Collection, Sequence
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ratesim.errors import RatesimError
from ratesim.units import split_unit, unit_label


class Batch:
    def __init__(self, reserved: Collection[str] = ()) -> None:
        self.sizes: dict[str, int] = {}
        self._reserved = reserved  # the dimensions that variables have
        self._labels: dict[str, xr.Variable] = {}
        self._first_seen: dict[str, str] = {}
        self._single_trial = 0

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def coords(self) -> dict[str, xr.Variable]:
        missing = {d: xr.Variable(d, np.arange(n)) for d, n in self.sizes.items()}
        return {**missing, **self._labels}

    def add(self, array: xr.DataArray, dims: Sequence[str], what: str) -> None:
        """Take in the batch dimensions of one array."""
        for dim in dims:
            if dim != "trial" and dim not in array.coords:
                known = ", ".join(repr(d) for d in ("trial", "time", *sorted(self._reserved)))
                raise RatesimError(
                    f"{what} has an unknown dimension '{dim}'. To sweep over it, give it a "
                    f"coordinate. Dimensions that need none: {known}."
                )
            if dim in self._reserved or not isinstance(dim, str) or "/" in dim:
                raise RatesimError(
                    f"{what} has a dimension '{dim}' that is not one of its own, and that cannot "
                    "name a batch dimension of this network. Rename it."
                )
            self._add_size(dim, array.sizes[dim], what)
        for name, coordinate in array.coords.items():
            if coordinate.dims and set(coordinate.dims) <= set(dims):
                self._add_labels(str(name), coordinate, what)
            elif name == "trial" and not coordinate.dims and coordinate.dtype.kind in "iu":
                self._single_trial = int(coordinate)

    def add_trials(self, trials: Any) -> None:
        """A count, or the trials' own numbers."""
        if not isinstance(trials, str) and np.ndim(trials) == 1:
            numbers = np.array(trials)
            if numbers.dtype.kind not in "iu" or len(np.unique(numbers)) < len(numbers):
                raise RatesimError("The numbers in trials= must be different integers.")
            return self.add(xr.DataArray(numbers, {"trial": numbers}), ["trial"], "trials=")
        if not isinstance(trials, Integral) or isinstance(trials, bool) or int(trials) < 1:
            raise RatesimError(f"trials must be a positive integer, not {trials!r}.")
        return self._add_size("trial", int(trials), "trials=")

    def rows(self, dims: Sequence[str]) -> np.ndarray:
        """For each batch element, its flat position in an array that has only `dims`."""
        positions = np.arange(prod(self.sizes[dim] for dim in dims))
        spread = xr.Variable(dims, positions.reshape([self.sizes[dim] for dim in dims]))
        return spread.set_dims(self.sizes).values.ravel()

    def trial_numbers(self) -> np.ndarray:
        """The trial of each element: its label if that is an integer, or else its position."""
        if "trial" not in self.sizes:
            return np.full(self.size, self._single_trial)
        labels = self.coords["trial"].values
        numbered = labels.dtype.kind in "iu" and pd.Index(labels).is_unique
        return (labels if numbered else np.arange(len(labels)))[self.rows(["trial"])]

    def describe(self, element: int) -> str:
        places = zip(self.dims, np.unravel_index(element, self.shape or (1,)), strict=False)
        return ", ".join(f"{dim}={self.coords[dim].values[place]}" for dim, place in places)

    def _add_size(self, dim: str, size: int, what: str) -> None:
        if size == 0:
            raise RatesimError(f"{what} is empty along '{dim}'.")
        if self.sizes.setdefault(dim, size) != size:
            raise RatesimError(
                f"{what} has {size} entries along '{dim}', but {self._first_seen[dim]} has "
                f"{self.sizes[dim]}. To run all combinations, give the dimensions different names."
            )
        self._first_seen.setdefault(dim, what)

    def _add_labels(self, name: str, coordinate: xr.DataArray, what: str) -> None:
        values, unit = split_unit(coordinate.data)
        values = np.asarray(values)
        if name in self._reserved or (values.size and isinstance(values.flat[0], tuple)):
            return  # the levels of a stacked dimension are kept as coordinates of their own
        attrs = coordinate.attrs if unit is None else {"units": unit_label(unit)}
        labels = xr.Variable(coordinate.dims, values, attrs)
        if not self._labels.setdefault(name, labels).equals(labels) and name in self.sizes:
            raise RatesimError(
                f"{what} has other labels along '{name}' than {self._first_seen[name]}. Give both "
                "the same labels in the same order, or the dimensions different names."
            )
