"""Clamps, which hold a variable of some units at a given value."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ratesim.description.lesions import lesion_mask
from ratesim.description.population import Population
from ratesim.errors import RatesimError
from ratesim.units import magnitude_in, unit_label


class Clamp(NamedTuple):
    """Both may have time and batch dimensions."""

    units: xr.DataArray
    value: xr.DataArray


def make_clamp(population: Population, name: str, value: Any, units: Any) -> Clamp:
    what = f"The clamp of '{population.name}.{name}'"
    layout, unit = population.layout_of(name), population.units[name]
    mask = lesion_mask(population, units, what)
    if not layout.dims:
        own = [dim for dim in population.dims if dim in mask.dims]
        if (mask.any(own) != mask.all(own)).any():
            raise RatesimError(f"{what} cannot take some units only, since it is (shared).")
        mask = mask.all(own)
    if isinstance(value := layout.labelled(value, what), xr.DataArray):
        absent = [dim for dim in layout.dims if dim not in value.dims]
        value = layout.arrange(value, what).squeeze(absent).drop_vars(layout.dims, errors="ignore")
        value = value.copy(data=np.array(magnitude_in(value, unit, what), np.float64))
    else:
        numbers = np.array(magnitude_in(value, unit, what), np.float64)
        if numbers.shape not in ((), layout.shape):
            raise RatesimError(
                f"{what} takes a number, an array of the whole population's shape {layout.shape} "
                f"or a DataArray, not an array of shape {numbers.shape}."
            )
        value = xr.DataArray(numbers, dims=layout.dims if numbers.ndim else ())
    if not np.isfinite(value.values).all():
        raise RatesimError(f"{what} holds NaN or infinity. Say where it is off with units=.")
    value.attrs = {"units": unit_label(unit)}
    return Clamp(mask, value)
