"""Operators for `Gather` and `Scatter`.

Their arguments are the side with a row of picks for each unit, the picked side, `by`, the sizes of
the two sides, the picks in a row, the picks, and whether `by` is given.
"""

from typing import Any

from numba import int32, uint32

from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    array,
    arrays_are_distinct,
    compiled,
    pointer,
)
from ratesim.backends.cpu.runtime.team import share


@compiled
def _winner(by: Any, picks: Any, start: int, width: int) -> Any:
    best = picks[start]
    largest = by[best]
    for k in range(start + 1, start + width):
        value = by[picks[k]]
        best = picks[k] if value > largest else best
        largest = value if value > largest else largest
    return best


@compiled
def _copy(target: Any, source: Any, picks: Any, first: int, last: int, zero: Any) -> None:
    arrays_are_distinct()
    for row in range(first, last):
        target[row] = source[uint32(picks[row])] if picks[row] >= 0 else zero


@compiled
def gather(a: Any, run: Any, zero: Any) -> None:
    first, last = share(a[6], run)
    width, picks = a[8], pointer(a[9], int32)
    for b in range(run[ELEMENTS]):
        target, source, by = array(a, 0, b, zero), array(a, 2, b, zero), array(a, 4, b, zero)
        if width == 1:
            _copy(target, source, picks, first, last, zero)
        elif a[10]:
            for row in range(first, last):
                target[row] = source[_winner(by, picks, row * width, width)]
        else:
            for row in range(first, last):
                total = zero
                for k in range(row * width, (row + 1) * width):
                    total += source[picks[k]]
                target[row] = total


@compiled
def scatter(a: Any, run: Any, zero: Any) -> None:
    """Rows may pick the same unit, so one thread takes a whole element."""
    first, last = share(run[ELEMENTS], run)
    width, picks = a[8], pointer(a[9], int32)
    for b in range(first, last):
        source, target, by = array(a, 0, b, zero), array(a, 2, b, zero), array(a, 4, b, zero)
        for unit in range(a[7]):
            target[unit] = zero
        if width == 1:
            for row in range(a[6]):
                if picks[row] >= 0:
                    target[picks[row]] += source[row]
        elif a[10]:
            for row in range(a[6]):
                target[_winner(by, picks, row * width, width)] += source[row]
        else:
            for row in range(a[6]):
                value = source[row]
                for k in range(row * width, (row + 1) * width):
                    target[picks[k]] += value
