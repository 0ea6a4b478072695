"""Operators for convolutions. `convolution_plans` chooses among them and makes their arguments.

All begin with: source, target, and whether to add to the target.
"""

from typing import Any

from numba import int32, int64

from ratesim.backends.compiled.primitives import (
    ELEMENTS,
    array,
    arrays_are_distinct,
    compiled,
    inlined,
    pointer,
    shifted,
)
from ratesim.backends.compiled.team import share, wait
from ratesim.backends.compiled.vectors import (
    add_scaled,
    lanes,
    load,
    lowest_bit,
    nonzero_lanes,
    store,
    transpose_block,
    zero_panel,
    zero_register,
)

GEMM_FIELDS = 14


@compiled
def planar(a: Any, run: Any, zero: Any) -> None:
    """..., kernel, windows, geometry

    For few channels and no stride: each kernel entry scales rows of a map.
    A window is (kernel position, rows, columns, start in the target, start in the source).
    """
    kernel, windows, g = pointer(a[5], zero), pointer(a[6], int64), pointer(a[7], int64)
    targets, sources, target_area, source_area, positions, count = (
        g[0],
        g[1],
        g[2],
        g[3],
        g[4],
        g[5],
    )
    first, last = share(targets, run)
    for b in range(run[ELEMENTS]):
        for channel in range(first, last):
            target = shifted(array(a, 2, b, zero), channel * target_area)
            for k in range(0 if a[4] else target_area):
                target[k] = zero
            for other in range(sources):
                source = shifted(array(a, 0, b, zero), other * source_area)
                for n in range(count):
                    w = shifted(windows, 5 * n)
                    weight = kernel[(channel * sources + other) * positions + w[0]]
                    for y in range(w[1]):
                        row = shifted(target, w[3] + y * g[6])
                        _add_row(row, shifted(source, w[4] + y * g[7]), weight, w[2])


@compiled
def _add_row(target: Any, source: Any, factor: Any, count: int) -> None:
    arrays_are_distinct()
    for x in range(count):
        target[x] += factor * source[x]


