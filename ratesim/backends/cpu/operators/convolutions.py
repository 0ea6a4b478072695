"""The operator for a convolution of many channels. `convolution_plans` makes its arguments."""

from typing import Any

from numba import int64

from ratesim.backends.cpu.operators.gemm import RECORD_LENGTH, Field, multiply
from ratesim.backends.cpu.operators.gemm_programs import IMAGE, SHARED
from ratesim.backends.cpu.operators.stamps import mark_active, stamp
from ratesim.backends.cpu.operators.vectors import (
    transpose_block,
    zero_panel,
    zero_register,
)
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    array,
    compiled,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.team import share, wait

_IS_WIDE = int(Field.IS_WIDE)


@compiled
def _run_program(records: Any, tasks: Any, stages: Any, areas: Any, run: Any, zero: Any) -> None:
    """A stage is a range of independent tasks, a task a range of records, and each a product."""
    for stage in range(stages[0]):
        start = stages[1 + stage]
        first, last = share(stages[2 + stage] - start, run)
        for n in range(tasks[start + first], tasks[start + last]):
            record = shifted(records, n * RECORD_LENGTH)
            if record[_IS_WIDE]:
                multiply(record, areas, zero_panel(zero))
            else:
                multiply(record, areas, zero_register(zero))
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
def channels_last(a: Any, run: Any, zero: Any) -> None:
    """source, target, whether to add, records, tasks, stages, start of the result, geometry in and
    out, the program's four areas; then for a synthesis the most units worth stamping, scratch for
    their marks and for one place's atoms and values, the atoms, and the geometry of the stamps and
    of the canvas.
    """
    areas, most, stamps = shifted(a, 11), a[15], pointer(a[20], int64)
    image, work = pointer(areas[IMAGE], zero), pointer(areas[SHARED], zero)
    for b in range(run[ELEMENTS]):
        source, target, marks = array(a, 0, b, zero), array(a, 2, b, zero), pointer(a[16], int64)
        if most > 0 and mark_active(source, marks, stamps) <= most:
            stamp(shifted(a, 16), source, work, run, zero)
            _exchange(target, work, pointer(a[21], int64), False, a[4] != 0, run)
        else:
            _exchange(source, image, pointer(a[9], int64), True, False, run)
            records, tasks = pointer(a[5], int64), pointer(a[6], int64)
            _run_program(records, tasks, pointer(a[7], int64), areas, run, zero)
            _exchange(target, shifted(work, a[8]), pointer(a[10], int64), False, a[4] != 0, run)
