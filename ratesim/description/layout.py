"""The named dimensions of a variable, and how labelled arrays are matched to them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ratesim.errors import RatesimError
from ratesim.units import Table, split_unit, unit_label, with_unit

# Marks labels that may only be row numbers, for want of any. They can be matched by position.
NUMBERED = {"numbered": 1}
_TIME = re.compile(r"(?:t|times?)(?:[ _(\[]+(\w+)[)\]]?)?", re.IGNORECASE)  # as in "Time (s)"
_ENDS = {"source": "pre", "from": "pre", "target": "post", "to": "post"}


@dataclass(frozen=True, eq=False)
class Layout:
    dims: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    labels: Mapping[str, xr.Variable] = field(default_factory=dict)  # those the user gave
    aliases: Mapping[str, Any] = field(default_factory=dict)  # other labels that a value may use

    @cached_property
    def coords(self) -> dict[str, xr.Variable]:
        numbered = zip(self.dims, self.shape, strict=True)
        missing = {d: xr.Variable(d, np.arange(n)) for d, n in numbered if d not in self.labels}
        return {**missing, **self.labels}

    def labelled(self, value: Any, what: str) -> Any:
        """A pandas object as a DataArray, and a sparse DataArray as SciPy's matrix, in order.

        Any other value stays as it is.
        """
        if is_labelled_sparse(value):
            return self._sparse(value, what)
        if not isinstance(value, Table):
            return value
        magnitude, unit = split_unit(value)
        attrs = {} if unit is None else {"units": unit_label(unit)}
        if any(axis.nlevels > 1 for axis in value.axes):
            raise RatesimError(f"{what} has a MultiIndex. Unstack it, or use .to_xarray().")
        if value.ndim == 2 == len(self.dims):
            return self.oriented(xr.DataArray(magnitude, attrs=attrs), value.axes, what)
        *rows, last = (_time_or_name(axis) for axis in value.axes)
        dims = [name or "time" for name, _ in rows]
        is_own = len(self.dims) == 1 and last[0] not in ("time", "trial")
        dims.append(self.dims[0] if is_own else last[0])
        if rows and rows[0][0] in self.dims:
            dims = [rows[0][0], last[0] or "time"]
        if None in dims or len(set(dims)) < len(dims):
            raise RatesimError(f"Name the axes of {what} with .rename_axis, or give a DataArray.")
        coords = {
            dim: (dim, axis.to_numpy(), NUMBERED if dim in self.dims else stated)
            for dim, axis, (name, stated) in zip(dims, value.axes, [*rows, last], strict=True)
            if dim != "time" or name or not _counts(axis)
        }
        return xr.DataArray(magnitude, coords, dims, attrs=attrs)

    def oriented(self, array: xr.DataArray, axes: list[pd.Index], what: str) -> xr.DataArray:
        """A table over these two dimensions, by its axes' names or else by their labels."""
        names = [_ENDS.get(str(axis.name).lower(), axis.name) for axis in axes]
        ways = [self.dims, self.dims[::-1]]
        stated = [way for way in ways if names[0] == way[0] or names[1] == way[1]]
        fits, problems = [], []
        is_matched = (self.labels or self.aliases) and not all(map(_counts, axes))
        for way in stated or ways[: 2 if is_matched else 1]:
            coords = {d: (d, axis.to_numpy(), NUMBERED) for d, axis in zip(way, axes, strict=True)}
            try:
                fits.append(
                    self.arrange(xr.DataArray(array.data, coords, way, attrs=array.attrs), what)
                )
            except RatesimError as error:
                problems.append(error)
        if not fits:
            raise problems[0]
        # A table that is already in the units' order is read as an array is.
        if len(fits) == 2 and not any(
            np.array_equal(fits[0], split_unit(o)[0]) for o in (fits[1], array)
        ):
            raise RatesimError(
                f"{what} is matched by label, but does not say which way it runs. Name its axes, "
                f"as in .rename_axis(index='{self.dims[0]}', columns='{self.dims[1]}')."
            )
        return fits[0]

    def arrange(self, array: xr.DataArray, what: str) -> xr.DataArray:
        """The array with all of these dimensions last and in order, matched by label.

        A missing dimension gets length 1, and a quantity's unit becomes a `units` attribute.
        """
        magnitude, unit = split_unit(array)
        array = array.copy(deep=False, data=magnitude)
        array.attrs = {} if unit is None else {"units": unit_label(unit)}
        for dim, size in zip(self.dims, self.shape, strict=True):
            if dim not in array.dims:
                array = array.drop_vars(dim) if dim in array.coords else array
                array = array.expand_dims(dim, array.ndim)
            elif array.sizes[dim] != size:
                raise RatesimError(
                    f"{what} has {array.sizes[dim]} entries along '{dim}', but {size} are needed."
                )
            elif dim in array.indexes:
                array = self._by_label(array, dim, what)
        is_in_order = array.dims[array.ndim - len(self.dims) :] == self.dims
        return array if is_in_order else array.transpose(..., *self.dims)

    def _sparse(self, array: xr.DataArray, what: str) -> Any:
        entries, unit = split_unit(array)
        if array.ndim != 2 or set(array.dims) != set(self.dims) or entries.fill_value != 0:
            raise RatesimError(
                f"{what} is sparse, so it must be over {self.dims} and be 0 where it has no entry."
            )
        matrix = entries.to_scipy_sparse().tocsr()
        matrix = matrix if array.dims == self.dims else matrix.T.tocsr()
        orders = []
        for dim, size in zip(self.dims, self.shape, strict=True):
            side = replace(self, dims=(dim,), shape=(size,))
            coords = {dim: array[dim].variable} if dim in array.coords else {}
            places = xr.DataArray(np.arange(array.sizes[dim]), coords, dim)
            orders.append(side.arrange(places, what).values)
        matrix = matrix[orders[0]][:, orders[1]]
        return matrix if unit is None else with_unit(matrix, unit)

    def _by_label(self, array: xr.DataArray, dim: str, what: str) -> xr.DataArray:
        given, wanted = array.indexes[dim], self.coords[dim].values
        if dim not in self.aliases and np.array_equal(given, wanted):
            return array
        others = [label.values for label in self.labels.values() if label.dims == (dim,)]
        if given.dtype.kind not in "iuf":  # a file's labels are text, even those of numbered units
            others += [labels.astype(str) for labels in others if labels.dtype.kind in "iu"]
        for known in [self.aliases.get(dim, wanted), wanted, *others] if given.is_unique else ():
            order = given.get_indexer(known)
            if np.array_equal(np.sort(order), np.arange(len(given))):
                return array.isel({dim: order}) if (np.diff(order) < 0).any() else array
        numeric = given.dtype.kind == "f" and wanted.dtype.kind in "fi"
        is_close = numeric and np.allclose(given, wanted, rtol=1e-6, atol=0)
        rises = given.dtype.kind == "i" and given.is_monotonic_increasing  # as in a filtered table
        is_numbered = _counts(given) or (rises and wanted.dtype.kind in "OU")
        if dim in self.labels and not (
            is_close or (is_numbered and "numbered" in array[dim].attrs)
        ):
            raise RatesimError(
                f"{what} has other labels along '{dim}' than its object. Use the same labels, or "
                f"match by position with .drop_vars('{dim}') or .values."
            )
        return array

    def fixed_value(self, value: Any, what: str) -> Any:
        """One stored value, which has no time or batch dimensions, in order if it has labels."""
        if not isinstance(array := self.labelled(value, what), xr.DataArray):
            return value
        if extra := [dim for dim in array.dims if dim not in self.dims]:
            raise RatesimError(
                f"{what} has dimensions {self.dims}, not '{extra[0]}'. Values that vary over time "
                "or a batch go in run(inputs=...)."
            )
        if not array.dims:
            return array
        arranged = self.arrange(array, what)
        full = np.broadcast_to(arranged.values, self.shape)
        return xr.DataArray(full, dims=self.dims, attrs=arranged.attrs)


def is_labelled_sparse(value: Any) -> bool:
    """Whether it is a DataArray around an array of the library `sparse`."""
    return isinstance(value, xr.DataArray) and hasattr(split_unit(value)[0], "to_scipy_sparse")


def _counts(axis: pd.Index) -> bool:
    return axis.dtype.kind == "i" and np.array_equal(axis, np.arange(len(axis)))


def _time_or_name(axis: pd.Index) -> tuple[Any, dict[str, str]]:
    """The dimension that a pandas axis names, and the unit that the name states."""
    if match := _TIME.fullmatch(str(axis.name)):
        return "time", {"units": match[1]} if match[1] else {}
    return "time" if axis.dtype.kind == "m" else axis.name, {}
