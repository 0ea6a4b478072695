"""What the rules that list pairs of units share: their wiring, and their weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ratesim.description.connection import Site
from ratesim.description.wiring import Sparse
from ratesim.errors import RatesimError
from ratesim.units import magnitude_in

BLOCK = 1 << 20  # synapses drawn at a time, which bounds the scratch memory

Pairs = Iterator[tuple[np.ndarray, np.ndarray]]  # blocks of rows and columns, in row order


def draw_weights(weight: Any, count: int, site: Site, rng: np.random.Generator) -> np.ndarray:
    if hasattr(weight, "rvs"):
        weights = np.empty(count)
        for start in range(0, count, BLOCK):
            block = weights[start : start + BLOCK]
            block[:] = weight.rvs(size=len(block), random_state=rng)
        return weights
    numbers = magnitude_in(weight, site.unit, f"The weight of '{site.name}'")
    if numbers.shape not in ((), (count,)):
        raise RatesimError(
            f"The weight of '{site.name}' must be a number, a SciPy distribution or one value for "
            f"each of its {count} synapses, not of shape {numbers.shape}."
        )
    return np.full(count, numbers, np.float64)


def as_sparse(pairs: Pairs, site: Site, self_connections: bool = True) -> Sparse:
    counts, blocks = np.zeros(site.post.size + 1, np.int64), [np.empty(0, np.int32)]
    for rows, columns in pairs:
        if not self_connections:
            kept = columns != site.own_column(rows)
            rows, columns = rows[kept], columns[kept]
        if len(rows):
            counts[rows[0] + 1 : rows[-1] + 2] += np.bincount(rows - rows[0])
            blocks.append(columns.astype(np.int32))
    return Sparse(site.post.size, site.pre.size, np.cumsum(counts), np.concatenate(blocks))
