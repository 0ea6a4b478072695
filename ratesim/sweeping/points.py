"""From one run's datasets to the results of its points."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from ratesim.errors import RatesimError
from ratesim.running.at_once import at_once
from ratesim.running.trees import Nodes, as_dataset, element
from ratesim.sweeping.grid import Grid
from ratesim.sweeping.table import POINT, Results
from ratesim.units import split_unit, unit_label

Reduce = Callable[[xr.DataTree], Any]


@dataclass(frozen=True)
class Block:
    """The recording of a rectangle of points, whose extent is `sizes`."""

    grid: Grid
    points: range
    sizes: Mapping[str, int]
    nodes: Nodes

    @cached_property
    def diverged(self) -> np.ndarray:
        """For each point, whether what the dynamics carry between steps has ended non-finite."""
        diverged = np.zeros(len(self.points), bool)
        for path, node in self.nodes.items():
            for name in node.data_vars if path.startswith("/final/") else ():
                array = node.variables[name]
                if (
                    array.attrs.get("kind", "state") == "state"
                    and not np.isfinite(array.values).all()
                ):
                    others = [dim for dim in array.dims if dim not in self.sizes]
                    finite = xr.Variable(array.dims, np.isfinite(array.values)).all(others)
                    diverged |= ~finite.set_dims(self.sizes).values.ravel()
        return diverged

    def whole(self) -> Results:
        return self._stacked("DataTree", self.nodes)

    def reduced(self, reduce: Reduce, vectorized: bool) -> Iterable[Results]:
        """Nothing that the reduction does may depend on the split, so it sees one point at a time.

        One call for all the points, where that is possible, is checked against one for the last.
        """
        each = (self._reduce_point(reduce, row) for row in range(len(self.points)))
        if self.diverged.any() or not (vectorized or len(self.points) > 2):  # it may fail on NaN
            return each
        whole = element(self.nodes, {})
        with self._blaming(self.points.start):
            value = reduce(whole) if vectorized else at_once(reduce, whole, self.sizes)
            if value is None and not vectorized:
                return each
            form, nodes = _datasets(value)
            results = self._stacked(form, {p: _plain(node, self.grid) for p, node in nodes.items()})
        alone = self._reduce_point(reduce, len(self.points) - 1)
        for path, node in alone.nodes.items():
            for name, expected in node.data_vars.items():
                found = results.nodes[path].variables.get(name)
                if not self.sizes or _ends_with(found, expected.variable):
                    continue
                if not vectorized:
                    return each
                raise RatesimError(
                    f"reduce= gives another '{name}' for a batch than for a point alone, so "
                    "the result would depend on the split. Leave out vectorized=True, or name "
                    "the dimensions that it works across in together=."
                )
        return [results]

    def _reduce_point(self, reduce: Reduce, row: int) -> Results:
        points, diverged = self.points[row : row + 1], self.diverged[row : row + 1]
        if diverged[0]:
            return Results(points, diverged)
        place = np.unravel_index(row, tuple(self.sizes.values()) or (1,))
        with self._blaming(points.start):
            form, nodes = _datasets(
                reduce(element(self.nodes, dict(zip(self.sizes, map(int, place), strict=False))))
            )
            rows = {path: _plain(node, self.grid, (POINT,)) for path, node in nodes.items()}
        return Results(points, diverged, form, rows)

    @contextmanager
    def _blaming(self, point: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            named = [dim for dim in self.sizes if repr(dim) in str(error)]
            hint = f" It sees one point at a time, unless together={named}." if named else ""
            raise RatesimError(
                f"reduce= failed at {self.grid.describe(point)}: {type(error).__name__}: "
                f"{error}{hint}"
            ) from error

    def _stacked(self, form: str, nodes: Nodes) -> Results:
        def stacked(variable: xr.Variable) -> xr.Variable:
            if not set(variable.dims) & set(self.sizes):
                return variable
            own = {dim: size for dim, size in variable.sizes.items() if dim not in self.sizes}
            values = variable.set_dims({**self.sizes, **own}).values
            shape = len(self.points), *own.values()
            return xr.Variable((POINT, *own), values.reshape(shape), variable.attrs)

        flat, labels = {}, self.grid.point_labels
        for path, node in nodes.items():
            data = {name: stacked(node.variables[name]) for name in node.data_vars}
            coords = {n: stacked(node.variables[n]) for n in node.coords if n not in labels}
            flat[path] = as_dataset(data, coords, node.attrs)
        return Results(self.points, self.diverged, form, flat)


def _ends_with(rows: xr.Variable | None, last: xr.Variable) -> bool:
    if rows is None or (rows.dims, rows.shape[1:]) != (last.dims, last.shape[1:]):
        return False
    if last.dtype.kind not in "fc":
        return rows[-1:].equals(last)
    tolerance = np.sqrt(np.finfo(last.dtype).eps)
    return np.allclose(rows.values[-1:], last.values, tolerance, tolerance**1.5, equal_nan=True)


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


def _plain(node: xr.Dataset, grid: Grid, leading: tuple[str, ...] = ()) -> xr.Dataset:
    """What a file can hold. It is a copy, since a slice would keep its whole recording alive."""
    own_names = {*node.data_vars, *(node.dims if leading else ())}
    if clashes := own_names & set(grid.point_labels):
        raise ValueError(f"its result uses the name {clashes.pop()}, which labels the sweep.")
    data, coords = {}, {}
    for name, variable in node.variables.items():
        attrs, values = _storable(variable.attrs), variable.data
        if hasattr(values, "units"):
            values, attrs["units"] = values.magnitude, unit_label(values.units)
        if name in node.data_vars:
            dims = (*leading, *variable.dims)
            data[name] = xr.Variable(dims, np.array(values, ndmin=len(dims)), attrs)
        elif name not in grid.point_labels:
            coords[name] = xr.Variable(variable.dims, np.array(values), attrs)
    return as_dataset(data, coords, _storable(node.attrs))
