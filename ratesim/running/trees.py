"""Datasets and trees whose parts are known to fit, built without xarray's slow alignment."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import xarray as xr
from xarray.indexes import PandasIndex

Nodes = Mapping[str, xr.Dataset]  # by path, parents first

_EMPTY = xr.Dataset()
_MOST_LABELS = 4096  # in an index that is kept for later


def as_dataset(
    arrays: Mapping[Any, xr.Variable], labels: Mapping[Any, xr.Variable], attrs: dict[str, Any]
) -> xr.Dataset:
    """The arrays are taken over, and not copied."""
    is_stacked = any(getattr(label, "level_names", None) for label in labels.values())
    make = _dataset if _can_skip_checks() and not is_stacked else xr.Dataset
    return make(arrays, labels, attrs)


def as_tree(root: dict[str, Any] | xr.Dataset, children: Mapping[str, Any]) -> xr.DataTree:
    """From attributes or a dataset. The children are taken over, and not copied."""
    make = _node if _can_skip_checks() else xr.DataTree
    if isinstance(root, dict):
        attrs, root = root, _EMPTY.copy()
        root.attrs = attrs
    elif inherited := list(root.xindexes):  # a tree keeps each index only at the highest node
        children = {k: c.drop_vars(inherited, errors="ignore") for k, c in children.items()}
    nodes = {k: c if isinstance(c, xr.DataTree) else make(c, {}) for k, c in children.items()}
    return make(root, nodes)


def _tree_of(nodes: Nodes) -> xr.DataTree:
    """Takes over the datasets of a recording, in which only the leaves have variables."""
    final = {p.removeprefix("/final/"): n for p, n in nodes.items() if p.startswith("/final/")}
    children: dict[str, Any] = {p[1:]: n for p, n in nodes.items() if p[1:] and "/" not in p[1:]}
    children["final"] = as_tree(dict(nodes["/final"].attrs), final)
    return as_tree(dict(nodes["/"].attrs), children)


def element(nodes: Nodes, place: Mapping[str, Any], drop: bool = False) -> xr.DataTree:
    """Like `isel` of the recording that has these datasets."""
    return _tree_of({p: n.isel(place, drop, missing_dims="ignore") for p, n in nodes.items()})


def _dataset(
    arrays: Mapping[str, xr.Variable], labels: Mapping[str, xr.Variable], attrs: dict[str, Any]
) -> xr.Dataset:
    variables: dict[Any, xr.Variable] = dict(arrays)
    indexes: dict[Any, Any] = {}
    for name, label in labels.items():
        if label.dims == (name,):
            indexes[name], variables[name] = _indexed(name, label)
        else:
            variables[name] = label.copy(deep=False)
    return xr.Dataset._construct_direct(variables, set(labels), attrs=attrs, indexes=indexes)


def _indexed(name: str, label: xr.Variable) -> tuple[PandasIndex, xr.Variable]:
    """Making an index is slow, and most labels are those of an earlier one."""
    if label.size > _MOST_LABELS or label.dtype.kind not in "iufU":
        return _new_index(name, label)
    index, made = _index_of(name, label.dtype, label.values.tobytes())
    made = made.copy(deep=False)
    made.attrs, made.encoding = label.attrs, label.encoding
    return index, made


@lru_cache(256)
def _index_of(name: str, dtype: np.dtype, labels: bytes) -> tuple[PandasIndex, xr.Variable]:
    return _new_index(name, xr.Variable(name, np.frombuffer(labels, dtype)))


def _new_index(name: str, label: xr.Variable) -> tuple[PandasIndex, xr.Variable]:
    index = PandasIndex.from_variables({name: label}, options={})
    return index, index.create_variables({name: label})[name]


def _node(dataset: xr.Dataset, children: dict[str, xr.DataTree]) -> xr.DataTree:
    node = object.__new__(xr.DataTree)
    node._set_node_data(dataset)
    node._parent, node._name, node._children = None, None, children
    for name, child in children.items():
        child._parent, child._name = node, name
    return node


@cache
def _can_skip_checks() -> bool:
    """`_dataset` and `_node` use private names, which another version of xarray may not have."""
    with suppress(Exception):
        parts = {"x": xr.Variable("n", np.ones(1))}, {"n": xr.Variable("n", [0])}, {"a": 1}
        found = _node(xr.Dataset(), {"leaf": _node(_dataset(*parts), {})})
        expected = xr.DataTree.from_dict({"leaf": xr.Dataset(*parts)})
        has_all = vars(found).keys() == vars(expected).keys()
        return has_all and found.identical(expected) and found["leaf"].root is found
    return False
