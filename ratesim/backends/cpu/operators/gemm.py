"""A small matrix product that a record of integers describes, as LLVM instructions.

A block of rows by one vector of columns stays in registers while the inner index runs.
"""

from enum import IntEnum
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ratesim.backends.cpu.operators.vectors import PANEL, emit_add_scaled, emit_prefetch, vector_at

_WORD = ir.IntType(64)


class Field(IntEnum):
    """The entries of a record. The inner index has two levels, and strides count numbers."""

    ROWS = 0
    PANELS = 1
    GROUPS = 2
    GROUP_LENGTH = 3
    LEFT_ROW = 4
    LEFT_GROUP = 5
    RIGHT_ROW = 6
    RIGHT_PANEL = 7
    RESULT_ROW = 8
    AHEAD_STEP = 9  # how far the prefetching moves with each step of the inner index
    IS_WIDE = 10  # whether a panel is `PANEL` bytes wide, or one register
    PLACES = 11  # area and offset of the left, the right, the result, and what to prefetch


RECORD_LENGTH = Field.PLACES + 8


def block_heights(is_wide: bool) -> tuple[int, ...]:
    """Enough sums at once to keep the processor busy, and lower blocks for the rows left over."""
    return (4, 2, 1) if is_wide else (8, 4, 2, 1)


@intrinsic
def multiply(context: Any, record: Any, areas: Any, like: Any) -> Any:
    """result = left @ right. `areas` holds addresses, and `like` is a vector as wide as a panel."""
    heights = block_heights(like.lanes * like.element.bitwidth == 8 * PANEL)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        record, areas, empty = arguments
        fields = [builder.load(builder.gep(record, [_WORD(n)])) for n in range(RECORD_LENGTH)]
        starts = []
        for n in range(Field.PLACES, RECORD_LENGTH, 2):
            address = builder.load(builder.gep(areas, [fields[n]]))
            area = builder.inttoptr(address, empty.type.element.as_pointer())
            starts.append(builder.gep(area, [fields[n + 1]]))
        left, right, result, ahead = starts
        ahead = cgutils.alloca_once_value(builder, ahead)
        with cgutils.for_range(builder, fields[Field.PANELS]) as panel:
            weights = _moved(builder, right, panel.index, fields[Field.RIGHT_PANEL])
            out = _moved(builder, result, panel.index, _WORD(like.lanes))
            done = _WORD(0)
            for height in heights:
                blocks = builder.udiv(builder.sub(fields[Field.ROWS], done), _WORD(height))
                with cgutils.for_range(builder, blocks) as block:
                    first = builder.add(done, builder.mul(block.index, _WORD(height)))
                    rows = [builder.add(first, _WORD(n)) for n in range(height)]
                    lefts = [_moved(builder, left, row, fields[Field.LEFT_ROW]) for row in rows]
                    sums = _block(builder, fields, lefts, weights, ahead, empty)
                    for row, total in zip(rows, sums, strict=True):
                        offset = builder.mul(row, fields[Field.RESULT_ROW])
                        builder.store(total, vector_at(builder, out, offset, empty.type), align=4)
                done = builder.add(done, builder.mul(blocks, _WORD(height)))
        return context.get_dummy_value()

    return types.void(record, areas, like), generate


def _moved(builder: Any, start: Any, count: Any, stride: Any) -> Any:
    return builder.gep(start, [builder.mul(count, stride)])


def _block(
    builder: Any, fields: list[Any], lefts: list[Any], right: Any, ahead: Any, empty: Any
) -> list[Any]:
    sums = [cgutils.alloca_once_value(builder, empty) for _ in lefts]
    length = fields[Field.GROUP_LENGTH]
    with (
        cgutils.for_range(builder, fields[Field.GROUPS]) as group,
        cgutils.for_range(builder, length) as inner,
    ):
        k = builder.add(builder.mul(group.index, length), inner.index)
        place = vector_at(builder, right, builder.mul(k, fields[Field.RIGHT_ROW]), empty.type)
        vector = builder.load(place, align=4)
        column = builder.add(builder.mul(group.index, fields[Field.LEFT_GROUP]), inner.index)
        for total, row in zip(sums, lefts, strict=True):
            factor = builder.load(builder.gep(row, [column]))
            builder.store(emit_add_scaled(builder, builder.load(total), vector, factor), total)
        emit_prefetch(builder, builder.load(ahead), cache_level=2)
        builder.store(builder.gep(builder.load(ahead), [fields[Field.AHEAD_STEP]]), ahead)
    return [builder.load(total) for total in sums]
