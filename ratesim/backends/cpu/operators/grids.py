"""See that a matrix of weights is a convolution: that a weight depends only on the offset between
its two units on their grid. That is so for lattices, rings, neural fields and most of
`by_distance`. It may also depend on the units' channels, which are stacked or interleaved.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from math import isqrt, prod
from typing import Any

import numpy as np
from numba import float64, int32, int64

from ratesim.backends import for_each
from ratesim.backends.cpu.operators.geometry import Axis, Geometry, interleaved, shared_geometry
from ratesim.backends.cpu.runtime.cache import callable_at, operator_address
from ratesim.backends.cpu.runtime.primitives import compiled, pointer, shifted
from ratesim.description.wiring import Dense, Sparse

_FEWEST, _FEWEST_BANDED = 1 << 14, 1 << 10  # synapses
_PIECE = 1 << 20  # synapses that a thread compares at a time
_LONGEST_PERIOD, _MOST_CHANNELS = 4, 16


def as_convolution(
    wiring: Dense | Sparse, weights: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[Geometry, np.ndarray] | None:
    """With its kernel, if it is one to within rounding. `shape` is that of the units."""
    is_banded = isinstance(wiring, Sparse) and wiring.bands is not None
    if wiring.size < (_FEWEST_BANDED if is_banded else _FEWEST) or wiring.rows != wiring.columns:
        return None
    row = cache(partial(_row, wiring, weights))
    tolerance = max(np.finfo(dtype).eps / 4, 4e-15) * np.abs(row(0)).max()
    # A transform of like weights would not leave like units exactly alike.
    if np.ptp(row(0)[1:]) == 0 and row(0)[1]:
        return None
    for units, period in _layouts(shape or (wiring.rows,), row, tolerance):
        table = _by_offset(row, units)
        if _holds(table, wiring, weights, units, tolerance):
            return _trimmed(table, units.shape[1:], period, tolerance)
    return None


def _layouts(
    shape: tuple[int, ...], row: Callable[[int], np.ndarray], tolerance: float
) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """The units as (channel, y, x) and the period, in each way that the first rows allow."""
    size, side = prod(shape), isqrt(prod(shape))

    @cache
    def repeats(shift: int) -> bool:
        first = row(0)[:-shift]
        is_repeated = (np.abs(first - row(shift)[shift:]) <= tolerance)[np.abs(first) > tolerance]
        return 2 * is_repeated.sum() >= max(1, is_repeated.size)

    def shortest(length: int, stride: int) -> int:
        periods = (n for n in range(1, min(_LONGEST_PERIOD + 1, length)) if length % n == 0)
        return 1 if length == 1 else next((n for n in periods if repeats(n * stride)), 0)

    grids = [(1, prod(shape[:-1]), shape[-1])]
    grids.append((1, side, side) if len(shape) == 1 else (shape[0], prod(shape[1:-1]), shape[-1]))
    for stacked, height, width in grids:
        across = shortest(width, 1) if stacked * height * width == size else 0
        down = across and shortest(height, width)
        if 0 < (channels := stacked * down * across) <= _MOST_CHANNELS:
            maps = channels, height // down, width // across
            yield interleaved(maps, (down, across)), (down, across)


def _row(wiring: Dense | Sparse, weights: np.ndarray, row: int) -> np.ndarray:
    if isinstance(wiring, Dense):
        return weights[row * wiring.columns :][: wiring.columns]
    values, span = np.zeros(wiring.columns), slice(*wiring.row_starts[row : row + 2])
    values[wiring.column_of[span]] = weights[span]
    return values


def _by_offset(row: Callable[[int], np.ndarray], units: np.ndarray) -> np.ndarray:
    """As (target channel, source channel, y, x). The corners see every offset between them."""
    channels, height, width = units.shape
    table = np.zeros((channels, channels, 2 * height - 1, 2 * width - 1))
    for channel, y, x in product(range(channels), {0, height - 1}, {0, width - 1}):
        seen = row(units[channel, y, x])[units]
        table[channel, :, height - 1 - y :, width - 1 - x :][:, :height, :width] = seen
    return table


def _holds(
    table: np.ndarray,
    wiring: Dense | Sparse,
    weights: np.ndarray,
    units: np.ndarray,
    tolerance: float,
) -> bool:
    """Whether each synapse has its offset's weight, and no pair that needs a synapse lacks one."""
    (channel, y, x), area = np.ix_(*map(np.arange, units.shape)), table[0, 0].size
    as_source, as_target = np.empty((2, units.size), np.int32)
    as_source[units] = channel * area + y * table.shape[3] + x
    as_target[units] = channel * len(table) * area + area // 2 - y * table.shape[3] - x
    starts = np.ascontiguousarray(wiring.row_starts, np.int64)
    given, columns = np.ascontiguousarray(weights, np.float64), getattr(wiring, "column_of", y)
    arrays = table, given, as_source, starts, columns, np.array([tolerance]), as_target
    common = [*(array.ctypes.data for array in arrays), isinstance(wiring, Dense)]
    height = max(1, _PIECE * wiring.rows // wiring.size)
    jobs = np.array(
        [
            [*common, row, min(row + height, wiring.rows), 0, 0]
            for row in range(0, wiring.rows, height)
        ]
    )
    call = callable_at(operator_address(compare, np.dtype("f8")))
    for_each(lambda job: call(job.ctypes.data, 0), list(jobs))
    pairs = np.outer(*(n - np.abs(np.arange(1 - n, n)) for n in units.shape[1:]))
    return not jobs[:, -2].any() and jobs[:, -1].sum() == (pairs * (table != 0)).sum()


@compiled
def compare(a: Any, run: Any, zero: Any) -> None:
    """table, weights, each source's share of a place in the table, row starts, columns,
    tolerance, each target's share, whether dense, the first and last row. It counts the wrong and
    the needed synapses.
    """
    weights, places = pointer(a[1], float64), pointer(a[2], int32)
    starts, columns, tolerance = (
        pointer(a[3], int64),
        pointer(a[4], int32),
        pointer(a[5], float64)[0],
    )
    wrong = needed = 0
    for row in range(a[8], a[9]):
        table = shifted(pointer(a[0], float64), pointer(a[6], int32)[row])
        for k in range(starts[row], starts[row + 1]):
            expected = table[places[k - starts[row] if a[7] else columns[k]]]
            wrong += not abs(weights[k] - expected) <= tolerance
            needed += expected != 0
        if wrong:
            break
    a[10], a[11] = wrong, needed


def _trimmed(
    table: np.ndarray, grid: tuple[int, ...], period: tuple[int, int], tolerance: float
) -> tuple[Geometry, np.ndarray]:
    axes, table = [], table.transpose(2, 3, 0, 1)
    for size in grid:  # each turn exchanges y and x
        wraps = size > 1 and bool((np.abs(table[: size - 1] - table[size:]) <= tolerance).all())
        offsets = np.arange(size) - size // 2 if wraps else np.arange(1 - size, size)
        used = offsets[table[offsets + size - 1].any(axis=(1, 2, 3))]
        table = table[used[0] + size - 1 : used[-1] + size].swapaxes(0, 1)
        axes.append(Axis(size, size, table.shape[1], -int(used[0]), wraps))
    geometry = shared_geometry(*table.shape[2:], (axes[0], axes[1]), period)
    return geometry, table.transpose(2, 3, 0, 1)
