"""Small helpers that the analyses share for reading recordings and labelling results."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ratesim.errors import RatesimError, suggest

LARGE_BYTES = 128 << 20
PIECE_BYTES = 8 << 20


def dataset_of(rec: xr.DataTree, name: str) -> xr.Dataset:
    """The dataset of one recorded population or projection."""
    known = [child for child in rec.children if child != "final"]
    if name not in known:
        raise RatesimError(
            f"The recording holds nothing of '{name}': add it to record=. {suggest(name, known)}"
        )
    return rec.children[name].to_dataset()


def variable_of(rec: xr.DataTree, owner: str, name: str) -> xr.DataArray:
    """One recorded variable, also where it is stored as `x_` beside a dimension `x`."""
    dataset = dataset_of(rec, owner)
    stored = f"{name}_" if name in dataset.coords else name
    if stored not in dataset.data_vars:
        raise RatesimError(
            f"'{owner}.{name}' is not in the recording: add it to record=. "
            + suggest(name, map(str, dataset.data_vars))
        )
    return dataset[stored]


def split_of(rec: xr.DataTree, projection: str, parts: Iterable[str]) -> xr.Dataset:
    """Some of a projection's `exc`, `inh`, `exc_sent` and `inh_sent`."""
    effect_of(rec, projection)
    return xr.Dataset({part: variable_of(rec, projection, part) for part in parts})


def projection_attrs(rec: xr.DataTree, name: str) -> dict[Any, Any]:
    """A projection's attributes, which `final` holds even when it was not recorded."""
    return (rec.children[name] if name in rec.children else rec[f"final/{name}"]).attrs


def effect_of(rec: xr.DataTree, projection: str) -> int:
    """A projection's effect, as it was judged with the values of the run."""
    if "effect" not in (attrs := projection_attrs(rec, projection)):
        raise RatesimError(
            f"'{projection}' is not split into excitation and inhibition, because "
            f"'{attrs['post']}.{attrs['target']}' has no one effect on the cell. Give the synapses "
            "effect=+1 or effect=-1, and run again."
        )
    return int(attrs["effect"])


def in_pieces(rec: xr.DataTree) -> xr.DataTree:
    """The recording with a file's large variables as Dask arrays, so that none is read whole."""
    arrays = [array for node in rec.children.values() for array in node.data_vars.values()]
    stored = [array for array in arrays if "source" in array.encoding and not array.chunks]
    if sum(array.nbytes for array in stored) < LARGE_BYTES:
        return rec
    largest = max(stored, key=lambda array: array.nbytes)
    shared = [dim for dim in largest.dims if all(dim in array.dims for array in stored)]
    chunks, pieces = {}, largest.nbytes / PIECE_BYTES
    for dim in [*sorted(shared, key=lambda dim: dim != "time"), *largest.dims]:
        if dim not in chunks:
            chunks[dim] = max(1, int(largest.sizes[dim] / max(1, pieces)))
            pieces *= chunks[dim] / largest.sizes[dim]

    def chunked(node: xr.Dataset) -> xr.Dataset:
        own = {dim: size for dim, size in chunks.items() if dim in node.dims}
        lazy = node.reset_coords(drop=True).chunk(own) if "time" in node.coords else node
        return node.assign({name: lazy[name].variable for name in node.data_vars})

    return rec.map_over_datasets(chunked)


def projections(rec: xr.DataTree, side: str, population: str) -> list[str]:
    """Names of the projections whose `side` ("pre" or "post") is `population`, recorded or not."""
    nodes = list(rec.children.items())
    if "final" in rec.children:
        nodes += rec.children["final"].children.items()
    found = [
        name
        for name, node in nodes
        if node.attrs.get(side) == population and node.attrs.get("target")
    ]
    return list(dict.fromkeys(found))


def unit_dims(rec: xr.DataTree, population: str) -> list[str]:
    """The dimensions that number a recorded population's units."""
    return str(population_attrs(rec, population)["dims"]).split()


