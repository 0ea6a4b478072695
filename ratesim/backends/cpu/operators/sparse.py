"""Operators for sparse weights and many rows at once: the product, and the weights' gradient.

Groups of rows are turned on their side, so that each synapse takes one vector operation.
"""

from typing import Any

from numba import int32, int64

from ratesim.backends.cpu.operators.vectors import (
    add,
    add_lanes,
    add_scaled,
    lanes,
    load,
    multiply_lanes,
    store,
    zeros_of,
)
from ratesim.backends.cpu.runtime.primitives import ELEMENTS, array, compiled, pointer, shifted
from ratesim.backends.cpu.runtime.team import share

GROUP, OUTER_BYTES = 8, 128  # rows in a group for the product; a unit's bytes for the gradient

_zero_group = zeros_of(lambda itemsize: GROUP)
_zero_outer = zeros_of(lambda itemsize: OUTER_BYTES // itemsize)


@compiled
def _turn(turned: Any, a: Any, first: int, count: int, size: int, width: int, zero: Any) -> None:
    """Rows from `first` on as (unit, row), with zeros after the first `count`."""
    source = array(a, 0, first, zero)
    for unit in range(size):
        for n in range(width):
            turned[unit * width + n] = source[n * size + unit] if n < count else zero


@compiled
def product(a: Any, run: Any, zero: Any) -> None:
    """source, target, their sizes, row starts, columns, weights, scratch for a group and a row"""
    starts, columns, weights = pointer(a[6], int64), pointer(a[7], int32), pointer(a[8], zero)
    turned, sums, empty, size = pointer(a[9], zero), pointer(a[10], zero), _zero_group(zero), a[5]
    first, last = share(size, run)
    for b in range(0, run[ELEMENTS], GROUP):
        count, target = min(GROUP, run[ELEMENTS] - b), array(a, 2, b, zero)
        _turn(turned, a, b, count, a[4], GROUP, zero)
        for row in range(first, last):
            p = q = r = s = empty  # four chains, as each addition waits for the last
            k, stop = starts[row], starts[row + 1]
            while k + 4 <= stop and stop - starts[row] >= 8:  # in the order of `matrices._sparse`
                p = add_scaled(p, load(turned, columns[k] * GROUP, empty), weights[k])
                q = add_scaled(q, load(turned, columns[k + 1] * GROUP, empty), weights[k + 1])
                r = add_scaled(r, load(turned, columns[k + 2] * GROUP, empty), weights[k + 2])
                s = add_scaled(s, load(turned, columns[k + 3] * GROUP, empty), weights[k + 3])
                k += 4
            p = add(add(p, q), add(r, s))
            while k < stop:
                p = add_scaled(p, load(turned, columns[k] * GROUP, empty), weights[k])
                k += 1
            store(sums, 0, p)
            for n in range(count):
                target[n * size + row] = sums[n]


@compiled
def outer(a: Any, run: Any, zero: Any) -> None:
    """The columns' values, the rows', their sizes, row starts, columns, the total, and scratch for
    a group of each side.
    """
    starts, columns, total = pointer(a[6], int64), pointer(a[7], int32), pointer(a[8], zero)
    at_columns, at_rows, empty = pointer(a[9], zero), pointer(a[10], zero), _zero_outer(zero)
    width = lanes(empty)
    first, last = share(a[5], run)
    for b in range(0, run[ELEMENTS], width):
        _turn(at_columns, a, b, run[ELEMENTS] - b, a[4], width, zero)
        _turn(at_rows, shifted(a, 2), b, run[ELEMENTS] - b, a[5], width, zero)
        for row in range(first, last):
            own = load(at_rows, row * width, empty)
            for k in range(starts[row], starts[row + 1]):
                total[k] += add_lanes(
                    multiply_lanes(own, load(at_columns, columns[k] * width, empty))
                )
