"""Find out which variables a measure reads, so that the others need not be recorded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from ratesim.errors import RatesimError
from ratesim.running.trees import Nodes, element


class _OnDemand(BackendArray):
    def __init__(self, like: xr.Variable, fetch: Callable[[], np.ndarray]) -> None:
        self.shape, self.dtype, self._fetch = like.shape, like.dtype, fetch

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, lambda basic: self._fetch()[basic]
        )


class Reading:
    """A recording's samples as lazy arrays, which tell when they are read.

    Once `forget` has dropped their values, they stand in for what a later run does not record. So
    the measure always finds the same names, shapes and attributes.
    """

    def __init__(self, rec: xr.DataTree) -> None:
        self.read: set[tuple[str, str]] = set()  # objects, and names in their datasets
        self.has_missed = False
        self._values: dict[tuple[str, str], np.ndarray] = {}
        self._sampled = {
            owner: self._watched(owner, node.to_dataset())
            for owner, node in rec.children.items()
            if owner != "final"
        }

    def watched(self, rec: xr.DataTree) -> xr.DataTree:
        return element(rec.to_dict() | {f"/{k}": node for k, node in self._sampled.items()}, {})

    def forget(self) -> None:
        self._values.clear()

    def completed(self, nodes: Nodes) -> Nodes:
        """A later run's datasets, with stand-ins for the variables that they lack."""
        whole = {"/": nodes["/"]}
        for owner, node in self._sampled.items():
            recorded = nodes.get(f"/{owner}", xr.Dataset())
            whole[f"/{owner}"] = node.assign({k: recorded.variables[k] for k in recorded.data_vars})
        return whole | {path: node for path, node in nodes.items() if path not in whole}

    def _watched(self, owner: str, node: xr.Dataset) -> xr.Dataset:
        lazy = {}
        for name in map(str, node.data_vars):
            variable = node.variables[name]
            self._values[owner, name] = variable.values
            array = _OnDemand(variable, partial(self._fetch, owner, name))
            lazy[name] = variable.dims, indexing.LazilyIndexedArray(array), variable.attrs
        return node.assign(lazy)

    def _fetch(self, owner: str, name: str) -> np.ndarray:
        if (owner, name) not in self._values:
            self.has_missed = True
            raise RatesimError(
                f"'{owner}.{name}' was not kept, since the measure did not read it. "
                "Name it in record=."
            )
        self.read.add((owner, name))
        return self._values[owner, name]
