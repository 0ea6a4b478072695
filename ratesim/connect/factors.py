"""Weights as a product of two thin factors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ratesim.description.connection import Connection, Rule, Site
from ratesim.description.low_rank import LowRank
from ratesim.description.subgroup import Subgroup
from ratesim.errors import RatesimError
from ratesim.units import ONE, magnitude_in


@dataclass(frozen=True, eq=False)
class low_rank(Rule):
    """The weights ``m @ n.T``, which are never formed.

    `m` is indexed [post, rank] and `n` [pre, rank], or each is a vector. The projection's `w` is
    the rows of `m` and then those of `n`, and so the factors are what trains.
    """

    m: Any
    n: Any
    is_random = False

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        if site.unit != ONE:
            raise RatesimError(
                f"The factors of '{site.name}' are plain numbers, so w cannot have a unit. "
                "Multiply by a parameter that has it."
            )
        m = _columns(self.m, site.post, "post", f"m of '{site.name}'")
        n = _columns(self.n, site.pre, "pre", f"n of '{site.name}'")
        if len(m) != len(n) or not m:
            raise RatesimError(
                f"m and n of '{site.name}' need the same rank of 1 or more, not {len(m)} and "
                f"{len(n)}."
            )
        order = m if set(m) == set(n) else n
        stacked = np.hstack([[*m.values()], [n[label] for label in order]]).T
        wiring = LowRank(site.post.size, site.pre.size, len(m))
        return Connection(wiring, np.array(stacked, np.float64).ravel())


def _columns(factor: Any, group: Subgroup, end: str, what: str) -> dict[Any, np.ndarray]:
    """Each column by its label, in the units' order."""
    layout = group.layout
    if isinstance(factor, xr.DataArray) and end in factor.dims and len(layout.dims) == 1:
        factor = factor.rename({end: layout.dims[0]})
    is_array = isinstance(factor, xr.DataArray) and set(layout.dims) <= set(factor.dims)
    if isinstance(factor, pd.DataFrame) and factor.columns.is_unique:
        columns = dict(factor.items())
    elif is_array and factor.ndim == len(layout.dims) + 1:
        (rank,) = set(factor.dims) - set(layout.dims)
        labels = factor.get_index(rank)
        labels = labels if labels.is_unique else range(len(labels))
        columns = {label: factor.isel({rank: k}, drop=True) for k, label in enumerate(labels)}
    elif is_array or isinstance(factor, pd.Series):
        columns = {0: factor}
    else:
        numbers = magnitude_in(factor, ONE, what)
        is_matrix = numbers.shape[:-1] in (group.shape, (group.size,))
        if not (is_matrix or numbers.shape in (group.shape, (group.size,))):
            hint = " It looks transposed: try .T." if numbers.shape[1:] == (group.size,) else ""
            raise RatesimError(
                f"{what} has shape {numbers.shape}, but must be indexed [{end}, rank], with "
                f"{group.size} rows for '{group!r}'.{hint}"
            )
        return dict(enumerate(numbers.reshape(group.size, numbers.size // group.size).T))
    ordered = {label: layout.fixed_value(column, what) for label, column in columns.items()}
    return {label: magnitude_in(column, ONE, what).ravel() for label, column in ordered.items()}
