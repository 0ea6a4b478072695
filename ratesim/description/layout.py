"""The named dimensions of a variable, and how labelled arrays are matched to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import xarray as xr

from ratesim.errors import RatesimError
from ratesim.units import split_unit, unit_label


@dataclass(frozen=True, eq=False)
class Layout:
    dims: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    labels: Mapping[str, xr.Variable] = field(default_factory=dict)  # those the user gave

    @cached_property
    def coords(self) -> dict[str, xr.Variable]:
        numbered = zip(self.dims, self.shape, strict=True)
        missing = {d: xr.Variable(d, np.arange(n)) for d, n in numbered if d not in self.labels}
        return {**missing, **self.labels}

    def arrange(self, array: xr.DataArray, what: str) -> xr.DataArray:
        """The array with all of these dimensions last and in order, matched by label.

        A missing dimension gets length 1, and a quantity's unit becomes a `units` attribute.
        """
        magnitude, unit = split_unit(array)
        array = array.copy(deep=False, data=magnitude)
        array.attrs = {} if unit is None else {"units": unit_label(unit)}
        for dim, size in zip(self.dims, self.shape, strict=True):
            if dim not in array.dims:
                array = array.drop_vars(dim, errors="ignore").expand_dims(dim)
            elif array.sizes[dim] != size:
                raise RatesimError(
                    f"{what} has {array.sizes[dim]} entries along '{dim}', but {size} are needed."
                )
            elif dim in array.indexes:
                array = self._by_label(array, dim, what)
        return array.transpose(..., *self.dims)

    def _by_label(self, array: xr.DataArray, dim: str, what: str) -> xr.DataArray:
        given, wanted = array.indexes[dim], self.coords[dim].values
        if np.array_equal(given, wanted):
            return array
        if given.is_unique and (order := given.get_indexer(wanted)).min() >= 0:
            return array.isel({dim: order})
        numeric = given.dtype.kind == "f" and wanted.dtype.kind in "fi"
        if dim in self.labels and not (numeric and np.allclose(given, wanted, rtol=1e-6, atol=0)):
            raise RatesimError(
                f"{what} has other labels along '{dim}' than its object. Use the same labels, or "
                f"drop_vars('{dim}') to match by position."
            )
        return array

    def fixed_value(self, array: xr.DataArray, what: str) -> xr.DataArray:
        """A labelled array as one stored value, which has no time or batch dimensions."""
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
