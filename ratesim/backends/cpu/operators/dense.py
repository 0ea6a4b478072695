"""Operators for dense weights and many rows at once: the product, and the weights' gradient.

The right-hand matrix is packed in panels, as (panel, depth, lane). A block of rows by one panel
stays in registers while the depth runs, so each sum has one order however the rows are grouped.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int32, types
from numba.core import cgutils
from numba.extending import intrinsic

from ratesim.backends.buffers import allocate
from ratesim.backends.cpu.operators.copies import copy_strided
from ratesim.backends.cpu.operators.vectors import (
    PANEL,
    REGISTER,
    emit_add_scaled,
    lanes,
    load,
    store,
    transpose_block,
    vector_at,
    zero_panel,
    zero_register,
    zeros_of,
)
from ratesim.backends.cpu.runtime.openmp import in_team
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    STEP,
    THREADS,
    array,
    arrays_are_distinct,
    compiled,
    copy_numbers,
    inlined,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.table import aligned_zeros
from ratesim.backends.cpu.runtime.team import share

_WORD = ir.IntType(64)
HEIGHT = 6  # rows of a block whose panel is `PANEL` bytes wide
_SUMS = HEIGHT * PANEL // REGISTER  # the registers that can hold sums


def heights(registers: int) -> list[int]:
    """The highest block that fits, and lower ones for the rows that it leaves over."""
    highest = min(8, max(1, _SUMS // registers))
    return [highest, *(height for height in (4, 2, 1) if height < highest)]


@cache
def best_registers(rows: int, size: int, dtype: np.dtype) -> int:
    """The width of panel for that many rows. A block waits for its loads, sums or their latency."""

    def cycles(registers: int) -> float:
        each, left = 0.0, rows
        for height in heights(registers):
            count, left = divmod(left, height)
            each += count * max(height * registers / 2, (height + registers) / 1.9, 4)
        return (each + registers / 8) * -(-size * dtype.itemsize // (registers * REGISTER))

    widest = {1: 8, 2: 4}.get(rows, PANEL // REGISTER)  # beyond that, the registers run out
    return min(range(1, widest + 1), key=cycles)


def packed(matrix: np.ndarray, registers: int, dtype: np.dtype) -> np.ndarray:
    """The panels of a matrix that is indexed [target, source]."""
    width, (size, depth) = registers * REGISTER // dtype.itemsize, matrix.shape
    panels = aligned_zeros((-(-size // width), depth, width), dtype)
    if size <= width:
        panels[0, :, :size] = matrix.T
        return panels
    by_rows = not matrix.flags.f_contiguous
    packer(panels, size, by_rows)(np.ascontiguousarray(matrix if by_rows else matrix.T, dtype))
    return panels


def packer(
    panels: np.ndarray, size: int, by_rows: bool, threads: int = 1
) -> Callable[[np.ndarray], None]:
    """Fills the panels from contiguous weights of their dtype, whose rows may be the targets."""
    arguments = np.array([0, panels.ctypes.data, size, *panels.shape[1:], by_rows], np.int64)
    call = in_team(pack, panels.dtype, arguments, threads)

    def fill(weights: np.ndarray) -> None:
        arguments[0] = weights.ctypes.data
        call()

    return fill


def collector(
    totals: Sequence[np.ndarray], shape: tuple[int, int], stride: int, threads: int
) -> Callable[[], np.ndarray]:
    """Gives the sum of what `outer` has gathered in the totals, and clears them."""
    addresses = [total.ctypes.data for total in totals]
    arguments = np.array([0, *shape, stride, len(totals), *addresses], np.int64)
    call = in_team(collect, totals[0].dtype, arguments, threads)

    def take() -> np.ndarray:
        matrix = allocate(shape, totals[0].dtype)
        arguments[0] = matrix.ctypes.data
        call()
        return matrix

    return take


def _multiplier(
    registers: int, blocks: list[int], adds: bool = False, is_packed: bool = False
) -> Any:
    """`blocks` are the heights to use. A packed left-hand matrix is (block, depth, row in it)."""

    @intrinsic
    def multiply(
        typing: Any,
        left: Any,
        rows: Any,
        right: Any,
        depth: Any,
        out: Any,
        out_row: Any,
        valid: Any,
    ) -> Any:
        """out = left @ one panel. If it is not added, just the `valid` lanes are written."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            left, rows, right, depth, out, out_row, valid = arguments
            done = _WORD(0)
            for height in blocks:
                count = builder.udiv(builder.sub(rows, done), _WORD(height))
                with cgutils.for_range(builder, count) as block:
                    first = builder.add(done, builder.mul(block.index, _WORD(height)))
                    start = builder.gep(left, [builder.mul(first, depth)])
                    apart, along = (_WORD(1), _WORD(height)) if is_packed else (depth, _WORD(1))
                    lefts = _rows(builder, start, apart, height)
                    sums = _block(builder, lefts, along, right, depth, registers)
                    outs = _rows(
                        builder, builder.gep(out, [builder.mul(first, out_row)]), out_row, height
                    )
                    # With one panel, a row may run over into rows that are written later.
                    later = builder.sub(rows, builder.add(first, _WORD(height - 1)))
                    is_lone = builder.icmp_signed("==", valid, out_row)
                    room = builder.select(is_lone, builder.mul(later, out_row), valid)
                    if adds:
                        _put(builder, outs, sums, adds)
                    else:
                        _put_lanes(builder, outs, sums, valid, room)
                done = builder.add(done, builder.mul(count, _WORD(height)))
            return context.get_dummy_value()

        word = types.int64
        return types.void(left, word, right, word, out, word, word), generate

    return multiply


