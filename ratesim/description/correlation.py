"""The Hebbian term of a projection, for learning between stimuli."""

from typing import Any

import numpy as np
import xarray as xr

from ratesim.description.connection import Site
from ratesim.description.layout import Layout
from ratesim.description.sliding import Sliding
from ratesim.description.subgroup import Subgroup
from ratesim.description.wiring import AnyWiring, Convolution, Dense, Implicit
from ratesim.errors import RatesimError
from ratesim.units import as_numbers, split_unit


def correlate(site: Site, wiring: AnyWiring, pre: Any, post: Any, transposed: bool) -> np.ndarray:
    """The batch mean of post * pre at each synapse, flat in the wiring's order."""
    what = f"of '{site.name}.correlate'"
    if isinstance(wiring, Implicit) and not isinstance(wiring, Sliding):
        raise RatesimError(f"'{site.name}' is {wiring.kind}, so its w has no Hebbian term.")
    pre, post = site.pre.layout.labelled(pre, what), site.post.layout.labelled(post, what)
    first = next((v for v in (pre, post) if isinstance(v, xr.DataArray)), xr.DataArray(0))
    unit_dims = {
        d for end in (site.pre, site.post) for d in (*end.population.dims, *end.layout.dims)
    }
    batch = {dim: first[dim].values for dim in first.dims if dim not in unit_dims}
    columns = _samples(pre, site.pre, batch, f"pre {what}")
    rows = _samples(post, site.post, batch, f"post {what}")
    if rows.shape[:-1] != columns.shape[:-1] or not rows.size:
        raise RatesimError(
            f"'{site.name}.correlate' needs the same, non-empty batch on both sides, not "
            f"{columns.shape[:-1]} and {rows.shape[:-1]}."
        )
    rows, columns = (values.reshape(-1, values.shape[-1]) for values in (rows, columns))
    if transposed:
        rows, columns = columns, rows
    return _summed(wiring, rows, columns).astype(np.float64).ravel() / len(rows)


def _samples(value: Any, group: Subgroup, labels: dict[Any, Any], what: str) -> np.ndarray:
    for own in (group.layout, group.population.layout):
        dims = (*labels, *own.dims)
        if isinstance(value, xr.DataArray) and set(value.dims) == set(dims):
            if own is group.layout and value.sizes[own.dims[0]] != len(group):
                continue
            shape = (*(value.sizes[dim] for dim in labels), *own.shape)
            value = Layout(dims, shape, own.labels, {**own.aliases, **labels}).arrange(value, what)
            break
    numbers = as_numbers(split_unit(value)[0], what)
    batch = numbers.shape[: -len(group.shape)]
    if numbers.shape[len(batch) :] == group.shape:
        return numbers.reshape(*batch, group.size)
    batch = numbers.shape[: -len(group.population.shape)]
    if numbers.shape[len(batch) :] == group.population.shape:
        return numbers.reshape(*batch, group.population.size)[..., group.span]
    raise RatesimError(f"{what} must end in the shape {group.shape}, but has {numbers.shape}.")


def _summed(wiring: AnyWiring, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if isinstance(wiring, Implicit):
        listed, entries = wiring.unrolled
        return np.bincount(entries, _summed(listed, rows, columns), wiring.size)
    if isinstance(wiring, Dense):
        return rows.T @ columns
    if not isinstance(wiring, Convolution):
        pairs = zip(rows, columns, strict=True)
        return np.asarray(
            sum(row[wiring.row_of] * column[wiring.column_of] for row, column in pairs)
        )
    # Channels last, so that each kernel position is one matrix product.
    targets = np.moveaxis(rows.reshape(-1, *wiring.target), 1, -1).copy()
    sources = np.moveaxis(columns.reshape(-1, *wiring.source), 1, -1).copy()
    kernel = np.zeros(wiring.shape)
    for y, x, target_window, source_window in wiring.offsets():
        target = targets[:, *target_window].reshape(-1, wiring.shape[0])
        kernel[:, :, y, x] = target.T @ sources[:, *source_window].reshape(-1, wiring.shape[1])
    return kernel
