"""The operator for a dense matrix times one vector at a time, and its arguments.

The sums of a panel of rows stay in registers, and the columns of silent units are never read. A
rate that decays takes hundreds of time constants to reach zero, so faint units are added last, and
left out wherever that provably changes no bit.
"""

from typing import Any

import numpy as np
from numba import int32

from ratesim.backends import for_each
from ratesim.backends.cpu.operators.maths import absolute, as_bits, from_bits
from ratesim.backends.cpu.operators.vectors import (
    PANEL,
    absorbs,
    add,
    add_scaled,
    lanes,
    load,
    negative_part,
    positive_part,
    scale,
    split_by_sign,
    store,
    zero_panel,
)
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    OBSERVED,
    array,
    compiled,
    copy_numbers,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.table import aligned_zeros
from ratesim.backends.cpu.runtime.team import share

_OWN_CACHE, _SHARED_CACHE = 2 << 20, 16 << 20  # bytes, roughly
_FAINT = 2.0**-12  # of the rounding error of the largest value
_FEWEST_PANELS = 6  # for which listing the active units pays
FEWEST_FOR_FAINT = 1 << 15  # weights


def packed(matrix: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """(panel, column, lane), with each row's highest and lowest weight as two further columns."""
    width, columns = PANEL // dtype.itemsize, matrix.shape[1]
    panels = aligned_zeros((-(-len(matrix) // width), columns + 2, width), dtype)
    at_once = max(1, _OWN_CACHE // 4 // panels[0].nbytes)

    def pack(first: int) -> None:
        rows, own = matrix[first * width :][: at_once * width], panels[first : first + at_once]
        whole = len(rows) // width
        own[:whole, :columns] = rows[: whole * width].reshape(whole, width, columns).swapaxes(1, 2)
        own[whole:, :columns, : len(rows) % width] = rows[whole * width :].T
        for place, extreme in enumerate((rows.max(axis=1), rows.min(axis=1)), columns):
            own[:, place].flat[: len(rows)] = extreme

    for_each(pack, range(0, len(panels), at_once))
    return panels


def arguments(panels: np.ndarray, size: int, memory: Memory) -> list[Any]:
    """Columns, weights, scratch for the list of columns and for a panel, the order of the columns,
    and the share of the largest value under which a unit is faint, or -1 if none is left out."""
    columns, width = panels.shape[1] - 2, panels.shape[2]
    scratch = memory.private(2 * columns + 2, np.int32), memory.private(3 * width, memory.dtype)
    # Weights beyond the caches arrive faster when several stretches are read side by side.
    streams = 2 if panels.nbytes > _SHARED_CACHE else 1
    stretch = -(-columns // streams)
    order = np.argsort(np.arange(columns) % stretch, kind="stable").astype(np.int32)
    faint = np.finfo(memory.dtype).eps * _FAINT * (size >= FEWEST_FOR_FAINT)
    faint = faint if len(panels) >= _FEWEST_PANELS else -1
    return [columns, panels, *scratch, order, np.array([faint], memory.dtype)]


@compiled
def panel_product(a: Any, run: Any, zero: Any) -> None:
    """As for any matrix, then `arguments`, and scratch for the last direction."""
    rows, columns, empty = a[8], a[11], zero_panel(zero)
    spare, width = pointer(a[14], zero), lanes(empty)
    wants_parts = a[10] != 0 and run[OBSERVED] != 0
    first, last = share((rows + width - 1) // width, run)
    for b in range(run[ELEMENTS]):
        source = array(a, 0, b, zero)
        faintness = pointer(a[16], zero)[0]
        looked_at = columns if wants_parts or faintness >= 0 else 1
        smallest, largest, any_negative = _extremes(source, looked_at, zero)
        listed, cutoff = pointer(a[15], int32), largest * faintness
        strong, faint = columns, 0
        if faintness >= 0 and smallest <= cutoff:
            strong, faint = _list_units(source, listed, columns, cutoff, pointer(a[13], int32))
            listed = pointer(a[13], int32)
        # Going back and forth finds the last call's last panels still in the cache.
        is_turned, length = not pointer(a[17], int32)[0], (columns + 2) * width
        pointer(a[17], int32)[0] = is_turned
        fours = 0 if wants_parts or not a[9] else (min(last, rows // width) - first) // 4
        for turn in range(fours):
            panel = first + 4 * (fours - 1 - turn if is_turned else turn)
            weights, target = shifted(pointer(a[12], zero), panel * length), array(a, 2, b, zero)
            _four_panels(shifted(target, panel * width), weights, length, source, listed, strong)
        rest = first + 4 * max(0, fours)
        left = first if faint else rest
        for turn in range(left, last):
            panel = left + last - 1 - turn if is_turned else turn
            weights = shifted(pointer(a[12], zero), panel * length)
            total = positive = negative = empty
            start, stop = 0, strong
            if panel < rest:  # it lacks only its faint terms
                total, stop = load(array(a, 2, b, zero), panel * width, empty), 0
            while True:
                if not wants_parts:
                    for n in range(start, stop):
                        block = load(weights, listed[n] * width, empty)
                        total = add_scaled(total, block, source[listed[n]])
                elif any_negative:
                    for n in range(start, stop):
                        value, block = source[listed[n]], load(weights, listed[n] * width, empty)
                        total, terms = add_scaled(total, block, value), scale(block, value)
                        positive = add(positive, positive_part(terms))
                        negative = add(negative, negative_part(terms))
                else:
                    for n in range(start, stop):
                        value, block = source[listed[n]], load(weights, listed[n] * width, empty)
                        total, (above, below) = (
                            add_scaled(total, block, value),
                            split_by_sign(block),
                        )
                        positive = add_scaled(positive, above, value)
                        negative = add_scaled(negative, below, value)
                if start or not faint:
                    break
                # No faint term lies outside these bounds, which are doubled for rounding.
                is_unchanged, bound = True, cutoff + cutoff
                for n in range(4 if any_negative else 2):
                    extreme = load(weights, (columns + (n & 1)) * width, empty)
                    extreme = scale(extreme, -1 if n & 2 else 1)
                    is_unchanged &= absorbs(total, extreme, bound)
                    if wants_parts:
                        is_unchanged &= absorbs(positive, positive_part(extreme), bound)
                        is_unchanged &= absorbs(negative, negative_part(extreme), bound)
                if is_unchanged:
                    break
                start, stop = columns + 1, columns + 1 + faint
            store(spare, 0, total)
            store(spare, width, positive)
            store(spare, 2 * width, negative)
            count = width if (panel + 1) * width <= rows else rows - panel * width
            for n in range(0 if a[9] else 1, 3 if wants_parts else 1):
                target = shifted(array(a, 2 + 2 * n, b, zero), panel * width)
                copy_numbers(target, shifted(spare, n * width), count)


@compiled
def _four_panels(
    target: Any, weights: Any, length: int, source: Any, listed: Any, count: int
) -> None:
    """One panel's sums would wait for each other. Each still has the same order."""
    p = q = r = s = empty = zero_panel(source[0])
    width = lanes(empty)
    for n in range(count):
        value, column = source[listed[n]], shifted(weights, listed[n] * width)
        p = add_scaled(p, load(column, 0, empty), value)
        q = add_scaled(q, load(column, length, empty), value)
        r = add_scaled(r, load(column, 2 * length, empty), value)
        s = add_scaled(s, load(column, 3 * length, empty), value)
    store(target, 0, p)
    store(target, width, q)
    store(target, 2 * width, r)
    store(target, 3 * width, s)


@compiled
def _extremes(source: Any, count: int, zero: Any) -> tuple[Any, Any, bool]:
    """The smallest and the largest size, and whether any value is negative.

    Sizes are compared by their bits, which vectorises, and puts NaN above all else.
    """
    smallest = largest = as_bits(absolute(source[0]))
    negatives = 0
    for k in range(count):
        size = as_bits(absolute(source[k]))
        smallest = size if size < smallest else smallest
        largest = size if size > largest else largest
        negatives += source[k] < 0
    return from_bits(smallest, zero), from_bits(largest, zero), negatives > 0


@compiled
def _list_units(source: Any, order: Any, count: int, cutoff: Any, listed: Any) -> tuple[int, int]:
    """List the units above the cutoff, and from `count + 1` on the faint ones. Count both."""
    strong = faint = 0
    for n in range(count):
        unit = order[n]
        size = absolute(source[unit])
        listed[strong] = listed[count + 1 + faint] = unit
        strong += not size <= cutoff
        faint += (size <= cutoff) & (size != 0)
    return strong, faint
