"""Operators for products with matrices: tiny, wide, sparse and banded.

All take the same first arguments: source, total, positive,
negative, rows, and whether the total and the signed parts are wanted. They make the parts in the
same pass over the weights, and the total does not depend on whether they do.
"""

from typing import Any

from numba import int32, int64, uint16

from ratesim.backends.cpu.operators.maths import fma, relu, where
from ratesim.backends.cpu.operators.vectors import (
    REGISTER,
    add,
    add_lanes,
    add_products,
    lanes,
    load,
    multiply_lanes,
    negative_part,
    positive_part,
    prefetch,
    zeros_of,
)
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    OBSERVED,
    STEP,
    array,
    arrays_are_distinct,
    compiled,
    inlined,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.team import share

_STRETCH = 256  # rows
_zero_sums = zeros_of(lambda itemsize: 4 * REGISTER // itemsize)  # each waits for its last term


@compiled
def tiny_product(a: Any, run: Any, zero: Any) -> None:
    """..., columns, weights as (row, column). Too small for vectors."""
    first, last = share(a[8], run)
    columns, wants_parts = a[11], a[10] != 0 and run[OBSERVED] != 0
    for b in range(run[ELEMENTS]):
        source, row = array(a, 0, b, zero), first
        while row < last:  # the compiler would unroll a range, which costs more than it saves here
            weights, total, k = shifted(pointer(a[12], zero), row * columns), zero, 0
            while k < columns:
                total, k = fma(weights[k], source[k], total), k + 1
            if a[9]:
                array(a, 2, b, zero)[row] = total
            if wants_parts:
                positive = negative = zero
                for k in range(columns):
                    term = weights[k] * source[k]
                    positive, negative = positive + relu(term), negative - relu(-term)
                array(a, 4, b, zero)[row], array(a, 6, b, zero)[row] = positive, negative
            row += 1


@compiled
def wide_product(a: Any, run: Any, zero: Any) -> None:
    """The same for a few long rows, as of a readout, whose vectors run along the row."""
    first, last = share(a[8], run)
    columns, empty = a[11], _zero_sums(zero)
    width = lanes(empty)
    whole = columns - columns % width
    for b in range(run[ELEMENTS]):
        source = array(a, 0, b, zero)
        for row in range(first, last):
            weights = shifted(pointer(a[12], zero), row * columns)
            if a[9]:
                sums = empty
                for k in range(0, whole, width):
                    sums = add_products(sums, load(weights, k, empty), load(source, k, empty))
                total = add_lanes(sums)
                for k in range(whole, columns):
                    total = fma(weights[k], source[k], total)
                array(a, 2, b, zero)[row] = total
            if a[10] and run[OBSERVED]:
                above = below = empty
                for k in range(0, whole, width):
                    terms = multiply_lanes(load(weights, k, empty), load(source, k, empty))
                    above, below = (
                        add(above, positive_part(terms)),
                        add(below, negative_part(terms)),
                    )
                positive, negative = add_lanes(above), add_lanes(below)
                for k in range(whole, columns):
                    term = weights[k] * source[k]
                    positive, negative = positive + relu(term), negative - relu(-term)
                array(a, 4, b, zero)[row], array(a, 6, b, zero)[row] = positive, negative


@inlined
def _sparse(a: Any, run: Any, zero: Any, column_of: Any) -> None:
    together = 1 if a[14] else run[ELEMENTS]
    for b in range(0, run[ELEMENTS], together):
        source, is_due = array(a, 0, b, zero), not a[14]
        for k in range(a[14]):
            is_due |= source[k] - source[k] != 0
        if is_due:
            _sparse_rows(a, run, zero, column_of, b, b + together)


@inlined
def _sparse_rows(a: Any, run: Any, zero: Any, column_of: Any, top: int, bottom: int) -> None:
    starts, weights = pointer(a[11], int64), pointer(a[13], zero)
    first, last = share(a[8], run)
    backwards = run[STEP] & 1 and last - first > _STRETCH
    for turn in range(first, last):
        row = turn
        if backwards:  # stretch by stretch, to find the last step's last rows still in the cache
            done = (turn - first) // _STRETCH * _STRETCH
            row = max(first, last - done - _STRETCH) + turn - first - done
        start, stop = starts[row], starts[row + 1]
        for b in range(top, bottom):
            source = array(a, 0, b, zero)
            if a[9]:
                p, k = zero, start
                if stop - start >= 8:  # four chains, as each addition waits for the last
                    q = r = s = zero
                    while k + 4 <= stop:
                        prefetch(weights, k + 512)
                        p = fma(weights[k], source[column_of[k]], p)
                        q = fma(weights[k + 1], source[column_of[k + 1]], q)
                        r = fma(weights[k + 2], source[column_of[k + 2]], r)
                        s = fma(weights[k + 3], source[column_of[k + 3]], s)
                        k += 4
                    p = (p + q) + (r + s)
                while k < stop:
                    p = fma(weights[k], source[column_of[k]], p)
                    k += 1
                array(a, 2, b, zero)[row] = p
            if a[10] and run[OBSERVED]:
                positive = negative = zero
                for k in range(start, stop):
                    term = weights[k] * source[column_of[k]]
                    positive += relu(term)
                    negative -= relu(-term)
                array(a, 4, b, zero)[row], array(a, 6, b, zero)[row] = positive, negative


@compiled
def sparse_product(a: Any, run: Any, zero: Any) -> None:
    """..., row starts, 32-bit columns, weights, and 0 or the size of the source

    With that size, it redoes just the elements that send an infinity or NaN, which a dense
    product has passed through its zeros.
    """
    _sparse(a, run, zero, pointer(a[12], int32))


@compiled
def narrow_sparse_product(a: Any, run: Any, zero: Any) -> None:
    """The same with 16-bit columns, which leaves less to read from memory."""
    _sparse(a, run, zero, pointer(a[12], uint16))


@compiled
def banded_product(a: Any, run: Any, zero: Any) -> None:
    """..., the number of diagonals, each one's offset, first and last row and start, their weights

    The rows go stretch by stretch, so that their sums stay in the nearest cache.
    """
    bands, (first, last) = pointer(a[12], int64), share(a[8], run)
    wants_parts = a[10] != 0 and run[OBSERVED] != 0
    for b in range(run[ELEMENTS]):
        total, positive, negative = array(a, 2, b, zero), array(a, 4, b, zero), array(a, 6, b, zero)
        for top in range(first, last, 4 * _STRETCH):
            bottom = min(last, top + 4 * _STRETCH)
            for k in range(top, bottom if a[9] else top):
                total[k] = zero
            for k in range(top, bottom if wants_parts else top):
                positive[k] = negative[k] = zero
            for n in range(0, 4 * a[11], 4):
                source = shifted(array(a, 0, b, zero), bands[n])
                weights = shifted(pointer(a[13], zero), bands[n + 3])
                start, stop = max(top, bands[n + 1]), min(bottom, bands[n + 2])
                _add_band(total, weights, source, start, stop if a[9] else start)
                for k in range(start, stop if wants_parts else start):
                    term = weights[k] * source[k]
                    positive[k], negative[k] = positive[k] + relu(term), negative[k] - relu(-term)


@inlined
def _add_band(total: Any, weights: Any, source: Any, start: int, stop: int) -> None:
    arrays_are_distinct()
    for k in range(start, stop):  # where there is no synapse, an infinity does not pass
        total[k] = where(weights[k], fma(weights[k], source[k], total[k]), total[k])
