"""The transpose of a convolution when few units are active: each adds its atom to a canvas.

The geometry is: atoms, height and width of the source; rows, row length and vertical stride of an
atom; rows, row length and horizontal stride of the canvas; and the atoms in a group.
"""

from typing import Any

from numba import int64

from ratesim.backends.cpu.operators.vectors import (
    add_scaled,
    lanes,
    load,
    pop_lowest_bit,
    set_bits,
    store,
    zero_panel,
    zero_register,
)
from ratesim.backends.cpu.runtime.primitives import arrays_are_distinct, compiled, pointer, shifted
from ratesim.backends.cpu.runtime.team import share, wait


@compiled
def mark_active(source: Any, marks: Any, geometry: Any) -> int:
    """Count the units that are not zero, and set a bit for each in a (group, place) array."""
    arrays_are_distinct()
    atoms, area, group, count = geometry[0], geometry[1] * geometry[2], geometry[9], 0
    for atom in range(atoms):
        units, words = shifted(source, atom * area), shifted(marks, atom // group * area)
        kept, bit = -1 if atom % group else 0, 1 << atom % group
        for place in range(area):
            words[place] = words[place] & kept | (bit if units[place] != 0 else 0)
    for k in range((atoms + group - 1) // group * area):
        count += set_bits(marks[k])
    return count


@compiled
def stamp(a: Any, source: Any, canvas: Any, run: Any, zero: Any) -> None:
    """marks, scratch for the atoms and the values at one place, atoms, geometry

    A thread paints its own rows of the canvas.
    """
    marks, chosen, values = pointer(a[0], int64), pointer(a[1], int64), pointer(a[2], zero)
    atoms, g = pointer(a[3], zero), pointer(a[4], int64)
    height, width, atom_rows, length, stride, row_length = g[1], g[2], g[3], g[4], g[5], g[7]
    area, group = height * width, g[9]
    top, bottom = share(g[6], run)
    for k in range(top * row_length, bottom * row_length):
        canvas[k] = zero
    for word in range((g[0] + group - 1) // group):
        for y in range(height):
            first, last = max(0, top - y * stride), min(atom_rows, bottom - y * stride)
            for x in range(width if first < last else 0):
                bits, count = marks[word * area + y * width + x], 0
                while bits:
                    bit, bits = pop_lowest_bit(bits)
                    atom = word * group + bit
                    chosen[count] = atom * atom_rows * length
                    values[count] = source[atom * area + y * width + x]
                    count += 1
                if count:
                    corner = shifted(canvas, y * stride * row_length + x * g[8])
                    _paint(corner, row_length, atoms, length, first, last, chosen, values, count)
    wait(run)


@compiled
def _paint(
    corner: Any, row_length: int, atoms: Any, length: int, first: int, last: int,
    chosen: Any, values: Any, count: int,
) -> None:  # fmt: skip
    """Sum the atoms of one place in registers: a panel of one row, or short pieces of four."""
    empty, panel = zero_register(values[0]), zero_panel(values[0])
    whole = length - length % lanes(panel)
    for row in range(first, last if whole else first):
        line = shifted(corner, row * row_length)
        for k in range(0, whole, lanes(panel)):
            total = load(line, k, panel)
            for n in range(count):
                weights = load(atoms, chosen[n] + row * length + k, panel)
                total = add_scaled(total, weights, values[n])
            store(line, k, total)
    for row in range(first, last if whole < length else first, 4):  # surplus rows repeat the last
        r1, r2, r3 = min(row + 1, last - 1), min(row + 2, last - 1), min(row + 3, last - 1)
        for k in range(whole, length, lanes(empty)):
            line = shifted(corner, k)
            p, q = load(line, row * row_length, empty), load(line, r1 * row_length, empty)
            r, s = load(line, r2 * row_length, empty), load(line, r3 * row_length, empty)
            for n in range(count):
                weights = shifted(atoms, chosen[n] + k)
                p = add_scaled(p, load(weights, row * length, empty), values[n])
                q = add_scaled(q, load(weights, r1 * length, empty), values[n])
                r = add_scaled(r, load(weights, r2 * length, empty), values[n])
                s = add_scaled(s, load(weights, r3 * length, empty), values[n])
            store(line, row * row_length, p)
            store(line, r1 * row_length, q)
            store(line, r2 * row_length, r)
            store(line, r3 * row_length, s)
