"""A convolution with a large kernel as a product of spectra, on a GPU. It takes no gradients."""

from math import prod

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from ratesim.description.wiring import Convolution
from ratesim.plan.program import Side

# Roughly, of an H100.
_PRODUCTS_PER_SECOND, _SPECTRAL_VALUES_PER_SECOND, _FIXED_SECONDS = 8e12, 1.5e10, 1e-4
_FULL_SPEED_CHANNELS = 32  # with fewer results at a position, cuDNN is slower in proportion
_MOST_VALUES = 1 << 27


def is_faster(wiring: Convolution, batch: int) -> bool:
    targets, sources = wiring.shape[:2]
    values = (targets * sources / 4 + batch * (targets + sources)) * prod(_grid(wiring))
    products = batch * wiring.size * prod(wiring.target[1:])
    direct = products / _PRODUCTS_PER_SECOND / min(1, targets / _FULL_SPEED_CHANNELS)
    spectral = _FIXED_SECONDS + values / _SPECTRAL_VALUES_PER_SECOND
    return wiring.stride == (1, 1) and values <= _MOST_VALUES and spectral < direct


def convolved(wiring: Convolution, kernel: Tensor, values: Tensor, into: Side) -> Tensor:
    """As on a CPU, a sum within rounding of a whole number is that number."""
    grid, (top, left) = _grid(wiring), wiring.padding
    spectra = torch.fft.rfft2(kernel, grid)
    if into == "row":
        maps = torch.nn.functional.pad(values.reshape(-1, *wiring.source), (left, 0, top, 0))
        mixed = torch.einsum("bsyx,tsyx->btyx", torch.fft.rfft2(maps, grid), spectra.conj())
        top, left, (_, height, width) = 0, 0, wiring.target
    else:
        maps = values.reshape(-1, *wiring.target)
        mixed = torch.einsum("btyx,tsyx->bsyx", torch.fft.rfft2(maps, grid), spectra)
        _, height, width = wiring.source
    sums = torch.fft.irfft2(mixed, grid)
    rounding = 4 * torch.finfo(sums.dtype).eps * sums.flatten(1).abs().amax(1, keepdim=True)
    sums = sums[..., top : top + height, left : left + width].flatten(1)
    return torch.where((sums - (whole := sums.round())).abs() < rounding, whole + 0.0, sums)


def _grid(wiring: Convolution) -> tuple[int, ...]:
    sides = zip(wiring.source[1:], wiring.padding, strict=True)
    return tuple(next_fast_len(side + 2 * padding, real=True) for side, padding in sides)
