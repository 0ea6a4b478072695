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
        self._workers, self._entries = workers, [0] * fixed_entries
        self._own: dict[int, list[int]] = {}  # the entries that differ between workers
        self._per_element: dict[int, int] = {}
        self._frozen: Callable[[int, int], np.ndarray] | None = None
        self._kept: dict[int, Any] = {}  # what the addresses point into
        self._series: list[tuple[int, list[int], Series]] = []

    def put(self, position: int, *values: int | np.ndarray | Rows | Private) -> int:
        """Write entries from a position on, and return the position after them."""
        self._frozen, entries = None, list[int]()
        for value in values:
            at = position + len(entries)
            self._per_element.pop(at, None)
            if isinstance(value, np.ndarray):
                self._kept[at] = value
                entries.append(value.ctypes.data)
            elif isinstance(value, Rows | Private):
                self._kept[at] = value
                entries += self._arrays(at, value)
            else:
                entries.append(int(value))
        self._entries[position : position + len(entries)] = entries
        return position + len(entries)

    def _arrays(self, position: int, value: Rows | Private) -> list[int]:
        starts = [array.ctypes.data for array in value.arrays]
        if isinstance(value, Series):
            starts, stride = starts or [value.on_tape or 0], value.row_bytes
            self._series.append((position, starts, value))
        elif isinstance(value, Rows):
            stride = value.arrays[0].strides[0] if len(value.arrays[0]) > 1 else 0
            if value.whole_batch:
                self._per_element[position] = stride
        if len(starts) > 1:
            self._own[position] = starts
        return starts[:1] if isinstance(value, Private) else [starts[0], stride]

    @property
    def size(self) -> int:
        return len(self._entries)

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
            at = self.append(position, starts[0], series.row_bytes, series.on_tape is not None)
            self._own[at + 1] = starts
        return middle

    def frozen(self) -> Callable[[int, int], np.ndarray]:
        """A function from a worker and a tile's first element to the table for them."""
        self._frozen = self._frozen or self._freeze()
        return self._frozen

    def _freeze(self) -> Callable[[int, int], np.ndarray]:
        bases = np.array([self._entries], np.int64).repeat(self._workers, axis=0)
        for position, starts in self._own.items():
            bases[:, position] = starts
        per_element = np.zeros(self.size, np.int64)
        per_element[list(self._per_element)] = list(self._per_element.values())
        return lambda worker, first: bases[worker] + first * per_element
