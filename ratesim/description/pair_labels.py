"""The labels of a projection's [post, pre] values, and how labelled ones are matched to them."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from ratesim.description.connection import Site, refuse_repeats
from ratesim.description.layout import Layout, is_labelled_sparse
from ratesim.units import Table

_DIMS = ("post", "pre")


def matrix_layout(site: Site, order: Mapping[str, Any]) -> Layout:
    """`order` holds the labels that the weights came with, for ends that have none."""
    labels, aliases = {}, dict(order)
    for dim, group in zip(_DIMS, (site.post, site.pre), strict=True):
        layout = group.population.layout
        if len(layout.dims) == 1 and (layout.labels or not group.is_whole):
            coordinate = layout.coords[layout.dims[0]][group.span]
            labels[dim] = xr.Variable(dim, coordinate.values, coordinate.attrs)
            if layout.labels and layout.dims[0] not in layout.labels:
                aliases[dim] = next(iter(layout.labels.values())).values[group.span]
    return Layout(_DIMS, (site.post.size, site.pre.size), labels, aliases)


def order_of(w: Any, site: Site) -> dict[str, Any]:
    """Between units without labels, those of the weights order the other matrices."""
    if not isinstance(w, xr.DataArray | Table) or w.ndim != 2:
        return {}
    layout = matrix_layout(site, {})
    given = _labelled(w, layout, f"'{site.name}.w'").indexes
    order = {
        end: given[end]
        for end in _DIMS
        if end in given
        and end not in layout.labels
        and {*given[end]} != {*layout.coords[end].values}
    }
    if site.pre == site.post and len(order) == 2:
        order["pre"] = order["post"] if {*order["pre"]} == {*order["post"]} else order["pre"]
    return order


def ordered(value: Any, site: Site, order: Mapping[str, Any], what: str, may_repeat: bool) -> Any:
    if is_labelled_sparse(value):
        return matrix_layout(site, order).labelled(value, what)
    if not may_repeat:
        refuse_repeats(value, what)
    if not isinstance(value, xr.DataArray | Table):
        return value
    layout = matrix_layout(site, order)
    value = _labelled(value, layout, what)
    return layout.fixed_value(value, what) if set(_DIMS) & set(value.dims) else value


def _labelled(value: Any, layout: Layout, what: str) -> xr.DataArray:
    if isinstance(value, xr.DataArray) and not set(_DIMS) & set(value.dims):
        axes = [value.get_index(dim).rename(dim) for dim in value.dims]
        return layout.oriented(value, axes, what) if value.ndim == 2 else value
    return layout.labelled(value, what) if isinstance(value, Table) else value
