"""Operators for `Gather` and `Scatter`.

Their arguments are the side with a row of picks for each unit, the picked side, `by`, the sizes of
the two sides, the picks in a row, the picks, whether `by` is given, and `squares_across`.
"""

from typing import Any

import numpy as np
from numba import int32, int64

from ratesim.backends.cpu.operators.moves import move
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    array,
    arrays_are_distinct,
    compiled,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.team import share


def squares_across(places: np.ndarray) -> int:
    """How many lie side by side, if the rows are lines of 2 x 2 windows. Those loops vectorise."""
    if places.shape[1] != 4 or (across := int(places[0, 2] - places[0, 0]) // 2) < 1:
        return 0
    if len(places) % across:
        return 0
    lines = places.reshape(-1, across, 4)
    starts = lines[:, :1, ::2].repeat(2, 2)
    is_regular = (lines == starts + 2 * np.arange(across)[:, None] + [0, 1, 0, 1]).all()
    return across if is_regular and np.bincount(places.ravel()).max() == 1 else 0


@compiled
def _corner(p: Any, q: Any, r: Any, s: Any) -> Any:
    """Whether the first largest lies in the lower pair, and on the right in each pair."""
    return (s if s > r else r) > (q if q > p else p), q > p, s > r


@compiled
def _pool_line(target: Any, x: Any, by: Any, down: int, count: int, has_by: int) -> None:
    arrays_are_distinct()
    below, by_below = shifted(x, down), shifted(by, down)
    if not has_by:
        for n in range(count):
            target[n] = x[2 * n] + x[2 * n + 1] + below[2 * n] + below[2 * n + 1]
        return
    for n in range(count):
        k = 2 * n
        is_lower, top, bottom = _corner(by[k], by[k + 1], by_below[k], by_below[k + 1])
        p, q, r, s = x[k], x[k + 1], below[k], below[k + 1]
        target[n] = (s if bottom else r) if is_lower else (q if top else p)


@compiled
def _unpool_line(
    above: Any, below: Any, x: Any, by: Any, down: int, count: int, has_by: int, zero: Any
) -> None:
    arrays_are_distinct()
    by_below = shifted(by, down)
    if not has_by:
        for n in range(count):
            above[2 * n] = above[2 * n + 1] = below[2 * n] = below[2 * n + 1] = x[n]
        return
    for n in range(count):
        k, value = 2 * n, x[n]
        is_lower, top, bottom = _corner(by[k], by[k + 1], by_below[k], by_below[k + 1])
        upper, lower = zero if is_lower else value, value if is_lower else zero
        above[k], above[k + 1] = zero if top else upper, upper if top else zero
        below[k], below[k + 1] = zero if bottom else lower, lower if bottom else zero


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
def gather_singly(a: Any, run: Any, zero: Any) -> None:
    """Instead: target, source, the moves, and the number and the list of units that pick none."""
    first, last = share(a[5], run)
    for b in range(run[ELEMENTS]):
        target = array(a, 0, b, zero)
        move(target, array(a, 2, b, zero), a[4], 0, run)
        for n in range(first, last):
            target[pointer(a[6], int64)[n]] = zero


@compiled
def gather(a: Any, run: Any, zero: Any) -> None:
    width, picks, across = a[8], pointer(a[9], int32), a[11]
    first, last = share(a[6] // max(across, 1), run)
    for b in range(run[ELEMENTS]):
        target, source, by = array(a, 0, b, zero), array(a, 2, b, zero), array(a, 4, b, zero)
        if across:
            for row in range(first * across, last * across, across):
                at = int64(picks[4 * row])
                ends = shifted(target, row), shifted(source, at), shifted(by, at)
                _pool_line(*ends, picks[4 * row + 2] - at, across, a[10])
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
    """Where rows may pick the same unit or leave one out, one thread takes a whole element."""
    width, picks, across = a[8], pointer(a[9], int32), a[11]
    is_tiled, (first, last) = across > 0 and 4 * a[6] == a[7], share(run[ELEMENTS], run)
    top, bottom = 0, a[6] // max(across, 1)
    if is_tiled:
        first, last, (top, bottom) = 0, run[ELEMENTS], share(bottom, run)
    for b in range(first, last):
        source, target, by = array(a, 0, b, zero), array(a, 2, b, zero), array(a, 4, b, zero)
        for unit in range(0 if is_tiled else a[7]):
            target[unit] = zero
        if across:
            for row in range(top * across, bottom * across, across):
                at, under = int64(picks[4 * row]), int64(picks[4 * row + 2])
                ends = shifted(target, at), shifted(target, under), shifted(source, row)
                _unpool_line(*ends, shifted(by, at), under - at, across, a[10], zero)
        elif width == 1:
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
