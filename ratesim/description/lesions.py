"""Lesions, as boolean masks that are True where nothing is sent."""

from typing import Any

import numpy as np
import xarray as xr

from ratesim.description.layout import Layout
from ratesim.description.population import Population
from ratesim.description.subgroup import Subgroup
from ratesim.description.synapses import Synapses
from ratesim.errors import RatesimError
from ratesim.units import Table, split_unit, unmasked


def lesion_layout(target: Population | Synapses) -> Layout:
    return target.layout if isinstance(target, Population) else Layout()


def lesion_mask(target: Population | Synapses, units: Any, what: str = "") -> xr.DataArray:
    """`units` as a mask over any of the target's unit dims, after any time and batch dims."""
    layout, what = lesion_layout(target), what or f"The lesion of '{target.name}'"
    if isinstance(units, Subgroup):
        if (units.name, units.population.shape) != (target.name, layout.shape):
            raise RatesimError(f"{what} cannot take units of another population, {units!r}.")
        units = np.isin(np.arange(units.population.size), units.indices)
    if isinstance(unmasked(units, what), Table) and split_unit(units)[0].dtype == bool:
        units = layout.labelled(units, what)
    if isinstance(units, xr.DataArray) and units.dtype == bool:
        absent = [dim for dim in layout.dims if dim not in units.dims]
        mask = layout.arrange(units, what).squeeze(absent)
        return mask.drop_vars(layout.dims, errors="ignore").copy()
    if units is None:
        return xr.DataArray(np.ones(layout.shape, bool), dims=layout.dims)
    if isinstance(target, Synapses):
        raise RatesimError(
            f"{what} takes the whole projection, so units= can only be a boolean DataArray over "
            "time and batch dimensions. To silence some sources, lesion their population."
        )
    if isinstance(units, slice):
        units = range(target.size)[units]
    chosen = np.array(sorted(units) if isinstance(units, set | frozenset) else units)
    if chosen.dtype == bool:
        if chosen.shape not in (target.shape, (target.size,)):
            raise RatesimError(f"{what} needs a mask of shape {target.shape}, not {chosen.shape}.")
        return xr.DataArray(chosen.reshape(target.shape), dims=layout.dims)
    labelled_otherwise = isinstance(units, xr.DataArray) and "time" in units.dims
    if chosen.size and (chosen.dtype.kind not in "iu" or chosen.ndim > 1 or labelled_otherwise):
        raise RatesimError(
            f"{what} takes a flat list of integer indices, or a boolean mask. For a mask of zeros "
            "and ones, use .astype(bool)."
        )
    if chosen.size == target.size > 2 and np.isin(chosen, (0, 1)).all():
        raise RatesimError(f"{what} looks like a mask of zeros and ones. Use .astype(bool).")
    if chosen.size and not -target.size <= chosen.min() <= chosen.max() < target.size:
        raise RatesimError(
            f"{what} names units from {chosen.min()} to {chosen.max()}, but there are only "
            f"{target.size}."
        )
    flat = np.zeros(target.size, bool)
    flat[chosen.astype(np.int64)] = True
    return xr.DataArray(flat.reshape(target.shape), dims=layout.dims)


def add_mask(
    masks: tuple[xr.DataArray, ...], mask: xr.DataArray, layout: Layout
) -> tuple[xr.DataArray, ...]:
    """Fixed masks merge into one. Those that vary stay apart, each on its own grid."""
    for position, other in enumerate(masks):
        if other.dims == mask.dims == layout.dims:
            merged = xr.DataArray(other.values | mask.values, dims=layout.dims)
            return (*masks[:position], merged, *masks[position + 1 :])
    return (*masks, mask)
