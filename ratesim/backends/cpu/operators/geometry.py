"""The shape of a convolution without a stride, and where its units lie in an operator's scratch.

A Fourier transform is complex and the kernel real, so the two halves of the output go through at
once, as the real and the imaginary part. A single line is folded into a rectangle.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import log2, prod

import numpy as np
import scipy.fft

from ratesim.backends.cpu.operators.fourier import LANES
from ratesim.backends.cpu.operators.moves import listed_moves, picked, placed
from ratesim.plan.program import Side


@dataclass(frozen=True)
class Axis:
    """Output n is the sum over k of kernel[k] * source[n + k - padding]."""

    sources: int
    targets: int
    taps: int
    padding: int
    wraps: bool = False

    @property
    def span(self) -> int:
        """Of the sources that are read, with the margins."""
        return self.targets + self.taps - 1

    def source_at(self, places: np.ndarray) -> np.ndarray:
        """For places in that span. In a margin of zeros it is -1."""
        read = places - self.padding
        if self.wraps:
            return read % self.sources
        return np.where(read < self.sources, read, -1).clip(-1)

    def layout(self, pieces: int, multiple: int) -> np.ndarray:
        """The source that each piece's shortest circular line holds at each place, or -1."""
        count = -(-self.targets // pieces)
        read = self.source_at(np.arange(pieces)[:, None] * count + np.arange(count + self.taps - 1))
        length = 0
        while length < count or (read[:, length:] != read[:, :-length]).any():
            length = multiple * scipy.fft.next_fast_len(length // multiple + 1, real=True)
        return np.pad(read, [(0, 0), (0, length)], constant_values=-1)[:, :length]


@dataclass(frozen=True)
class Geometry:
    sources: int  # channels
    targets: int
    axes: tuple[Axis, Axis]
    period: tuple[int, int] = (1, 1)  # so many channels are interleaved along each axis

    @property
    def transposed(self) -> "Geometry":
        axes = (
            Axis(x.targets, x.sources, x.taps, x.taps - 1 - x.padding, x.wraps) for x in self.axes
        )
        return shared_geometry(self.targets, self.sources, tuple(axes), self.period)

    @cached_property
    def units(self) -> list[np.ndarray]:
        """The sources' numbers and the targets', each as (channel, y, x)."""
        down, across = self.axes
        return [
            interleaved((self.sources, down.sources, across.sources), self.period),
            interleaved((self.targets, down.targets, across.targets), self.period),
        ]

    def stencil_moves(self, length: int) -> list[np.ndarray]:
        """Into the maps with their margins, and out of sums that have `length` for a channel."""
        if length not in self._stencil_moves:
            (sources, targets), span = self.units, self.axes[1].span
            y, x = (axis.source_at(np.arange(axis.span)) for axis in self.axes)
            image = np.pad(sources, [(0, 0), (0, 1), (0, 1)], constant_values=-1)[:, y[:, None], x]
            channel, y, x = np.ix_(*map(np.arange, targets.shape))
            sums = channel * length + y * span + x
            moves = listed_moves(targets.ravel(), sums.ravel())
            self._stencil_moves[length] = [picked(image), moves]
        return self._stencil_moves[length]

    @cached_property
    def _stencil_moves(self) -> dict[int, list[np.ndarray]]:
        return {}

    @cached_property
    def lines(self) -> list[Axis]:
        """The axes that are transformed."""
        long = [axis for axis in self.axes if (axis.sources, axis.targets, axis.taps) != (1, 1, 1)]
        return long or [self.axes[1]]

    @cached_property
    def layouts(self) -> list[np.ndarray]:
        first, *others = self.lines
        options = (first.layout(n, LANES if others else LANES**2) for n in (1, 2))
        return [min(options, key=lambda read: read.shape[1]), *(x.layout(1, LANES) for x in others)]

    @property
    def lengths(self) -> list[int]:
        return [layout.shape[1] for layout in self.layouts]

    @property
    def cost(self) -> float:
        """In multiply-adds of a matrix product."""
        area = prod(self.lengths)
        transforms = (self.sources + self.targets) * (4.5 * area * log2(area) + 3000)
        return transforms + 16 * area * self.sources * self.targets

    @cached_property
    def rectangle(self) -> tuple[int, int]:
        if len(self.lines) == 2:
            return self.lengths[0], self.lengths[1]
        blocks = self.lengths[0] // LANES**2
        height = max(n for n in range(1, int(blocks**0.5) + 1) if blocks % n == 0)
        return height * LANES, blocks // height * LANES

    @cached_property
    def fourier_moves(self) -> list[np.ndarray]:
        """Into the images and out of the sums: (channel, strip, row, real or imaginary, lane)."""
        (first, *others), (along, *across) = self.lines, self.layouts
        count = -(-first.targets // len(along))
        made = np.arange(len(along))[:, None] * count + np.arange(along.shape[1])
        made[:, count:] = -1
        made[made >= first.targets] = -1
        sides: list[np.ndarray] = []
        for units, maps in zip((along, made), self.units, strict=True):
            name = "targets" if sides else "sources"
            for axis, (read,) in zip(others, across, strict=True):
                own = read if name == "sources" else np.arange(len(read))
                inside = (units[..., None] >= 0) & (own >= 0) & (own < getattr(axis, name))
                units = np.where(inside, units[..., None] * getattr(axis, name) + own, -1)
            image: np.ndarray = np.full((2, *self.rectangle), -1)
            image[: len(units)] = units.reshape(-1, *self.rectangle)
            image = image.reshape(2, self.rectangle[0], -1, LANES).transpose(2, 1, 0, 3).ravel()
            sides.append(np.where(image < 0, -1, maps.reshape(len(maps), -1)[:, image]))
        return [picked(sides[0]), placed(sides[1])]


shared_geometry = lru_cache(32)(Geometry)


def interleaved(maps: tuple[int, int, int], period: tuple[int, int]) -> np.ndarray:
    """The units' numbers as (channel, y, x), where each place in the period is a channel."""
    units = np.arange(prod(maps), dtype=np.int32)
    phases = units.reshape(-1, maps[1], period[0], maps[2], period[1])
    return phases.transpose(0, 2, 4, 1, 3).reshape(maps)


def turned(kernel: np.ndarray, into: Side) -> np.ndarray:
    return kernel if into == "row" else kernel.swapaxes(0, 1)[:, :, ::-1, ::-1]
