"""The addresses and sizes that compiled code reads, for each worker and tile of the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ratesim.backends.buffers import allocate
from ratesim.backends.cpu.runtime.cache import operator_address
from ratesim.backends.cpu.runtime.primitives import ALWAYS

_ALIGNMENT = 64


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, and share their last one with no other thread's array."""
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = allocate((size + 2 * _ALIGNMENT,), np.uint8, zeroed=True)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Rows:
    """An array with a row for each batch element. It takes two entries: address and stride.

    `arrays` has one array for all workers, or one for each. With `whole_batch` it has the whole
    batch's rows; otherwise those of one tile, or a single row for all.
    """

    arrays: Sequence[np.ndarray]
    whole_batch: bool = False


@dataclass(frozen=True)
class Series(Rows):
    """A row for each step and element, of which the table names the present step's first.

    Its arrays hold a block of steps. One on the tape has none, and starts at an offset there.
    """

    row_bytes: int = 0
    on_tape: int | None = None


@dataclass(frozen=True)
class Private:
    """Scratch memory, one array for each worker. It takes one entry."""

    arrays: Sequence[np.ndarray]


@dataclass(frozen=True)
class Invocation:
    """One call of an operator. An array among the arguments is passed as its address."""

    operator: Callable[..., None]
    arguments: Sequence[Any]  # as for `AddressTable.put`
    when: int = ALWAYS
    dtype: np.dtype | None = None  # if not the run's


class AddressTable:
    def __init__(self, fixed_entries: int, workers: int, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._bases = [[0] * fixed_entries for _ in range(workers)]
        self._per_element = [0] * fixed_entries
        self._kept: dict[int, Any] = {}  # what the addresses point into
        self._series: list[tuple[int, list[int], Series]] = []

    def put(self, position: int, *values: int | np.ndarray | Rows | Private) -> int:
        """Write entries from a position on, and return the position after them."""
        for value in values:
            self._kept[position] = value
            if isinstance(value, Series):
                starts = [array.ctypes.data for array in value.arrays] or [value.on_tape or 0]
                self._series.append((position, starts, value))
                self._set(position, starts)
                position += 1
                self._set(position, [value.row_bytes])
            elif isinstance(value, Rows | Private):
                first = value.arrays[0]
                stride = first.strides[0] if len(first) > 1 else 0
                moves = isinstance(value, Rows) and value.whole_batch
                self._set(position, [array.ctypes.data for array in value.arrays], stride * moves)
                if isinstance(value, Rows):
                    position += 1
                    self._set(position, [stride])
            else:
                self._set(
                    position, [value.ctypes.data if isinstance(value, np.ndarray) else int(value)]
                )
            position += 1
        return position

    @property
    def size(self) -> int:
        return len(self._per_element)

    def append(self, *values: int | np.ndarray | Rows | Private) -> int:
        """Write entries at the end, and return where they start."""
        start = self.size
        self.put(start, *values)
        return start

    def put_calls(self, position: int, calls: Sequence[Invocation]) -> list[int]:
        """Append calls, to which `position` leads. Returns where their arguments start."""
        self.put(position, self.size)
        starts = []
        for call in calls:
            address = operator_address(
                call.operator, self._dtype if call.dtype is None else call.dtype
            )
            start = self.append(address, 0, call.when, *call.arguments)
            self.put(start + 1, self.size - start)
            starts.append(start + 3)
        self.append(0)
        return starts

    def append_series(self, below: int) -> int:
        """List the entries that follow the step, for `scans.drive`. Returns where the list's part
        for the positions `below` ends.
        """
        middle = self.size + 4 * sum(position < below for position, _, _ in self._series)
        for position, starts, series in self._series:
            self._set(self.append(position) + 1, starts)
            self.append(series.row_bytes, series.on_tape is not None)
        return middle

    def frozen(self) -> Callable[[int, int], np.ndarray]:
        """A function from a worker and a tile's first element to the table for them."""
        bases, per_element = np.array(self._bases, np.int64), np.array(self._per_element, np.int64)
        return lambda worker, first: bases[worker] + first * per_element

    def _set(self, position: int, values: Sequence[int], per_element: int = 0) -> None:
        for worker, entries in enumerate(self._bases):
            entries[position : position + 1] = [values[worker % len(values)]]
        self._per_element[position : position + 1] = [per_element]
