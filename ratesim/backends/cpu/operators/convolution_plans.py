"""Choose how a convolution or its transpose is computed, and make that operator's arguments.

Folding each stride-sized block of positions into channels leaves a correlation with stride 1, and
the transpose is one too, with the kernel turned around. A transpose also has a second way, taken
at each step on which few units are active: it stamps their atoms and skips the silent ones.
"""

import hashlib
from collections.abc import Callable
from dataclasses import astuple
from math import prod
from typing import Any

import numpy as np

from ratesim.backends.cpu.operators import convolutions
from ratesim.backends.cpu.operators.fourier_plans import FOURIER_MARGIN, fourier_call
from ratesim.backends.cpu.operators.gemm_programs import GemmProgram, correlation, correlation_cost
from ratesim.backends.cpu.operators.geometry import Axis, Geometry, shared_geometry, turned
from ratesim.backends.cpu.operators.stencils import stencil_call, stencil_cost
from ratesim.backends.cpu.operators.vectors import REGISTER
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.backends.cpu.runtime.table import aligned_zeros
from ratesim.description.wiring import Convolution
from ratesim.plan.program import Side

Keep = Callable[[str, Callable[[], Any]], Any]
Prepared = tuple[GemmProgram, list[np.ndarray]]

_MOST_DIRECT = 25  # positions of a kernel that is never transformed whole
_FEWEST_CHANNELS = 8  # that fill the vectors of a matrix product
_RECENT_BYTES = 48 << 20
_recent: dict[tuple, Prepared] = {}

# The cost of stamping, in multiply-adds of a matrix product.
_PER_WEIGHT, _PER_ATOM_ROW = 4, 10
_GROUP_BYTES = 512 << 10  # of atoms that are stamped together, and so stay in the cache


