"""Gather the results of points, in any order, into one labelled result."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from ratesim.errors import RatesimError
from ratesim.running.free_memory import check_memory
from ratesim.running.recording import free_name
from ratesim.running.trees import as_dataset
from ratesim.sweeping.grid import Grid

POINT = "sweep point"


@dataclass
class Results:
    """Datasets by path. A variable whose first dimension is not POINT holds for all the points."""

    points: range
    diverged: np.ndarray
    form: str = ""  # "DataArray", "Dataset" or "DataTree"; none if no point gave a value
    nodes: Mapping[str, xr.Dataset] = field(default_factory=dict)


def _shared_attrs(attrs: Mapping[Any, Any], other: Mapping[Any, Any]) -> dict[Any, Any]:
    return {k: v for k, v in attrs.items() if k in other and np.array_equal(v, other[k])}


class _Column:
    """One variable. It is kept once for as long as all points agree on it."""

    def __init__(self, first: xr.Variable, count: int) -> None:
        self._one = first[0] if POINT in first.dims else first
        self._attrs, self._count = dict(first.attrs), count
        self._rows: np.ndarray | None = None

    def fits(self, variable: xr.Variable, is_index: bool) -> bool:
        skip = int(POINT in variable.dims)
        return (
            (variable.dims[skip:], variable.shape[skip:]) == (self._one.dims, self._one.shape)
            and variable.attrs.get("units") == self._attrs.get("units")
            and (not is_index or self._one.equals(variable))
        )

    def put(self, rows: slice, variable: xr.Variable) -> None:
        self._attrs = _shared_attrs(self._attrs, variable.attrs)
        if self._rows is None:
            if POINT not in variable.dims and self._one.equals(variable):
                return
            self._rows = np.repeat(self._one.values[None], self._count, axis=0)
        self._rows = self._rows.astype(np.result_type(self._rows, variable.dtype), copy=False)
        self._rows[rows] = variable.values

    def variable(self, rows: slice) -> xr.Variable:
        if self._rows is None:
            return xr.Variable(self._one.dims, self._one.values, self._attrs)
        return xr.Variable((POINT, *self._one.dims), self._rows[rows], self._attrs)


class ResultTable:
    def __init__(self, grid: Grid, points: range) -> None:
        self._grid, self._points = grid, points
        self._diverged = np.zeros(len(points), bool)
        self._first: Results | None = None
        self._attrs: dict[str, dict[Any, Any]] = {}
        self._columns: dict[tuple[str, Any], _Column] = {}

    def add(self, results: Results) -> None:
        offset = results.points.start - self._points.start
        rows = slice(offset, offset + len(results.points))
        self._diverged[rows] = results.diverged
        if not results.form:
            return
        nodes = results.nodes
        variables = {(p, name): v for p in nodes for name, v in nodes[p].variables.items()}
        if self._first is None:
            shares = {
                f"{path}/{name}".lstrip("/"): v.nbytes // len(results.points) * len(self._points)
                for (path, name), v in variables.items()
                if POINT in v.dims
            }
            check_memory("The sweep's result", shares, "Let reduce= give less for each point.")
            self._first, self._attrs = results, {path: nodes[path].attrs for path in nodes}
            self._columns = {key: _Column(v, len(self._points)) for key, v in variables.items()}
        for path, name in variables | self._columns:
            column, variable = self._columns.get((path, name)), variables.get((path, name))
            if re.match(r"digits\d\(", str(name)) and (not column or variable is None):
                self._columns.pop((path, name), None)  # not every point needed the wide state
                continue
            if not column or variable is None or not column.fits(variable, name in variable.dims):
                here, there = (self._grid.describe(r.points.start) for r in (results, self._first))
                raise RatesimError(
                    f"'{name}' has another shape, unit or labels at {here} than at {there}. "
                    "reduce= must give the same variables and dimensions for every point."
                )
            column.put(rows, variable)
        self._attrs = {p: _shared_attrs(self._attrs[p], nodes[p].attrs) for p in self._attrs}

    def results(self, stop: int | None = None) -> Results:
        """Of all points, or of those before `stop`."""
        rows = slice(None if stop is None else stop - self._points.start)
        points, diverged = self._points[rows], self._diverged[rows]
        if self._first is None:
            return Results(points, diverged)
        nodes, columns = {}, self._columns
        for path, first in self._first.nodes.items():
            data, coords = (
                {n: columns[path, n].variable(rows) for n in names if (path, n) in columns}
                for names in (first.data_vars, first.coords)
            )
            nodes[path] = as_dataset(data, coords, self._attrs[path])
        return Results(points, diverged, self._first.form, nodes)


def _blanked(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    if not where.any():
        return values
    values = values.astype(np.float64) if values.dtype.kind in "biu" else values
    values[where] = {"f": np.nan, "c": np.nan, "m": "NaT", "M": "NaT"}.get(values.dtype.kind, "")
    return values


def labelled(results: Results, grid: Grid, is_reduced: bool) -> xr.DataTree:
    """All the points of a sweep over its batch dimensions, with the diverged ones marked."""
    nodes = results.nodes or {"/": xr.Dataset({"value": (POINT, np.full(grid.size, np.nan))})}

    def unstacked(variable: xr.Variable) -> xr.Variable:
        if POINT not in variable.dims:
            return variable
        values = _blanked(variable.values, results.diverged) if is_reduced else variable.values
        shape = (*grid.shape, *variable.shape[1:])
        return xr.Variable((*grid.dims, *variable.dims[1:]), values.reshape(shape), variable.attrs)

    datasets = {}
    for path, node in nodes.items():
        data = {name: unstacked(node.variables[name]) for name in node.data_vars}
        coords = {name: unstacked(node.variables[name]) for name in node.coords}
        if data or path == "/":
            dims, taken = {*grid.dims, *node.dims}, map(str, [*data, *coords, *grid.coords])
            labels = {name: grid.coords[name] for name in grid.point_labels}
            coords |= {name: c for name, c in labels.items() if set(c.dims) <= dims}
            mark = xr.Variable(grid.dims, results.diverged.reshape(grid.shape))
            coords[free_name("diverged", taken)] = mark
        datasets[path] = as_dataset(data, coords, node.attrs)
    return xr.DataTree.from_dict(datasets)
