"""A correlation with stride 1 as a list of small matrix products, directly or by Fourier transform.

Images are held with their channels side by side, so that the channels fill the vector lanes. The
Fourier form cuts the image into overlapping tiles. Its transforms are matrix products too, and at
each frequency the tiles make the rows of one product with the kernel's spectrum.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from math import prod

import numpy as np
import scipy.fft

from ratesim.backends.cpu.operators.gemm import block_heights
from ratesim.backends.cpu.operators.vectors import PANEL, REGISTER
from ratesim.backends.cpu.runtime.table import aligned_zeros

# The areas of memory. Threads that work as a team have only the last to themselves.
CONSTANTS, IMAGE, SHARED, PRIVATE = range(4)
Place = tuple[int, int]  # an area, and an offset in it

_LINE = 64  # bytes
_FOURIER_PENALTY = 1.3  # it moves more data for each multiply-add
_LONGEST_TILE = 48
_BYTE_COST = 1.5  # reading a byte of the spectrum from the outer caches, in multiply-adds


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def vector_lanes(channels: int, dtype: np.dtype) -> int:
    """A whole panel where the channels mostly fill one, or else one register."""
    panel = PANEL // dtype.itemsize
    return panel if _round_up(channels, panel) <= 1.4 * channels else REGISTER // dtype.itemsize


def _padded(channels: int, dtype: np.dtype) -> int:
    return _round_up(channels, vector_lanes(channels, dtype))


@dataclass
class GemmProgram:
    """The input fills the area `IMAGE`, and the output stands at `result` in `SHARED`."""

    dtype: np.dtype
    image: tuple[int, int, int]  # rows, columns and pixel length of the input
    output: tuple[int, int, int]
    cost: float  # in multiply-adds
    result: int = 0
    shared: int = 0  # the sizes of those areas
    private: int = 0
    records: list[list[int]] = field(default_factory=list)
    task_ends: list[int] = field(default_factory=list)
    stage_ends: list[int] = field(default_factory=list)
    constants: list[np.ndarray] = field(default_factory=list)

    def allocate(self, *shape: int) -> int:
        start = self.shared
        self.shared += _round_up(int(np.prod(shape)), 64)
        return start

    def constant(self, values: np.ndarray) -> int:
        start = sum(part.size for part in self.constants)
        self.constants.append(np.pad(values.ravel().astype(self.dtype), (0, -values.size % 64)))
        return start

    def transform(
        self, matrix: int, shape: tuple[int, ...], source: Place, target: Place, length: int
    ) -> None:
        """A constant matrix times rows of `length` numbers: wide panels first, then registers."""
        done = 0
        for width in (PANEL, REGISTER):
            lanes = width // self.dtype.itemsize
            if panels := (length - done) // lanes:
                sizes = [shape[0], panels, 1, shape[1], shape[1], 0, length, lanes, length, 0]
                places = [source[0], source[1] + done, target[0], target[1] + done]
                own = CONSTANTS, matrix
                self.records.append([*sizes, width == PANEL, *own, *places, *own])
                done += panels * lanes

    def mix(
        self,
        rows: int,
        depth: tuple[int, int],
        strides: tuple[int, int, int],
        places: tuple[Place, int, int],
        channels: int,
        coming: range = range(0),
    ) -> None:
        """Rows of pixels times constant weights, packed as (panel, depth, lane), into `SHARED`.

        Meanwhile the constants in `coming` are fetched, so that reading them overlaps the work.
        """
        lanes, (source, weights, target) = vector_lanes(channels, self.dtype), places
        panels, is_wide = -(-channels // lanes), lanes * self.dtype.itemsize == PANEL
        steps = panels * -(-rows // block_heights(is_wide)[0]) * depth[0] * depth[1]
        pace = min(-(-len(coming) // steps), _LINE // self.dtype.itemsize)
        sizes = [rows, panels, *depth, *strides[:2], lanes, depth[0] * depth[1] * lanes, strides[2]]
        operands = [*source, CONSTANTS, weights, SHARED, target, CONSTANTS, coming.start]
        self.records.append([*sizes, pace, is_wide, *operands])

    def end_task(self) -> None:
        self.task_ends.append(len(self.records))

    def end_stage(self) -> None:
        self.stage_ends.append(len(self.task_ends))

    def arguments(self) -> list[np.ndarray]:
        """Records, tasks, stages and constants."""
        constants = aligned_zeros((sum(part.size for part in self.constants),), self.dtype)
        np.concatenate(self.constants, out=constants)
        self.constants = []
        lists = self.records, [0, *self.task_ends], [len(self.stage_ends), 0, *self.stage_ends]
        return [*(np.array(entries, np.int64) for entries in lists), constants]


def _packed(weights: np.ndarray, lanes: int) -> np.ndarray:
    """(..., depth, channels) as (..., panel, depth, lane)."""
    padding = [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % lanes)]
    return np.pad(weights, padding).reshape(*weights.shape[:-1], -1, lanes).swapaxes(-2, -3)


def correlation(
    kernel: np.ndarray, size: tuple[int, int], dtype: np.dtype, direct_only: bool
) -> GemmProgram:
    """The cheaper program for a (y, x, in, out) kernel and an output of `size`."""
    cost, tile = correlation_cost(kernel.shape, size, dtype, direct_only)
    return _fourier(kernel, size, tile, dtype, cost) if tile else _direct(kernel, size, dtype, cost)


@lru_cache(64)
def correlation_cost(
    kernel: tuple[int, ...], size: tuple[int, int], dtype: np.dtype, direct_only: bool
) -> tuple[float, tuple[int, ...]]:
    """And the tile, if the Fourier form is the cheaper."""
    height, width, sources, targets = kernel
    direct_cost = size[0] * size[1] * height * width * sources * _padded(targets, dtype)
    if direct_only:
        return direct_cost, ()
    options = [
        {-(-length // count) + span - 1 for count in range(1, length + 1)}
        & set(range(span + 1, _LONGEST_TILE + 1))
        or {span}
        for length, span in zip(size, (height, width), strict=True)
    ]
    cost, tile = min((_fourier_cost(kernel, size, tile, dtype), tile) for tile in product(*options))
    return (direct_cost, ()) if direct_cost <= _FOURIER_PENALTY * cost else (cost, tile)


def _direct(kernel: np.ndarray, size: tuple[int, int], dtype: np.dtype, cost: float) -> GemmProgram:
    height, width, sources, targets = kernel.shape
    lanes, channels = vector_lanes(targets, dtype), _padded(targets, dtype)
    image = size[0] + height - 1, size[1] + width - 1, sources
    program = GemmProgram(dtype, image, (*size, channels), cost)
    program.result = program.allocate(*program.output)
    weights = program.constant(_packed(kernel.reshape(-1, targets), lanes))
    row = image[1] * sources
    for y in range(size[0]):
        places = (IMAGE, y * row), weights, program.result + y * size[1] * channels
        program.mix(size[1], (height, width * sources), (sources, row, channels), places, targets)
        program.end_task()
    program.end_stage()
    return program


def _tiling(
    kernel: tuple[int, ...], size: tuple[int, int], tile: tuple[int, ...]
) -> tuple[list[int], list[int]]:
    """The outputs that a tile gives along each axis, and the number of tiles."""
    kept = [tile[n] - kernel[n] + 1 for n in range(2)]
    return kept, [-(-size[n] // kept[n]) for n in range(2)]


def _fourier_cost(
    kernel: tuple[int, ...], size: tuple[int, int], tile: tuple[int, ...], dtype: np.dtype
) -> float:
    (kept_y, kept_x), counts = _tiling(kernel, size, tile)
    sources, targets = _padded(kernel[2], dtype), _padded(kernel[3], dtype)
    tiles, (rows, columns), half = counts[0] * counts[1], tile, tile[1] // 2 + 1
    forward = rows * 2 * half * (columns + 3 * rows) * sources
    inverse = kept_y * 2 * half * (2 * rows + kept_x) * targets
    spectrum = rows * half * 2 * kernel[2] * targets
    rows_paid = tiles + 0.5 * (tiles % 4 > 0)  # products are quickest four rows at a time
    return tiles * (forward + inverse) + spectrum * (2 * rows_paid + _BYTE_COST * dtype.itemsize)


def _transforms(tile: tuple[int, ...], kept: list[int]) -> list[np.ndarray]:
    """Real matrices for: along x, along y, back along y, back along x."""
    rows, columns = tile
    half = columns // 2 + 1
    along_x, along_y = scipy.fft.rfft(np.eye(columns), axis=0), scipy.fft.fft(np.eye(rows), axis=0)

    def on_pairs(matrix: np.ndarray, *planes: complex) -> np.ndarray:
        """Takes (real, imaginary) pairs, and gives the real part of the result times each plane."""
        scaled = matrix[:, None, :] * np.array(planes)[:, None]
        return np.stack([scaled.real, -scaled.imag], axis=-1).reshape(len(matrix) * len(planes), -1)

    back_x = [scipy.fft.irfft(unit * np.eye(half), columns, axis=0)[: kept[1]] for unit in (1, 1j)]
    return [
        np.concatenate([along_x.real, along_x.imag]),
        # Planes (imaginary, real, -imaginary): each adjacent pair is one row of a complex product.
        on_pairs(along_y, -1j, 1, 1j),
        on_pairs(along_y.conj()[: kept[0]] / rows, 1, -1j),
        np.concatenate(back_x, axis=1),
    ]


def _fourier(
    kernel: np.ndarray, size: tuple[int, int], tile: tuple[int, ...], dtype: np.dtype, cost: float
) -> GemmProgram:
    kept, counts = _tiling(kernel.shape, size, tile)
    (rows, columns), half, tiles = tile, tile[1] // 2 + 1, counts[0] * counts[1]
    out_lanes = vector_lanes(kernel.shape[3], dtype)
    sources, targets = (_padded(n, dtype) for n in kernel.shape[2:])
    image = (counts[0] - 1) * kept[0] + rows, (counts[1] - 1) * kept[1] + columns, sources
    program = GemmProgram(dtype, image, (counts[0] * kept[0], counts[1] * kept[1], targets), cost)
    matrices = [(program.constant(m), m.shape) for m in _transforms(tile, kept)]
    spectrum = scipy.fft.rfft2(kernel.astype(dtype), tile, axes=(0, 1)).conj()
    weights = _packed(np.concatenate([spectrum.real, spectrum.imag], axis=2), out_lanes)
    first_weights, weights_each = program.constant(weights), weights[0, 0].size

    plane_in, plane_out = half * sources, half * targets
    # Odd strides between tiles keep their rows from falling into the same cache sets.
    tile_in, tile_out = rows * 3 * plane_in + 16, rows * 2 * plane_out + 16
    program.private = max(rows * 2 * plane_in, kept[0] * 2 * plane_out)  # a half-transformed tile
    # The output takes the place of the input's spectra, which keeps more of the work in the cache.
    spectra_in = program.result = program.allocate(max(tiles * tile_in, prod(program.output)))
    spectra_out = program.allocate(tiles, tile_out)
    corners = list(enumerate(product(range(counts[0]), range(counts[1]))))

    for n, (top, left) in corners:
        for y in range(rows):
            source = IMAGE, ((top * kept[0] + y) * image[1] + left * kept[1]) * sources
            program.transform(*matrices[0], source, (PRIVATE, y * 2 * plane_in), sources)
        program.transform(*matrices[1], (PRIVATE, 0), (SHARED, spectra_in + n * tile_in), plane_in)
        program.end_task()
    program.end_stage()
    panels, portion = targets // out_lanes, kernel.shape[2] * out_lanes
    for y, x in product(range(rows), range(half)):
        here = first_weights + (y * half + x) * weights_each
        for panel, part in product(range(panels), range(2)):
            places = (
                (SHARED, spectra_in + (3 * y + 1 - part) * plane_in + x * sources),
                here + 2 * panel * portion,
                spectra_out + (2 * y + part) * plane_out + x * targets + panel * out_lanes,
            )
            start = here + (2 * panel + 2 + part) * portion  # half of the next panel
            program.mix(
                tiles, (2, kernel.shape[2]), (tile_in, plane_in, tile_out), places, out_lanes,
                coming=range(start, start + portion),
            )  # fmt: skip
        program.end_task()
    program.end_stage()
    for n, (top, left) in corners:
        program.transform(
            *matrices[2], (SHARED, spectra_out + n * tile_out), (PRIVATE, 0), plane_out
        )
        for y in range(kept[0]):
            pixel = (top * kept[0] + y) * program.output[1] + left * kept[1]
            target = SHARED, program.result + pixel * targets
            program.transform(*matrices[3], (PRIVATE, y * 2 * plane_out), target, targets)
        program.end_task()
    program.end_stage()
    return program
