"""Lay out a convolution for `fourier.convolve`.

The transform is complex and the kernel real, so the two halves of the output go through at once,
as the real and the imaginary part. A single line is folded into a rectangle, with a twist between
the transforms along its two sides.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import log2, prod
from typing import Any

import numpy as np
import scipy.fft

from ratesim.backends.cpu.operators import fourier
from ratesim.backends.cpu.operators.fourier import LANES, PAIR
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.plan.program import Side

FOURIER_MARGIN = 1.3  # by which it must be the cheaper way, since it rounds a little more


@dataclass(frozen=True)
class Axis:
    """Output n is the sum over k of kernel[k] * source[n + k - padding]."""

    sources: int
    targets: int
    taps: int
    padding: int
    wraps: bool = False

    def layout(self, pieces: int, multiple: int) -> np.ndarray:
        """The source that each piece's shortest circular line holds at each place, or -1."""
        count = -(-self.targets // pieces)
        read = np.arange(pieces)[:, None] * count + np.arange(count + self.taps - 1) - self.padding
        read = (
            read % self.sources if self.wraps else np.where(read < self.sources, read, -1).clip(-1)
        )
        length = 0
        while length < count or (read[:, length:] != read[:, :-length]).any():
            length = multiple * scipy.fft.next_fast_len(length // multiple + 1, real=True)
        return np.pad(read, [(0, 0), (0, length)], constant_values=-1)[:, :length]


@dataclass(frozen=True)
class Geometry:
    sources: int  # channels
    targets: int
    axes: tuple[Axis, Axis]

    @property
    def transposed(self) -> "Geometry":
        axes = (
            Axis(x.targets, x.sources, x.taps, x.taps - 1 - x.padding, x.wraps) for x in self.axes
        )
        return shared_geometry(self.targets, self.sources, tuple(axes))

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
    def runs(self) -> list[np.ndarray]:
        """The stretches to copy into the images and out of the results.

        Both are (channel, row, real or imaginary, column).
        """
        (first, *others), (along, *across) = self.lines, self.layouts
        count = -(-first.targets // len(along))
        made = np.arange(len(along))[:, None] * count + np.arange(along.shape[1])
        made[:, count:] = -1
        made[made >= first.targets] = -1
        sides = []
        for units, channels, name in (
            (along, self.sources, "sources"),
            (made, self.targets, "targets"),
        ):
            size = prod(getattr(axis, name) for axis in self.axes)
            for axis, (read,) in zip(others, across, strict=True):
                own = read if name == "sources" else np.arange(len(read))
                inside = (units[..., None] >= 0) & (own >= 0) & (own < getattr(axis, name))
                units = np.where(inside, units[..., None] * getattr(axis, name) + own, -1)
            image: np.ndarray = np.full((2, *self.rectangle), -1)
            image[: len(units)] = units.reshape(-1, *self.rectangle)
            image = image.swapaxes(0, 1).ravel()
            whole = np.where(image < 0, -1, image + size * np.arange(channels)[:, None]).ravel()
            places = np.flatnonzero(whole >= 0)
            sides.append((places, whole[places]))
        return [_stretches(*sides[0]), _stretches(*sides[1][::-1])]


shared_geometry = lru_cache(32)(Geometry)


def turned(kernel: np.ndarray, into: Side) -> np.ndarray:
    return kernel if into == "row" else kernel.swapaxes(0, 1)[:, :, ::-1, ::-1]


def in_numpy(geometry: Geometry, kernel: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The same product in float64, for the few that are wanted beside a run."""
    (down,), (across,) = (axis.layout(1, 1) for axis in geometry.axes)
    maps = values.reshape(len(values), geometry.sources, *(axis.sources for axis in geometry.axes))
    images = np.pad(maps, [(0, 0), (0, 0), (0, 1), (0, 1)])[:, :, down[:, None], across]
    weights = scipy.fft.rfft2(_folded(kernel, images.shape[2:])).conj()
    sums = scipy.fft.irfft2(
        np.einsum("bsyx,tsyx->btyx", scipy.fft.rfft2(images), weights), images.shape[2:]
    )
    return sums[:, :, : geometry.axes[0].targets, : geometry.axes[1].targets].reshape(
        len(values), -1
    )


def _folded(kernel: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """On circular lines of those lengths."""
    folded = np.zeros((*kernel.shape[:2], *lengths))
    places = (np.arange(taps) % n for taps, n in zip(kernel.shape[2:], lengths, strict=True))
    np.add.at(folded, (..., *np.ix_(*places)), kernel)  # type: ignore[arg-type]
    return folded


def fourier_call(
    geometry: Geometry, kernel: np.ndarray, memory: Memory, keep: Callable[..., Any]
) -> tuple[Callable[..., None], list[Any]]:
    """`kernel` is (target channel, source channel, y, x)."""
    (height, width), dtype = geometry.rectangle, memory.dtype
    channels, area = (geometry.sources, geometry.targets), 2 * height * width
    size = geometry.sources * prod(axis.sources for axis in geometry.axes)
    twists: Any = 0
    if len(geometry.lines) == 1:
        angles = np.outer(np.arange(height), np.arange(width)) / (height * width)
        twists = _in_strips(np.exp(-2j * np.pi * angles), dtype)
    spectra, facts = keep("spectra", lambda: _spectra(geometry, kernel, dtype))
    scratch = (memory.shared_scratch(area * n) for n in (channels[0], max(channels), channels[1]))
    strips = memory.private((2 + channels[1]) * max(height, width) * PAIR, dtype)
    return fourier.convolve, [
        *channels, height, width, size, *geometry.runs, _turns(height, dtype), _turns(width, dtype),
        spectra, twists, facts, *scratch, strips,
    ]  # fmt: skip


def _spectra(geometry: Geometry, kernel: np.ndarray, dtype: np.dtype) -> list[np.ndarray]:
    """And two facts: the rounding error as a share of the largest sum, and the weights' sign."""
    taps = [axis.taps for axis in geometry.lines]
    folded = _folded(kernel.reshape(*kernel.shape[:2], *taps), geometry.lengths)
    spectra = scipy.fft.fftn(folded, axes=range(2, folded.ndim), norm="forward")
    if len(taps) == 1:
        spectra = spectra.reshape(*kernel.shape[:2], *geometry.rectangle[::-1]).swapaxes(2, 3)
    sign = int((kernel > 0).any()) - int((kernel < 0).any())
    return [_in_strips(spectra, dtype), np.array([4 * np.finfo(dtype).eps, sign], dtype)]


def _in_strips(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """(..., row, column) as (..., strip of rows, column, real or imaginary, lane)."""
    strips = values.reshape(*values.shape[:-2], -1, LANES, values.shape[-1]).swapaxes(-1, -2)
    return np.ascontiguousarray(np.stack([strips.real, strips.imag], axis=-2), dtype)


@lru_cache(32)
def _turns(size: int, dtype: np.dtype) -> np.ndarray:
    """The factors of each pass, in the order of `fourier._transform`."""
    passes = []
    while size > 1:
        radix = next(n for n in (4, 2, 3, 5) if size % n == 0)
        angles = np.outer(np.arange(size // radix), np.arange(1, radix)) / size
        passes.append(np.exp(-2j * np.pi * angles).ravel())
        size //= radix
    return np.concatenate(passes).view(np.float64).astype(dtype)


def _stretches(targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Their number, and then each one's start in the target and in the source, and its length."""
    breaks = np.flatnonzero((np.diff(targets) != 1) | (np.diff(sources) != 1)) + 1
    starts = np.concatenate([[0], breaks])[: len(targets)]
    table = np.column_stack([targets[starts], sources[starts], np.diff([*starts, len(targets)])])
    return np.concatenate([[len(starts)], table.ravel()]).astype(np.int64)
