"""Small helpers that the analyses share for reading recordings and labelling results."""

import json
from collections.abc import Iterable, Sequence

import xarray as xr

from ratesim.errors import RatesimError, suggest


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


def value_of(rec: xr.DataTree, population: str, name: str) -> xr.DataArray:
    """A variable over the run. A parameter that no input set need not have been recorded."""
    key = f"{population}.{name}"
    recorded = population in rec.children and {name, f"{name}_"} & set(rec[population].data_vars)
    if not recorded:
        scalar = json.loads(population_attrs(rec, population)["parameters"]).get(name, {})
        if isinstance(scalar.get("value"), float):
            return xr.DataArray(scalar["value"], attrs={"units": scalar["units"]})
        if key not in json.loads(rec.attrs["inputs"]) and "final" in rec.children:
            final = variable_of(rec.children["final"], population, name)
            if final.attrs["kind"] == "parameter":
                return final
        raise RatesimError(f"'{key}' is not in the recording: add it to record=.")
    return variable_of(rec, population, name)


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
