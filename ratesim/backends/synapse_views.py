"""Shapes in which values of units and of synapses broadcast against each other."""

from typing import Protocol

import numpy as np

from ratesim.backends.arrays import Array, Arrays
from ratesim.description.wiring import Convolution, Dense, Sparse, Wiring
from ratesim.plan.program import Side


class View(Protocol):
    """Some or all of a wiring's synapses. Arguments are (batch or 1, full size)."""

    shape: tuple[int, ...]

    def synapses(self, values: Array) -> Array: ...

    def units(self, values: Array, side: Side) -> Array: ...

    def summed(self, terms: Array, into: Side) -> Array: ...


class DenseView:
    def __init__(self, wiring: Dense) -> None:
        self.shape = wiring.shape

    def synapses(self, values: Array) -> Array:
        return values.reshape(len(values), *self.shape)

    def units(self, values: Array, side: Side) -> Array:
        return values[:, :, None] if side == "row" else values[:, None, :]

    def summed(self, terms: Array, into: Side) -> Array:
        return terms.sum(2 if into == "row" else 1)


class SparseView:
    def __init__(self, wiring: Sparse, arrays: Arrays) -> None:
        self.shape: tuple[int, ...] = (wiring.size,)
        self._arrays = arrays
        self._sizes = {"row": wiring.rows, "column": wiring.columns}
        self._ends = {
            "row": arrays.indices(wiring.row_of),
            "column": arrays.indices(wiring.column_of),
        }

    def synapses(self, values: Array) -> Array:
        return values

    def units(self, values: Array, side: Side) -> Array:
        return values[:, self._ends[side]]

    def summed(self, terms: Array, into: Side) -> Array:
        return self._arrays.scatter_add(terms, self._ends[into], self._sizes[into])


class KernelPositionView:
    """The synapses of one kernel position, as (out channel, in channel, y, x)."""

    def __init__(self, wiring: Convolution, offset: tuple, arrays: Arrays) -> None:
        self._y, self._x, target, source = offset
        self._kernel, self._arrays = wiring.shape, arrays
        self._maps = {"row": wiring.target, "column": wiring.source}
        self._windows = {"row": target, "column": source}
        self.shape = (*wiring.shape[:2], *(window.stop - window.start for window in target))

    def synapses(self, values: Array) -> Array:
        return values.reshape(len(values), *self._kernel)[:, :, :, self._y, self._x, None, None]

    def units(self, values: Array, side: Side) -> Array:
        seen = values.reshape(len(values), *self._maps[side])[:, :, *self._windows[side]]
        return seen[:, :, None] if side == "row" else seen[:, None]

    def summed(self, terms: Array, into: Side) -> Array:
        maps = self._arrays.full((len(terms), *self._maps[into]), 0.0)
        maps[:, :, *self._windows[into]] = terms.sum(2 if into == "row" else 1)
        return maps.reshape(len(terms), -1)


def views(wiring: Wiring, arrays: Arrays) -> list[View]:
    """Views that together hold each synapse once."""
    if isinstance(wiring, Convolution):
        return [KernelPositionView(wiring, offset, arrays) for offset in wiring.offsets()]
    return [DenseView(wiring) if isinstance(wiring, Dense) else SparseView(wiring, arrays)]


def sending_units(wiring: Wiring) -> np.ndarray:
    return wiring.at_columns(np.arange(wiring.columns))
