"""Make the arguments of `fourier.convolve`. A folded line has a twist between its transforms."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import scipy.fft

from ratesim.backends.cpu.operators import fourier
from ratesim.backends.cpu.operators.fourier import LANES, PAIR
from ratesim.backends.cpu.operators.geometry import Geometry
from ratesim.backends.cpu.runtime.memory import Memory

FOURIER_MARGIN = 1.3  # by which it must be the cheaper way, since it rounds a little more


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
        *channels, height, width, size, *geometry.fourier_moves,
        _turns(height, dtype), _turns(width, dtype), spectra, twists, facts, *scratch, strips,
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
