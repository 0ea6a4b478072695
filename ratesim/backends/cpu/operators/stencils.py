"""The operator for a convolution with few terms at each unit, and its arguments.

The maps are laid out with their margins. A term is then the whole layout at one offset, whatever
the width of a row, and the sums that fall in the margins are dropped.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64

from ratesim.backends.cpu.operators.geometry import Geometry
from ratesim.backends.cpu.operators.moves import move
from ratesim.backends.cpu.operators.vectors import (
    REGISTER,
    add_scaled,
    lanes,
    load,
    store,
    zeros_of,
)
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.backends.cpu.runtime.primitives import ELEMENTS, array, compiled, pointer, shifted
from ratesim.backends.cpu.runtime.team import share, wait

_BLOCK = 8 * REGISTER  # bytes of sums in registers; LLVM takes only powers of two well
_zero_block = zeros_of(lambda itemsize: _BLOCK // itemsize)
_PER_TERM, _PER_UNIT = 2, 6  # in multiply-adds of a matrix product


def stencil_cost(geometry: Geometry, terms: int) -> float:
    """For a kernel with that many entries to sum."""
    channels = geometry.sources + geometry.targets
    return _length(geometry) * (_PER_TERM * terms + _PER_UNIT * channels)


def _length(geometry: Geometry) -> int:
    down, across = geometry.axes
    return (down.targets - 1) * across.span + across.targets


def stencil_call(
    geometry: Geometry,
    kernel: np.ndarray,
    memory: Memory,
    keep: Callable[..., Any],
    summed: np.ndarray,
) -> tuple[Callable[..., None], list[Any]]:
    """`kernel` is (target channel, source channel, y, x), and `summed` marks its entries to use."""
    (down, across), block = geometry.axes, _BLOCK // memory.dtype.itemsize
    blocks = -(-_length(geometry) // block)
    channel, source, y, x = np.nonzero(summed)
    starts = np.searchsorted(channel, np.arange(geometry.targets + 1)).astype(np.int64)
    offsets = ((source * down.span + y) * across.span + x).astype(np.int64)
    weights = keep("stencil", lambda: kernel[summed].astype(memory.dtype))
    image = memory.shared_scratch(geometry.sources * down.span * across.span + block)
    sums = memory.passing_scratch(geometry.targets * blocks * block)
    moves = geometry.stencil_moves(blocks * block)
    return convolve, [geometry.targets, blocks, starts, offsets, weights, image, sums, *moves]


@compiled
def convolve(a: Any, run: Any, zero: Any) -> None:
    """source, target, whether to add; then what `stencil_call` lists."""
    starts, offsets, weights = pointer(a[7], int64), pointer(a[8], int64), pointer(a[9], zero)
    image, sums, empty, blocks = pointer(a[10], zero), pointer(a[11], zero), _zero_block(zero), a[6]
    first, last = share(a[5] * blocks, run)
    for b in range(run[ELEMENTS]):
        move(image, array(a, 0, b, zero), a[12], 0, run)
        wait(run)
        for channel in range(a[5]):
            start, stop = starts[channel], starts[channel + 1]
            for n in range(max(first, channel * blocks), min(last, (channel + 1) * blocks)):
                corner, total = shifted(image, (n - channel * blocks) * lanes(empty)), empty
                term = start
                while term < stop:  # a range would be unrolled, which does not pay for so few
                    total = add_scaled(total, load(corner, offsets[term], empty), weights[term])
                    term += 1
                store(sums, n * lanes(empty), total)
        wait(run)
        move(array(a, 2, b, zero), sums, a[13], a[4], run)