def _itemsize(numbers: Any) -> int:
    return 8 if numbers.type.pointee == ir.DoubleType() else 4


def _rows(builder: Any, start: Any, stride: Any, count: int) -> list[Any]:
    return [builder.gep(start, [builder.mul(stride, _WORD(n))]) for n in range(count)]


def _registers(builder: Any, start: Any, count: int) -> list[Any]:
    kind = ir.VectorType(start.type.pointee, REGISTER // _itemsize(start))
    return [vector_at(builder, start, _WORD(n * kind.count), kind) for n in range(count)]


def _block(
    builder: Any, lefts: list[Any], along: Any, right: Any, depth: Any, registers: int
) -> list[list[Any]]:
    kind = _registers(builder, right, 1)[0].type.pointee
    sums = [
        [cgutils.alloca_once_value(builder, kind(None)) for _ in range(registers)] for _ in lefts
    ]
    with cgutils.for_range(builder, depth) as inner:
        line = builder.gep(right, [builder.mul(inner.index, _WORD(registers * kind.count))])
        vectors = [builder.load(place, align=4) for place in _registers(builder, line, registers)]
        for totals, left in zip(sums, lefts, strict=True):
            factor = builder.load(builder.gep(left, [builder.mul(inner.index, along)]))
            for total, vector in zip(totals, vectors, strict=True):
                builder.store(emit_add_scaled(builder, builder.load(total), vector, factor), total)
    return [[builder.load(total) for total in totals] for totals in sums]


def _put(builder: Any, outs: list[Any], sums: list[list[Any]], adds: bool = False) -> None:
    for out, totals in zip(outs, sums, strict=True):
        for place, total in zip(_registers(builder, out, len(totals)), totals, strict=True):
            value = builder.fadd(builder.load(place, align=4), total) if adds else total
            builder.store(value, place, align=4)


def _put_lanes(builder: Any, outs: list[Any], sums: list[list[Any]], valid: Any, room: Any) -> None:
    """An edge goes through the stack, since masked stores are slow on many processors."""
    width = len(sums[0]) * sums[0][0].type.count
    with builder.if_else(builder.icmp_signed(">=", room, _WORD(width))) as (whole, edge):
        with whole:
            _put(builder, outs, sums)
        with edge:
            spare = cgutils.alloca_once(builder, outs[0].type.pointee, size=width * len(outs))
            spares = _rows(builder, spare, _WORD(width), len(outs))
            _put(builder, spares, sums)
            for out, spare in zip(outs, spares, strict=True):
                cgutils.raw_memcpy(builder, out, spare, valid, _itemsize(out))


_add_product = _multiplier(PANEL // REGISTER, heights(PANEL // REGISTER), adds=True)
_add_packed = _multiplier(PANEL // REGISTER, [HEIGHT], adds=True, is_packed=True)


def _product_with(registers: int) -> Callable[..., None]:
    multiply, multiply_row = (_multiplier(registers, each) for each in (heights(registers), [1]))

    def product(a: Any, run: Any, zero: Any) -> None:
        """source, target, size of the target, size of the source, panels"""
        size, depth, width = a[4], a[5], registers * lanes(zero_register(zero))
        source, target, weights = pointer(a[0], zero), pointer(a[2], zero), pointer(a[6], zero)
        if (size <= width) & (run[ELEMENTS] * run[THREADS] == 1):  # the loops would take longer
            multiply_row(source, 1, weights, depth, target, size, size)
            return
        first, last = share((size + width - 1) // width, run)
        # Going back and forth finds the last step's last panels still in the cache.
        is_turned = run[STEP] & 1
        for turn in range(first, last):
            panel = first + last - 1 - turn if is_turned else turn
            right, out = shifted(weights, panel * depth * width), shifted(target, panel * width)
            multiply(source, run[ELEMENTS], right, depth, out, size, size - panel * width)

    product.__name__ = product.__qualname__ = f"product_{registers}"
    return compiled(product)


PRODUCTS = {registers: _product_with(registers) for registers in range(1, 9)}  # in a panel
globals().update({product.__name__: product for product in PRODUCTS.values()})  # for the cache

PAIR_REGISTERS = 4
_multiply_pair = _multiplier(PAIR_REGISTERS, [2])


@compiled
def pair_product(a: Any, run: Any, zero: Any) -> None:
    """A source and a target, another two, their sizes, panels, and scratch for both sources."""
    size, depth, width = a[8], a[9], PAIR_REGISTERS * lanes(zero_register(zero))
    weights, sources = pointer(a[10], zero), pointer(a[11], zero)
    first, last = share((size + width - 1) // width, run)
    for b in range(run[ELEMENTS]):
        copy_numbers(sources, array(a, 0, b, zero), depth)
        copy_numbers(shifted(sources, depth), array(a, 4, b, zero), depth)
        apart = (a[6] + b * a[7] - a[2] - b * a[3]) // (REGISTER // lanes(zero_register(zero)))
        for turn in range(first, last):
            panel = first + last - 1 - turn if run[STEP] & 1 else turn
            right, out = shifted(weights, panel * depth * width), array(a, 2, b, zero)
            valid = size - panel * width
            _multiply_pair(sources, 2, right, depth, shifted(out, panel * width), apart, valid)


@compiled
def outer(a: Any, run: Any, zero: Any) -> None:
    """left, right, their sizes, the total as (left, right) in whole blocks and panels, and scratch
    for all of the left and for one panel of the right.
    """
    empty, count, size = zero_panel(zero), run[ELEMENTS], a[5]
    width, rows = lanes(empty), (a[4] + HEIGHT - 1) // HEIGHT * HEIGHT
    left, right, panels = pointer(a[7], zero), pointer(a[8], zero), (size + width - 1) // width
    _pack_left(left, array(a, 0, 0, zero), a[4], count)
    first, last = share(panels, run)
    for panel in range(first, last):
        source = shifted(array(a, 2, 0, zero), panel * width)
        for n in range(count):  # lanes beyond the row's end go into the total's padding
            store(right, n * width, load(source, n * size, empty))
        out = shifted(pointer(a[6], zero), panel * width)
        _add_packed(left, rows, right, count, out, panels * width, width)


_zero_eight = zeros_of(lambda itemsize: 8)


@inlined
def _pack_left(packed: Any, source: Any, size: int, count: int) -> None:
    """Each copy overhangs, and the next one writes over that."""
    arrays_are_distinct()
    empty = _zero_eight(source[0])
    for start in range(0, size, HEIGHT):
        for n in range(count):
            store(packed, start * count + n * HEIGHT, load(source, n * size + start, empty))


@compiled
def kernel_outer(a: Any, run: Any, zero: Any) -> None:
    """For a convolution: the target's maps, the source's, the target's channels and area, the
    kernel's entries for a channel in whole panels, the source's size, the total; scratch for the
    padded source and for a panel; and where in the padded source lie each unit, each target
    position's corner, and each entry from that corner.
    """
    empty, area, entries = zero_panel(zero), a[5], a[6]
    padded, right, width = pointer(a[9], zero), pointer(a[10], zero), lanes(empty)
    places, corners = pointer(a[11], int32), pointer(a[12], int32)
    first, last = share(entries // width, run)
    for b in range(run[ELEMENTS]):
        source = array(a, 2, b, zero)
        for k in range(a[7]):
            padded[places[k]] = source[k]
        for panel in range(first, last):
            offsets = shifted(pointer(a[13], int32), panel * width)
            for position in range(area):
                corner, lane = shifted(padded, corners[position]), shifted(right, position * width)
                for n in range(width):
                    lane[n] = corner[offsets[n]]
            out = shifted(pointer(a[8], zero), panel * width)
            _add_product(array(a, 0, b, zero), a[4], right, area, out, entries, width)


@compiled
def pack(a: Any, run: Any, zero: Any) -> None:
    """matrix, panels, size of the target, depth, lanes in a panel, whether targets are its rows"""
    matrix, size, depth, width = pointer(a[0], zero), a[2], a[3], a[4]
    across, down = (depth, 1) if a[5] else (1, size)
    start, stop = share((size + width - 1) // width, run)
    for first in range(start * width, min(size, stop * width), width):
        panel, count = shifted(pointer(a[1], zero), first * depth), min(width, size - first)
        source, done = shifted(matrix, first * across), 0
        if a[5] and count % 8 == 0:
            done = depth - depth % 8
            for k in range(0, done, 8):
                for lane in range(0, count, 8):
                    corner = shifted(source, lane * depth + k)
                    transpose_block(shifted(panel, k * width + lane), width, corner, depth)
        for k in range(done, depth):
            copy_strided(shifted(panel, k * width), shifted(source, k * down), count, across)


@compiled
def collect(a: Any, run: Any, zero: Any) -> None:
    """matrix, its rows and columns, the length of a total's row, the number of totals, and those"""
    for row in range(*share(a[1], run)):
        target = shifted(pointer(a[0], zero), row * a[2])
        for n in range(a[4]):
            _move(target, shifted(pointer(a[5 + n], zero), row * a[3]), a[2], n > 0)


@compiled
def _move(target: Any, source: Any, count: int, adds: bool) -> None:
    arrays_are_distinct()
    for k in range(count):
        target[k], source[k] = target[k] + source[k] if adds else source[k], 0
