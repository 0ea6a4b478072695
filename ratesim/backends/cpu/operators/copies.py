"""Operators that move or reduce values. Each reads its arguments from `a`; see `table.Rows`."""

from typing import Any

from numba import float64, int64

from ratesim.backends.cpu.operators.maths import absolute, maximum
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    HAS_NEGATIVE,
    ORIGIN,
    STEP,
    array,
    arrays_are_distinct,
    compiled,
    copy_numbers,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.team import share


@compiled
def load(a: Any, run: Any, zero: Any) -> None:
    """data, row of each element, samples, samples in a row, size of a sample, target, size"""
    sample, width = pointer(a[3], int64)[run[STEP] - run[ORIGIN]], a[5]
    first, last = share(a[8], run)
    for b in range(run[ELEMENTS]):
        row = array(a, 1, b, int64)[0]
        source = shifted(pointer(a[0], zero), (row * a[4] + sample) * width)
        target = array(a, 6, b, zero)
        for k in range(first, last):
            target[k] = source[k if width > 1 else 0]


@compiled
def copy(a: Any, run: Any, zero: Any) -> None:
    """target, source, count, depth, then for each of the two: offset, ring stride, ring shift"""
    first, last = share(a[4], run)
    target_start = a[6] + (run[STEP] + a[8]) % a[5] * a[7]
    source_start = a[9] + (run[STEP] + a[11]) % a[5] * a[10]
    for b in range(run[ELEMENTS]):
        target = shifted(array(a, 0, b, zero), target_start + first)
        copy_numbers(target, shifted(array(a, 2, b, zero), source_start + first), last - first)


@compiled
def copy_strided(target: Any, source: Any, count: int, stride: int) -> None:
    arrays_are_distinct()
    for k in range(count):
        target[k] = source[k * stride]


@compiled
def total(a: Any, run: Any, zero: Any) -> None:
    """target, partial sums, their number, divisor"""
    first, last = share(run[ELEMENTS], run)
    for b in range(first, last):
        partial, whole = array(a, 2, b, zero), float64(0)
        for k in range(a[4]):
            whole += partial[k]
        array(a, 0, b, zero)[0] = whole / a[5]


@compiled
def largest(a: Any, run: Any, zero: Any) -> None:
    """target, source, size"""
    first, last = share(run[ELEMENTS], run)
    for b in range(first, last):
        array(a, 0, b, zero)[0] = _largest(array(a, 2, b, zero), a[4])


@compiled
def _largest(values: Any, size: int) -> Any:
    """Four at a time, as each comparison waits for the last."""
    p = q = r = s = values[size - 1]
    for k in range(0, size - 3, 4):
        p, q = maximum(p, values[k]), maximum(q, values[k + 1])
        r, s = maximum(r, values[k + 2]), maximum(s, values[k + 3])
    for k in range(size - size % 4, size):
        p = maximum(p, values[k])
    return maximum(maximum(p, q), maximum(r, s))


@compiled
def split_signs(a: Any, run: Any, zero: Any) -> None:
    """positive, negative, source, size. Notes whether anything is negative."""
    first, last = share(a[6], run)
    found = 0
    for b in range(run[ELEMENTS]):
        positive, negative = array(a, 0, b, zero), array(a, 2, b, zero)
        source = array(a, 4, b, zero)
        for k in range(first, last):
            positive[k] = zero if source[k] < 0 else source[k]
            negative[k] = source[k] if source[k] < 0 else zero
        for k in range(a[6]):
            found |= source[k] < 0
    run[HAS_NEGATIVE] = found


@compiled
def sizes(a: Any, run: Any, zero: Any) -> None:
    """target, source, size"""
    first, last = share(a[4] * run[ELEMENTS], run)
    target, source = array(a, 0, 0, zero), array(a, 2, 0, zero)
    for k in range(first, last):
        target[k] = absolute(source[k])


@compiled
def halves(a: Any, run: Any, zero: Any) -> None:
    """positive, negative, total, size

    The first holds the sum of the terms' sizes. That was rounded as the total was, so it is never
    the smaller, and they are equal if all terms have one sign.
    """
    first, last = share(a[6] * run[ELEMENTS], run)
    positive, negative, total = array(a, 0, 0, zero), array(a, 2, 0, zero), array(a, 4, 0, zero)
    for k in range(first, last):
        net, gross = total[k] * type(zero)(0.5), positive[k] * type(zero)(0.5)
        positive[k], negative[k] = net + gross, net - gross
