"""See that a matrix of weights is a convolution: that a weight depends only on the offset between
its two units on their grid. That is so for rings, neural fields and most of `by_distance`.
"""

from math import isqrt, prod
from typing import Any

import numpy as np
from numba import float64, int32, int64

from ratesim.backends import for_each
from ratesim.backends.cpu.operators.fourier_plans import Axis, Geometry, shared_geometry
from ratesim.backends.cpu.runtime.cache import callable_at, operator_address
from ratesim.backends.cpu.runtime.primitives import compiled, pointer, shifted
from ratesim.description.wiring import Dense, Sparse

_FEWEST = 1 << 14  # synapses
_PIECE = 1 << 20  # synapses that a thread compares at a time


def as_convolution(
    wiring: Dense | Sparse, weights: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[Geometry, np.ndarray] | None:
    """With its kernel, if it is one to within rounding. `shape` is that of the units."""
    size, side = wiring.rows, isqrt(wiring.rows)
    if wiring.size < _FEWEST or size != wiring.columns:
        return None
    first, second = (_row(wiring, weights, row) for row in (0, 1))
    tolerance = max(np.finfo(dtype).eps / 4, 4e-15) * np.abs(first).max()
    is_repeated = np.abs(first[:-1] - second[1:])[first[:-1] != 0] <= tolerance
    # Like weights are left alone, so that like units stay exactly alike.
    if 2 * is_repeated.sum() <= is_repeated.size or (np.ptp(first[1:]) == 0 and first[1]):
        return None
    grids = [(prod(shape[:-1]), shape[-1])] if len(shape) > 1 else [(1, size), (side, side)]
    for grid in grids:
        if prod(grid) == size:
            table = _by_offset(wiring, weights, grid)
            if _holds(table, wiring, weights, grid, tolerance):
                return _trimmed(table, grid, tolerance)
    return None


def _row(wiring: Dense | Sparse, weights: np.ndarray, row: int) -> np.ndarray:
    if isinstance(wiring, Dense):
        return weights[row * wiring.columns :][: wiring.columns]
    values, span = np.zeros(wiring.columns), slice(*wiring.row_starts[row : row + 2])
    values[wiring.column_of[span]] = weights[span]
    return values


def _by_offset(wiring: Dense | Sparse, weights: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """The units in the corners see every offset between them."""
    height, width = grid
    table = np.zeros((2 * height - 1, 2 * width - 1))
    for y in (0, height - 1):
        for x in (0, width - 1):
            seen = _row(wiring, weights, y * width + x).reshape(grid)
            table[height - 1 - y :, width - 1 - x :][:height, :width] = seen
    return table


def _holds(
    table: np.ndarray,
    wiring: Dense | Sparse,
    weights: np.ndarray,
    grid: tuple[int, int],
    tolerance: float,
) -> bool:
    """Whether each synapse has its offset's weight, and no pair that needs a synapse lacks one."""
    y, x = np.divmod(np.arange(wiring.rows, dtype=np.int32), np.int32(grid[1]))
    starts, columns = (
        np.ascontiguousarray(wiring.row_starts, np.int64),
        getattr(wiring, "column_of", y),
    )
    arrays = (
        table,
        np.ascontiguousarray(weights, np.float64),
        y * table.shape[1] + x,
        starts,
        columns,
    )
    limit, height = np.array([tolerance]), max(1, _PIECE * wiring.rows // wiring.size)
    common = [
        *(array.ctypes.data for array in (*arrays, limit)),
        isinstance(wiring, Dense),
        table.size // 2,
    ]
    jobs = np.array(
        [
            [*common, row, min(row + height, wiring.rows), 0, 0]
            for row in range(0, wiring.rows, height)
        ]
    )
    call = callable_at(operator_address(compare, np.dtype("f8")))
    for_each(lambda job: call(job.ctypes.data, 0), list(jobs))
    pairs = np.outer(*(n - np.abs(np.arange(1 - n, n)) for n in grid))
    return not jobs[:, -2].any() and jobs[:, -1].sum() == pairs[table != 0].sum()


@compiled
def compare(a: Any, run: Any, zero: Any) -> None:
    """table, weights, each unit's place in the table, row starts, columns, tolerance, whether
    dense, the table's middle, the first and last row. It counts the wrong and the needed synapses.
    """
    weights, places = pointer(a[1], float64), pointer(a[2], int32)
    starts, columns, tolerance = (
        pointer(a[3], int64),
        pointer(a[4], int32),
        pointer(a[5], float64)[0],
    )
    wrong = needed = 0
    for row in range(a[8], a[9]):
        table = shifted(pointer(a[0], float64), a[7] - places[row])
        for k in range(starts[row], starts[row + 1]):
            expected = table[places[k - starts[row] if a[6] else columns[k]]]
            wrong += not abs(weights[k] - expected) <= tolerance
            needed += expected != 0
        if wrong:
            break
    a[10], a[11] = wrong, needed


def _trimmed(
    table: np.ndarray, grid: tuple[int, int], tolerance: float
) -> tuple[Geometry, np.ndarray]:
    axes = []
    for size in grid:  # each turn transposes the table
        wraps = size > 1 and bool((np.abs(table[: size - 1] - table[size:]) <= tolerance).all())
        offsets = np.arange(size) - size // 2 if wraps else np.arange(1 - size, size)
        used = offsets[table[offsets + size - 1].any(axis=1)]
        table = table[used[0] + size - 1 : used[-1] + size].T
        axes.append(Axis(size, size, table.shape[1], -int(used[0]), wraps))
    return shared_geometry(1, 1, (axes[0], axes[1])), table[None, None]
