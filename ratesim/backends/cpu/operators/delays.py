"""The operator for a product in which each synapse has its own lag, and its arguments.

Reading one delayed value for each synapse and step is slow. But a synapse with a lag of `AHEAD`
steps or more already has its next `AHEAD` values, and they are one vector if each unit's past lies
in a row. So these far synapses are summed for several steps at once. Each step's sum has one fixed
order, wherever in such a block it falls.
"""

from typing import Any

import numpy as np
from numba import int32, int64

from ratesim.backends.cpu.operators.maths import fma, relu
from ratesim.backends.cpu.operators.vectors import (
    add,
    add_scaled,
    load,
    negative_part,
    positive_part,
    scale,
    store,
    zeros_of,
)
from ratesim.backends.cpu.operators.walks import in_ring
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    EVERY,
    OBSERVED,
    POSITION,
    STEP,
    array,
    compiled,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.team import share, wait
from ratesim.backends.synapse_views import sending_units
from ratesim.description.wiring import Wiring
from ratesim.errors import RatesimError
from ratesim.plan.program import History

AHEAD = 8  # steps

zero_block = zeros_of(lambda itemsize: AHEAD)


def ring_offsets(wiring: Wiring, history: History) -> np.ndarray:
    """Where each synapse reads the ring, from the start of the present step's row."""
    if history.ring.space.size >= 2**31:
        owner = history.ring.name.partition(".")[0]
        raise RatesimError(f"The delays of '{owner}' need a history of over 2**31 values.")
    return (sending_units(wiring) - history.lag * history.source.space.size).astype(np.int32)


def slack(history: History) -> int:
    """The steps for which the series slide through their memory, before they are laid out anew."""
    return AHEAD * (128 + history.ring.space.size // (4 * AHEAD))


def synapse_lists(
    wiring: Wiring, history: History, weights: np.ndarray, dtype: np.dtype
) -> list[np.ndarray]:
    """Row starts, offsets and weights: of the near synapses in the ring, then of the far ones."""
    in_the_ring = ring_offsets(wiring, history)
    in_the_series = (sending_units(wiring) + 1) * history.depth - history.lag
    is_near, is_far = (history.lag > 0) & (history.lag < AHEAD), history.lag >= AHEAD
    lists = []
    for offsets, group in ((in_the_ring, is_near), (in_the_series, is_far)):
        listed = np.flatnonzero(group & (weights != 0))
        starts = np.searchsorted(listed, wiring.row_starts).astype(np.int64)
        lists += [starts, offsets[listed].astype(np.int32), weights[listed].astype(dtype)]
    return lists


@compiled
def delayed_product(a: Any, run: Any, zero: Any) -> None:
    """As for a matrix, with the ring as the source; then scratch for the series and for the sums
    ahead, the ring's width and depth, the slack, and the `synapse_lists`.

    Each unit's series of `depth` values moves up by one place a step, so that its newest value
    takes the place of the next unit's oldest.
    """
    rows, width, depth = a[8], a[15], a[16]
    lane, slid = run[POSITION] % AHEAD, run[POSITION] % a[17]
    wants_parts = a[10] != 0 and run[OBSERVED] != 0
    if lane == 0:
        first, last = share(width, run)
        for b in range(run[ELEMENTS]):
            series = shifted(array(a, 11, b, zero), slid + depth)
            ages = min(AHEAD, depth) if slid else depth
            _lay_out(array(a, 0, b, zero), series, first, last, width, depth, ages, run[STEP])
        wait(run)
    first, last = share(rows, run)
    starts, offsets, weights = pointer(a[18], int64), pointer(a[19], int32), pointer(a[20], zero)
    now, size = run[STEP] % depth * width, depth * width
    for b in range(run[ELEMENTS]):
        ring, series = array(a, 0, b, zero), shifted(array(a, 11, b, zero), slid - lane)
        totals = array(a, 13, b, zero)
        positives, negatives = shifted(totals, rows * AHEAD), shifted(totals, 2 * rows * AHEAD)
        if lane == 0:
            sum_ahead(shifted(a, 21), series, totals, first, last, zero)
        if wants_parts and lane < run[EVERY]:  # the block's first sample
            _parts_ahead(a, series, positives, negatives, first, last, zero)
        for row in range(first, last if a[9] else first):
            total = totals[row * AHEAD + lane]
            k = starts[row]
            while k < starts[row + 1]:
                total = fma(weights[k], ring[in_ring(now + offsets[k], size)], total)
                k += 1
            array(a, 2, b, zero)[row] = total
        for row in range(first, last if wants_parts else first):
            positive, negative = positives[row * AHEAD + lane], negatives[row * AHEAD + lane]
            for k in range(starts[row], starts[row + 1]):
                term = weights[k] * ring[in_ring(now + offsets[k], size)]
                positive, negative = positive + relu(term), negative - relu(-term)
            array(a, 4, b, zero)[row], array(a, 6, b, zero)[row] = positive, negative


@compiled
def _lay_out(
    ring: Any, series: Any, first: int, last: int, width: int, depth: int, ages: int, step: int
) -> None:
    """Copy the newest rows of the ring to the ends of the units' series."""
    for age in range(1, ages + 1):
        values = shifted(ring, (step + depth - age) % depth * width)
        for unit in range(first, last):
            series[unit * depth - age] = values[unit]


@compiled
def sum_ahead(a: Any, series: Any, totals: Any, first: int, last: int, zero: Any) -> None:
    """`a` begins with the far synapses' row starts, offsets and weights."""
    starts, offsets, weights = pointer(a[0], int64), pointer(a[1], int32), pointer(a[2], zero)
    empty = zero_block(zero)
    for row in range(first, last):
        p = q = empty  # two chains, as each addition waits for the last
        k, stop = starts[row], starts[row + 1]
        while k + 2 <= stop:
            p = add_scaled(p, load(series, offsets[k], empty), weights[k])
            q = add_scaled(q, load(series, offsets[k + 1], empty), weights[k + 1])
            k += 2
        if k < stop:
            p = add_scaled(p, load(series, offsets[k], empty), weights[k])
        store(totals, row * AHEAD, add(p, q))


@compiled
def _parts_ahead(
    a: Any, series: Any, positives: Any, negatives: Any, first: int, last: int, zero: Any
) -> None:
    starts, offsets, weights = pointer(a[21], int64), pointer(a[22], int32), pointer(a[23], zero)
    empty = zero_block(zero)
    for row in range(first, last):
        positive = negative = empty
        for k in range(starts[row], starts[row + 1]):
            terms = scale(load(series, offsets[k], empty), weights[k])
            positive = add(positive, positive_part(terms))
            negative = add(negative, negative_part(terms))
        store(positives, row * AHEAD, positive)
        store(negatives, row * AHEAD, negative)
