"""Which units a projection joins, apart from its weights.

Rows are the receiving units and columns the sending ones, as in a [post, pre] matrix. Values
that belong to synapses are held flat, in the wiring's own order.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

KERNEL_DIMS = ("post_channel", "pre_channel", "kernel_y", "kernel_x")
_MOST_BANDS = 40


@dataclass(frozen=True, eq=False)
class Dense:
    """Every pair, row by row."""

    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.columns

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def row_starts(self) -> np.ndarray:
        return np.arange(self.rows + 1) * self.columns

    def flatten(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(*values.shape[:-2], self.size)

    def expand(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(*flat.shape[:-1], *self.shape)

    def at_columns(self, values: np.ndarray) -> np.ndarray:
        return np.tile(values, self.rows)

    def at_rows(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.columns)


@dataclass(frozen=True, eq=False)
class Sparse:
    """Listed pairs, in compressed sparse row order."""

    rows: int
    columns: int
    row_starts: np.ndarray
    column_of: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.columns

    @property
    def size(self) -> int:
        return len(self.column_of)

    @cached_property
    def row_of(self) -> np.ndarray:
        return self.at_rows(np.arange(self.rows, dtype=np.int32))

    @property
    def is_crowded(self) -> bool:
        """Whether its products are quicker, and their gradients smaller, with a full matrix."""
        return self.size >= 0.15 * self.rows * self.columns

    @cached_property
    def bands(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If the synapses mostly fill a few diagonals, as on a lattice: each diagonal's offset,
        first and last row and the place that its row 0 would have, and each synapse's place.
        """
        middle = slice(*self.row_starts[[self.rows // 2, min(self.rows, self.rows // 2 + 50)]])
        rows = np.searchsorted(self.row_starts, np.arange(middle.start, middle.stop), "right") - 1
        if not 0 < len(np.unique(self.column_of[middle] - rows)) <= _MOST_BANDS:
            return None
        offsets, band = np.unique(self.column_of - self.row_of, return_inverse=True)
        first, last = np.full(len(offsets), self.rows), np.zeros(len(offsets), np.int64)
        np.minimum.at(first, band, self.row_of.astype(np.int64))
        np.maximum.at(last, band, self.row_of.astype(np.int64) + 1)
        ends = np.cumsum(last - first)
        if ends[-1] > 2 * self.size or self.size < min(8, self.rows) * len(offsets):
            return None
        return np.column_stack([offsets, first, last, ends - last]), (ends - last)[
            band
        ] + self.row_of

    @cached_property
    def is_diagonal(self) -> bool:
        if not self.rows == self.columns == self.size:
            return False
        units = np.arange(self.size)
        return np.array_equal(self.column_of, units) and np.array_equal(self.row_of, units)

    def matrix(self, flat: np.ndarray) -> scipy.sparse.csr_array:
        # With one index type, SciPy shares the arrays and does not copy them.
        starts = self.row_starts.astype(np.int32) if self.size < 2**31 else self.row_starts
        return scipy.sparse.csr_array((flat, self.column_of, starts), shape=self.shape)

    def flatten(self, values: np.ndarray) -> np.ndarray:
        return values[..., self.row_of, self.column_of]

    def expand(self, flat: np.ndarray) -> np.ndarray:
        values = np.zeros((*flat.shape[:-1], *self.shape), flat.dtype)
        values[..., self.row_of, self.column_of] = flat
        return values

    def at_columns(self, values: np.ndarray) -> np.ndarray:
        return values[self.column_of]

    def at_rows(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, np.diff(self.row_starts))


class Shared:
    """A wiring whose synapses follow from a few shared values."""

    shape: Any  # of the values held
    dims: Any

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def row_starts(self) -> np.ndarray:
        """Where each set of values that is normalised together starts."""
        return np.array([0, self.size])

    def flatten(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(*values.shape[: values.ndim - len(self.shape)], self.size)

    def expand(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape((*flat.shape[:-1], *self.shape))


class Kernel(Shared):
    """What all convolutions have: a kernel for each channel of `target`, slid over `source`."""

    source: Any  # (channel, y, x)
    target: Any

    @property
    def dims(self) -> tuple[str, ...]:
        return (*KERNEL_DIMS[:2], *KERNEL_DIMS[2 - len(self.shape) :])

    @property
    def rows(self) -> int:
        return prod(self.target)

    @property
    def columns(self) -> int:
        return prod(self.source)

    @property
    def row_starts(self) -> np.ndarray:
        return np.arange(self.shape[0] + 1) * prod(self.shape[1:])

    def at_rows(self, values: np.ndarray) -> np.ndarray:
        """For values that are uniform within each channel."""
        return np.repeat(values.reshape(self.target)[:, 0, 0], prod(self.shape[1:]))


@dataclass(frozen=True, eq=False)
class Convolution(Kernel):
    """One kernel at every position. The values held are the kernel's entries."""

    shape: tuple[int, ...]  # (out channels, in channels, height, width)
    source: tuple[int, int, int]  # (channel, y, x)
    stride: tuple[int, int]
    padding: tuple[int, int]

    @cached_property
    def target(self) -> tuple[int, int, int]:
        height, width = (
            (self.source[1 + n] + 2 * self.padding[n] - self.shape[2 + n]) // self.stride[n] + 1
            for n in range(2)
        )
        return self.shape[0], height, width

    def at_columns(self, values: np.ndarray) -> np.ndarray:
        """For values that are uniform within each channel."""
        channels = values.reshape(self.source)[:, :1, :1]
        return np.broadcast_to(channels, self.shape).ravel()

    def offsets(self) -> list[tuple[int, int, tuple[slice, slice], tuple[slice, slice]]]:
        """For each kernel position: the target window that it reaches, and the source window."""
        vertical, horizontal = self._windows(0), self._windows(1)
        return [
            (y, x, (target_y, target_x), (source_y, source_x))
            for y, target_y, source_y in vertical
            for x, target_x, source_x in horizontal
        ]

    def _windows(self, axis: int) -> list[tuple[int, slice, slice]]:
        stride, windows = self.stride[axis], []
        for offset in range(self.shape[2 + axis]):
            shift = offset - self.padding[axis]
            first = max(0, -(shift // stride))
            last = min(self.target[1 + axis], (self.source[1 + axis] - 1 - shift) // stride + 1)
            if first < last:
                source = slice(first * stride + shift, (last - 1) * stride + shift + 1, stride)
                windows.append((offset, slice(first, last), source))
        return windows


Wiring: TypeAlias = Dense | Sparse | Convolution


class Implicit(Shared):
    """A wiring that no backend sees: `plan/implicit.py` rewrites its sums with those above."""

    kind: str  # completes "These synapses are"
    # Each is a field or a property, as suits the wiring.
    synapse_count: Any
    rows: Any
    columns: Any

    def at_columns(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def at_rows(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @cached_property
    def unrolled(self) -> tuple[Sparse, np.ndarray]:
        """Its synapses as a list, and for each the place of its weight among the values held."""
        raise NotImplementedError

    def degrees(self, at_rows: bool) -> np.ndarray:
        return degrees(self.unrolled[0], at_rows)

    def recipe(self) -> tuple[str, dict[str, Any]]:
        """The rule of `ratesim.connect` that makes it, and that rule's options."""
        raise NotImplementedError


AnyWiring: TypeAlias = Wiring | Implicit


def degrees(wiring: AnyWiring, at_rows: bool) -> np.ndarray:
    """The number of synapses at each row, or at each column."""
    if isinstance(wiring, Implicit):
        return wiring.degrees(at_rows)
    if isinstance(wiring, Convolution):
        counts = np.zeros(wiring.target if at_rows else wiring.source)
        for _, _, target, source in wiring.offsets():
            counts[:, *(target if at_rows else source)] += wiring.shape[at_rows]
        return counts.ravel()
    if at_rows:
        return np.diff(wiring.row_starts)
    if isinstance(wiring, Dense):
        return np.full(wiring.columns, wiring.rows)
    return np.bincount(wiring.column_of, minlength=wiring.columns)