@inlined
def _gemm(r: Any, left: Any, right: Any, result: Any, empty: Any) -> None:
    """result = left @ right, four rows by one vector at a time. The inner index has two levels."""
    rows, columns, outer, inner = r[0], r[1], r[2], r[3]
    left_row, left_outer, right_row, right_panel, result_row = r[4], r[5], r[6], r[7], r[8]
    width = lanes(empty)
    for panel in range(columns // width):
        for row in range(0, rows, 4):
            last = rows - 1 - row  # rows past the end repeat the last
            o1, o2, o3 = min(1, last), min(2, last), min(3, last)
            c0 = c1 = c2 = c3 = empty
            block = shifted(right, panel * right_panel)
            for group in range(outer):
                p0 = shifted(left, row * left_row + group * left_outer)
                p1, p2, p3 = (
                    shifted(p0, o1 * left_row),
                    shifted(p0, o2 * left_row),
                    shifted(p0, o3 * left_row),
                )
                if last:
                    for k in range(inner):
                        v = load(block, k * right_row, empty)
                        c0, c1 = add_scaled(c0, v, p0[k]), add_scaled(c1, v, p1[k])
                        c2, c3 = add_scaled(c2, v, p2[k]), add_scaled(c3, v, p3[k])
                else:
                    for k in range(inner):
                        c0 = add_scaled(c0, load(block, k * right_row, empty), p0[k])
                block = shifted(block, inner * right_row)
            out = shifted(result, row * result_row + panel * width)
            store(out, o3 * result_row, c3)
            store(out, o2 * result_row, c2)
            store(out, o1 * result_row, c1)
            store(out, 0, c0)


@compiled
def _run_gemms(records: Any, stages: Any, constants: Any, work: Any, run: Any, zero: Any) -> None:
    """Each record is one small matrix product. Those of a stage are independent."""
    for stage in range(stages[0]):
        start = stages[1 + stage]
        first, last = share(stages[2 + stage] - start, run)
        for n in range(start + first, start + last):
            r = shifted(records, n * GEMM_FIELDS)
            left = shifted(constants if r[12] else work, r[9])
            right, result = shifted(work if r[12] else constants, r[10]), shifted(work, r[11])
            if r[13]:
                _gemm(r, left, right, result, zero_panel(zero))
            else:
                _gemm(r, left, right, result, zero_register(zero))
        wait(run)


@compiled
def _exchange(maps: Any, pixels: Any, g: Any, to_pixels: bool, adds: bool, run: Any) -> None:
    """Copy between (channel, y, x) maps and pixels that hold their channels side by side.

    A stride folds each block of positions into one pixel's channels. The geometry is: channels,
    height, width, stride, padding, and the pixels' rows, columns, row length and pixel length.
    """
    channels, height, width, stride_y, stride_x = g[0], g[1], g[2], g[3], g[4]
    area, pixel = height * width, g[10]
    blocked = stride_x == 1 and channels >= 8 and not adds
    first, last = share(height, run)
    for y in range(first, last):
        row, phase = (y + g[5]) // stride_y, (y + g[5]) % stride_y
        if row >= g[7]:
            break
        line = shifted(pixels, row * g[9] + phase * stride_x * channels)
        count = min(width, g[8] * stride_x - g[6])
        if blocked and count >= 8:
            for c in range(0, channels, 8):
                for x in range(0, count, 8):
                    at, across = min(c, channels - 8), min(x, count - 8)  # the last block overlaps
                    in_maps = shifted(maps, at * area + y * width + across)
                    in_pixels = shifted(line, (across + g[6]) * pixel + at)
                    if to_pixels:
                        transpose_block(in_pixels, pixel, in_maps, area)
                    else:
                        transpose_block(in_maps, area, in_pixels, pixel)
            continue
        column, phase = g[6] // stride_x, g[6] % stride_x
        for x in range(count):
            in_maps, in_pixels = (
                shifted(maps, y * width + x),
                shifted(line, column * pixel + phase * channels),
            )
            for c in range(channels):
                if to_pixels:
                    in_pixels[c] = in_maps[c * area]
                else:
                    in_maps[c * area] = in_pixels[c] + in_maps[c * area] if adds else in_pixels[c]
            phase += 1
            if phase == stride_x:
                column, phase = column + 1, 0
    wait(run)


@compiled
def _list_active(source: Any, size: int, active: Any, most: int, zero: Any) -> int:
    """The units that are not zero, or a count over `most` as soon as there are more."""
    empty, count = zero_register(zero), 0
    width = lanes(empty)
    whole = size - size % width
    for start in range(0, whole, width):
        bits = nonzero_lanes(load(source, start, empty))
        while bits:
            active[count] = start + lowest_bit(bits)
            bits, count = bits & (bits - 1), count + 1
        if count > most:
            return count
    for k in range(whole, size):
        active[count] = k
        count += source[k] != 0
    return count


@compiled
def _stamp(
    source: Any, active: Any, count: int, atoms: Any, canvas: Any, g: Any, run: Any, zero: Any
) -> None:
    """Add each active unit's atom to the canvas. A thread paints its own rows of the canvas."""
    height, width, atom_rows, atom_length, stride = g[0], g[1], g[2], g[3], g[4]
    row_length, step, empty = g[6], g[7], zero_register(zero)
    top, bottom = share(g[5], run)
    for k in range(top * row_length, bottom * row_length):
        canvas[k] = zero
    atom, y, row_start = 0, 0, 0
    for n in range(count):
        while active[n] >= row_start + width:  # cheaper than dividing, as the units ascend
            row_start, y = row_start + width, y + 1
            if y == height:
                atom, y = atom + 1, 0
        value, corner = source[active[n]], y * stride * row_length + (active[n] - row_start) * step
        for row in range(max(0, top - y * stride), min(atom_rows, bottom - y * stride)):
            line = shifted(canvas, corner + row * row_length)
            weights = shifted(atoms, (atom * atom_rows + row) * atom_length)
            for k in range(0, atom_length, lanes(empty)):
                store(line, k, add_scaled(load(line, k, empty), load(weights, k, empty), value))
    wait(run)


@compiled
def channels_last(a: Any, run: Any, zero: Any) -> None:
    """..., records, stages, constants, work, start of its result, geometry in and out; then for a
    synthesis the most units worth stamping, their list, size, atoms, canvas and two geometries.
    """
    work, most = pointer(a[8], zero), a[12]
    for b in range(run[ELEMENTS]):
        source, target = array(a, 0, b, zero), array(a, 2, b, zero)
        active = pointer(a[13], int32)
        count = _list_active(source, a[14], active, most, zero) if most > 0 else 1
        if count <= most:
            canvas = pointer(a[16], zero)
            _stamp(
                source,
                active,
                count,
                pointer(a[15], zero),
                canvas,
                pointer(a[17], int64),
                run,
                zero,
            )
            _exchange(target, canvas, pointer(a[18], int64), False, a[4] != 0, run)
        else:
            _exchange(source, work, pointer(a[10], int64), True, False, run)
            _run_gemms(
                pointer(a[5], int64), pointer(a[6], int64), pointer(a[7], zero), work, run, zero
            )
            _exchange(target, shifted(work, a[9]), pointer(a[11], int64), False, a[4] != 0, run)