def population_attrs(rec: xr.DataTree, population: str) -> dict[str, str]:
    """A population's attributes, which `final` holds even when only its input was recorded."""
    trees = [rec, *([rec.children["final"]] if "final" in rec.children else [])]
    found = {
        name: node.attrs
        for tree in trees
        for name, node in tree.children.items()
        if "dims" in node.attrs and "post" not in node.attrs
    }
    if population not in found:
        raise RatesimError(
            f"The recording has no population '{population}'. {suggest(population, found)}"
        )
    return {str(key): value for key, value in found[population].items()}


def as_names(names: str | Iterable[str]) -> list[str]:
    """One name or several, as a list."""
    return [names] if isinstance(names, str) else list(names)


def require_dims(data: xr.DataArray | xr.Dataset, dims: Iterable[str], what: str) -> None:
    """Raise unless `data` is labelled and has all of `dims`."""
    if not isinstance(data, xr.DataArray | xr.Dataset):
        raise RatesimError(f"Give {what} as labelled xarray data, not as {type(data).__name__}.")
    for dim in dims:
        if dim not in data.dims:
            raise RatesimError(
                f"There is no dimension '{dim}' in {what}. {suggest(dim, map(str, data.dims))}"
            )


def along(values: Any, data: Any, dim: str, what: str) -> Any:
    """One value for each entry of `dim`, in the order of `data` if both have the same labels."""
    if np.ma.is_masked(values):
        raise RatesimError(f"{what} have masked entries. Say what they stand for with .filled.")
    if not isinstance(values, xr.DataArray | pd.Series) or values.ndim != 1:
        return values
    array, wanted = xr.DataArray(values), getattr(data, "indexes", {}).get(dim)
    given = array.indexes.get(array.dims[0])
    if wanted is None or given is None or given.equals(wanted) or not given.is_unique:
        return values
    if (order := given.get_indexer(wanted)).min() >= 0:
        return array[order]
    if (order >= 0).any() and not np.array_equal(given, np.arange(len(given))):
        raise RatesimError(
            f"{what} have other labels than '{dim}'. Give .values to go by position."
        )
    return values


def averaged_dims(
    data: xr.DataArray | xr.Dataset, over: str | Sequence[str] | None, default: Sequence[str]
) -> list[str]:
    """The dimensions named in `over`, or else those of `default` that `data` has."""
    if over is None:
        return [dim for dim in default if dim in data.dims]
    require_dims(data, as_names(over), "the recording")
    return as_names(over)


def with_units(result: xr.Dataset, like: xr.DataArray | None) -> xr.Dataset:
    """Give every variable the `units` of `like`, and no other attribute."""
    attrs = {"units": like.attrs["units"]} if like is not None and "units" in like.attrs else {}
    result = result.copy()
    for variable in result.data_vars.values():
        variable.attrs = dict(attrs)
    return result


def stack(parts: dict[str, xr.Dataset], dim: str) -> xr.Dataset:
    """Join datasets along a new first dimension, labelled by their keys."""
    joined = xr.concat(
        list(parts.values()),
        dim,
        data_vars="all",
        coords="minimal",
        compat="override",
        join="exact",
    )
    return joined.assign_coords({dim: list(parts)}).transpose(dim, ...)


def common_unit(arrays: dict[str, xr.DataArray], what: str, advice: str) -> xr.DataArray | None:
    """One of the arrays that have a unit, after checking that they agree."""
    stated = {name: array for name, array in arrays.items() if "units" in array.attrs}
    if len({array.attrs["units"] for array in stated.values()}) > 1:
        listed = ", ".join(f"{name} in '{array.attrs['units']}'" for name, array in stated.items())
        raise RatesimError(f"{what} have different units and cannot be added: {listed}. {advice}")
    return next(iter(stated.values()), None)
