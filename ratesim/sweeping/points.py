"""From one run's datasets to the results of its points."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import prod
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from ratesim.errors import RatesimError
from ratesim.sweeping.grid import Grid
from ratesim.sweeping.table import POINT, Results
from ratesim.units import split_unit, unit_label

Nodes = Mapping[str, xr.Dataset]


def has_diverged(nodes: Nodes, sizes: Mapping[str, int]) -> np.ndarray:
    """For each point, whether what the dynamics carry from step to step has ended non-finite."""
    diverged = np.zeros(prod(sizes.values()), bool)
    for path, node in nodes.items():
        for array in node.data_vars.values() if path.startswith("/final/") else ():
            if array.attrs.get("kind", "state") == "state":
                others = [dim for dim in array.dims if dim not in sizes]
                finite = xr.Variable(array.dims, np.isfinite(array.values)).all(others)
                diverged |= ~finite.set_dims(sizes).values.ravel()
    return diverged


def as_results(
    nodes: Nodes, points: range, diverged: np.ndarray, sizes: Mapping[str, int], grid: Grid
) -> Results:
    """The whole recording of a rectangle of points."""

    def stacked(variable: xr.Variable) -> xr.Variable:
        if not set(variable.dims) & set(sizes):
            return variable
        own = {dim: size for dim, size in variable.sizes.items() if dim not in sizes}
        values = variable.set_dims({**sizes, **own}).values.reshape(len(points), *own.values())
        return xr.Variable((POINT, *own), values, variable.attrs)

    flat = {}
    for path, node in nodes.items():
        data = {name: stacked(node.variables[name]) for name in node.data_vars}
        coords = {n: node.variables[n] for n in node.coords if n not in grid.point_labels}
        flat[path] = xr.Dataset(data, coords, node.attrs)
    return Results(points, diverged, "DataTree", flat)


def reduced(
    reduce: Callable[[xr.DataTree], Any],
    nodes: Nodes,
    points: range,
    diverged: np.ndarray,
    sizes: Mapping[str, int],
    grid: Grid,
) -> Iterator[Results]:
    """The reduction sees one point at a time, so nothing that it does can depend on the split."""
    recording = xr.DataTree.from_dict(dict(nodes))
    for point, place, lost in zip(points, np.ndindex(*sizes.values()), diverged, strict=True):
        results = Results(range(point, point + 1), np.array([lost]))
        if lost:
            yield results
            continue
        try:
            value = reduce(recording.isel(dict(zip(sizes, place, strict=True))))
            form, datasets = _datasets(value)
            datasets = {path: _one_row(node, grid) for path, node in datasets.items()}
        except Exception as error:
            named = [dim for dim in sizes if repr(dim) in str(error)]
            hint = f" It sees one point at a time, unless together={named}." if named else ""
            raise RatesimError(
                f"reduce= failed at {grid.describe(point)}: {type(error).__name__}: {error}{hint}"
            ) from error
        yield replace(results, form=form, nodes=datasets)


def _datasets(value: Any) -> tuple[str, Nodes]:
    if isinstance(value, xr.DataTree):
        nodes = {f"/{p}".removesuffix("."): n.to_dataset() for p, n in value.subtree_with_keys}
        return "DataTree", nodes
    if isinstance(value, xr.Dataset):
        return "Dataset", {"/": value}
    if isinstance(value, Mapping):
        arrays = {str(name): _array(entry, f"{name}_") for name, entry in value.items()}
        xr.align(*arrays.values(), join="exact", copy=False)  # or they would be padded with NaN
        return "Dataset", {"/": xr.Dataset(arrays)}
    array = _array(value, "")
    name = "value" if array.name is None or array.name in array.coords else str(array.name)
    return "DataArray", {"/": array.to_dataset(name=name)}


def _array(value: Any, prefix: str) -> xr.DataArray:
    if isinstance(value, xr.DataArray):  # two entries of a dict may be taken at different times
        return value.drop_vars([n for n, c in value.coords.items() if prefix and not c.dims])
    magnitude, unit = split_unit(value)
    values = np.asarray(magnitude)
    if values.dtype.hasobject:
        raise TypeError(
            f"it gave {type(value).__name__}, and not a number, an array, a dict of these or an "
            "xarray object."
        )
    dims = [f"{prefix}dim_{n}" for n in range(values.ndim)]
    return xr.DataArray(values, dims=dims, attrs={"units": unit_label(unit)} if unit else {})


def _storable(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    plain = {k: int(v) if isinstance(v, bool | np.bool_) else v for k, v in attrs.items()}
    return {str(k): v if isinstance(v, Real | np.ndarray) else str(v) for k, v in plain.items()}


def _one_row(node: xr.Dataset, grid: Grid) -> xr.Dataset:
    """Copied, since a slice of the recording would keep all of it in memory."""
    if clashes := {*node.data_vars, *node.dims} & set(grid.point_labels):
        raise ValueError(f"its result uses the name {clashes.pop()}, which labels the sweep.")
    data, coords = {}, {}
    for name, variable in node.variables.items():
        attrs, values = _storable(variable.attrs), variable.data
        if hasattr(values, "units"):
            values, attrs["units"] = values.magnitude, unit_label(values.units)
        if name in node.data_vars:
            data[name] = xr.Variable((POINT, *variable.dims), np.array(values)[None], attrs)
        elif name not in grid.point_labels:
            coords[name] = xr.Variable(variable.dims, np.array(values), attrs)
    return xr.Dataset(data, coords, _storable(node.attrs))
