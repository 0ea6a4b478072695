"""Operators for a scan's delays. A history there is each unit's series over the whole call.

The step at `POSITION` finds a value at that place plus a fixed offset. As in `delays`, synapses
with long lags are served for `AHEAD` steps at once, with one vector operation each.
"""

from typing import Any

from numba import int32, int64

from ratesim.backends.cpu.operators.delays import AHEAD, sum_ahead, zero_block
from ratesim.backends.cpu.operators.maths import fma
from ratesim.backends.cpu.operators.vectors import (
    add_lanes,
    add_scaled,
    load,
    multiply_lanes,
    store,
)
from ratesim.backends.cpu.runtime.primitives import (
    COUNT,
    ELEMENTS,
    POSITION,
    THREAD,
    array,
    compiled,
    inlined,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.team import share

READ, WRITE, ADD = range(3)


@compiled
def exchange(a: Any, run: Any, zero: Any) -> None:
    """series, values, size, length of a series, offset, what to do with the series"""
    first, last = share(a[4], run)
    length, action = a[5], a[7]
    for b in range(run[ELEMENTS]):
        series, values = shifted(array(a, 0, b, zero), run[POSITION] + a[6]), array(a, 2, b, zero)
        for k in range(first, last):
            if action == READ:
                values[k] = series[k * length]
            else:
                series[k * length] = values[k] + series[k * length] if action == ADD else values[k]


@compiled
def product(a: Any, run: Any, zero: Any) -> None:
    """series, the rows' values, scratch for `AHEAD` of each, rows; then row starts, offsets and
    weights, of the far synapses and of the near ones. The next two take the same.
    """
    starts, offsets, weights = pointer(a[10], int64), pointer(a[11], int32), pointer(a[12], zero)
    first, last = share(a[6], run)
    lane = run[POSITION] % AHEAD
    for b in range(run[ELEMENTS]):
        series = shifted(array(a, 0, b, zero), run[POSITION])
        target, totals = array(a, 2, b, zero), array(a, 4, b, zero)
        if lane == 0:
            sum_ahead(shifted(a, 7), series, totals, first, last, zero)
        for row in range(first, last):
            total, k = totals[row * AHEAD + lane], starts[row]
            while k < starts[row + 1]:
                total = fma(weights[k], series[offsets[k]], total)
                k += 1
            target[row] = total


@inlined
def _gather(a: Any, run: Any, b: int, first: int, last: int, zero: Any) -> Any:
    """Note the rows' values in their lane. Time runs backwards, so the last step comes first."""
    values, block, lane = array(a, 2, b, zero), array(a, 4, b, zero), run[POSITION] % AHEAD
    if run[POSITION] == run[COUNT] - 1:
        for k in range(first * AHEAD, last * AHEAD):
            block[k] = zero
    for row in range(first, last):
        block[row * AHEAD + lane] = values[row]
    return block


@compiled
def spread(a: Any, run: Any, zero: Any) -> None:
    """The transpose of `product`. Rows add to the same places, so it takes one thread."""
    rows, empty = 0 if run[THREAD] else a[6], zero_block(zero)
    for b in range(run[ELEMENTS]):
        series, values = shifted(array(a, 0, b, zero), run[POSITION]), array(a, 2, b, zero)
        block = _gather(a, run, b, 0, rows, zero)
        starts, offsets, weights = (
            pointer(a[10], int64),
            pointer(a[11], int32),
            pointer(a[12], zero),
        )
        for row in range(rows):
            k = starts[row]
            while k < starts[row + 1]:
                series[offsets[k]] = fma(weights[k], values[row], series[offsets[k]])
                k += 1
        starts, offsets, weights = pointer(a[7], int64), pointer(a[8], int32), pointer(a[9], zero)
        for row in range(0 if run[POSITION] % AHEAD else rows):
            own = load(block, row * AHEAD, empty)
            for k in range(starts[row], starts[row + 1]):
                store(
                    series, offsets[k], add_scaled(load(series, offsets[k], empty), own, weights[k])
                )


@compiled
def outer(a: Any, run: Any, zero: Any) -> None:
    """The weights' gradient. The past is all known, so every synapse is listed as far."""
    starts, offsets, total = pointer(a[7], int64), pointer(a[8], int32), pointer(a[9], zero)
    first, last = share(a[6], run)
    empty = zero_block(zero)
    for b in range(run[ELEMENTS]):
        series = shifted(array(a, 0, b, zero), run[POSITION])
        block = _gather(a, run, b, first, last, zero)
        for row in range(first, first if run[POSITION] % AHEAD else last):
            own = load(block, row * AHEAD, empty)
            for k in range(starts[row], starts[row + 1]):
                total[k] += add_lanes(multiply_lanes(own, load(series, offsets[k], empty)))