def convolution_call(
    wiring: Convolution,
    kernel: np.ndarray,
    into: Side,
    memory: Memory,
    exact_signs: bool,
    keep: Keep,
    is_fixed: bool = True,
) -> tuple[Callable[..., None], list[Any]]:
    """`exact_signs` rules out the Fourier form of many channels, whose errors have either sign.

    Only a kernel that `is_fixed` has its zeros left out, such as those between groups.
    """
    forward, dtype = into == "row", memory.dtype
    exact_signs = exact_signs or _has_one_sign(kernel)
    if geometry := fourier_geometry(wiring, into, dtype, exact_signs):
        return fourier_call(geometry, turned(kernel, into), memory, keep)
    summed = kernel != 0 if is_fixed else np.ones(kernel.shape, bool)
    if _suits_stencil(wiring) or (wiring.stride == (1, 1) and 4 * summed.sum() <= summed.size):
        geometry, summed = _unstrided(wiring, into), turned(summed, into)
        return stencil_call(geometry, turned(kernel, into), memory, keep, summed)

    def prepare() -> Prepared:
        folded = _folded(wiring, kernel)
        if forward:
            program = correlation(folded, wiring.target[1:], dtype, exact_signs)
        else:
            height, width = (
                -(-(wiring.source[1 + n] + wiring.padding[n]) // wiring.stride[n]) for n in (0, 1)
            )
            program = correlation(
                folded[::-1, ::-1].swapaxes(2, 3), (height, width), dtype, exact_signs
            )
        return program, program.arguments()

    def remembered() -> Prepared:
        values = hashlib.sha256(np.ascontiguousarray(kernel).data).digest(), kernel.dtype
        return _remembered((*values, *astuple(wiring), into, dtype, exact_signs), prepare)

    program, (*lists, constants) = keep("program", prepare if exact_signs else remembered)
    source = wiring.source, wiring.stride, wiring.padding
    if forward:
        ends = (
            _geometry(*source, program.image),
            _geometry(wiring.target, (1, 1), (0, 0), program.output),
        )
        stamping, canvas = list[Any]([0] * 7), 0
    else:
        margin = [-(-wiring.shape[2 + n] // wiring.stride[n]) - 1 for n in (0, 1)]
        ends = (
            _geometry(wiring.target, (1, 1), margin, program.image),
            _geometry(*source, program.output),
        )
        stamping, canvas = _stamping(wiring, kernel, program.cost, memory, keep)
    areas = (
        constants,
        memory.shared_scratch(prod(program.image)),
        memory.passing_scratch(max(program.shared, canvas)),
        memory.private(program.private, dtype),
    )
    return convolutions.channels_last, [*lists, program.result, *ends, *areas, *stamping]


def fourier_geometry(
    wiring: Convolution, into: Side, dtype: np.dtype, exact_signs: bool
) -> Geometry | None:
    """If transforming whole maps is the cheapest way."""
    if wiring.stride != (1, 1) or prod(wiring.shape[2:]) <= _MOST_DIRECT:
        return None
    geometry = _unstrided(wiring, into)
    rival = stencil_cost(geometry, wiring.size)
    if not _suits_stencil(wiring):
        kernel = *wiring.shape[2:], geometry.sources, geometry.targets
        rival = correlation_cost(
            kernel, tuple(x.targets for x in geometry.axes), dtype, exact_signs
        )[0]
    return geometry if FOURIER_MARGIN * geometry.cost < rival else None


def _unstrided(wiring: Convolution, into: Side) -> Geometry:
    sides = zip(wiring.source[1:], wiring.target[1:], wiring.shape[2:], wiring.padding, strict=True)
    geometry = shared_geometry(*wiring.shape[1::-1], tuple(Axis(*side) for side in sides))
    return geometry if into == "row" else geometry.transposed


def _suits_stencil(wiring: Convolution) -> bool:
    return max(wiring.shape[:2]) < _FEWEST_CHANNELS and wiring.stride == (1, 1)


def _has_one_sign(kernel: np.ndarray) -> bool:
    return bool(kernel.min() >= 0 or kernel.max() <= 0)


def _remembered(key: tuple, prepare: Callable[[], Prepared]) -> Prepared:
    """A spectrum takes as long to make as fifty steps, and runs often repeat their kernels."""
    prepared: Prepared | None = _recent.pop(key, None)
    prepared = _recent[key] = prepare() if prepared is None else prepared
    size = 0
    for older, (_, arrays) in reversed(list(_recent.items())):
        size += sum(array.nbytes for array in arrays)
        if size > _RECENT_BYTES:
            _recent.pop(older, None)
    return prepared


def _geometry(
    maps: tuple[int, ...], stride: Any, padding: Any, pixels: tuple[int, int, int]
) -> np.ndarray:
    rows, columns, length = pixels
    return np.array([*maps, *stride, *padding, rows, columns, columns * length, length], np.int64)


def _folded(wiring: Convolution, kernel: np.ndarray) -> np.ndarray:
    """(out, in, y, x) as (y, x, (position in the stride, in), out)."""
    (targets, sources, height, width), (down, across) = kernel.shape, wiring.stride
    padded = np.pad(kernel, [(0, 0), (0, 0), (0, -height % down), (0, -width % across)])
    blocks = padded.reshape(targets, sources, -1, down, padded.shape[3] // across, across)
    return blocks.transpose(2, 4, 3, 5, 1, 0).reshape(blocks.shape[2], blocks.shape[4], -1, targets)


def _stamping(
    wiring: Convolution, kernel: np.ndarray, cost: float, memory: Memory, keep: Keep
) -> tuple[list[Any], int]:
    """The arguments, and the size of the canvas."""
    (atoms, channels, height, width), dtype = kernel.shape, memory.dtype
    lanes = REGISTER // dtype.itemsize
    length = -(-width * channels // lanes) * lanes

    def lay_out() -> np.ndarray:
        rows = aligned_zeros((atoms, height, length), dtype)
        rows[..., : width * channels] = kernel.transpose(0, 2, 3, 1).reshape(atoms, height, -1)
        return rows

    most = min(wiring.rows, int(cost / (height * (_PER_WEIGHT * length + _PER_ATOM_ROW))))
    rows, columns = (wiring.source[1 + n] + 2 * wiring.padding[n] for n in (0, 1))
    row_length = -(-(columns * channels + lanes) // lanes) * lanes  # an atom's padding overhangs
    group = int(np.clip(_GROUP_BYTES // (height * length * dtype.itemsize), 4, 64))
    stamp = (
        *wiring.target,
        height,
        length,
        wiring.stride[0],
        rows,
        row_length,
        wiring.stride[1] * channels,
        group,
    )
    back = *wiring.source, 1, 1, *wiring.padding, rows, columns, row_length, channels
    return [
        most,
        memory.private(-(-atoms // group) * prod(wiring.target[1:]), np.int64),
        memory.private(group, np.int64),
        memory.private(group, dtype),
        keep("atoms", lay_out),
        np.array(stamp, np.int64),
        np.array(back, np.int64),
    ], rows * row_length
