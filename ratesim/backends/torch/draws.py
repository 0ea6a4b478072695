"""The CPU's random draws, made on a device. torch has signed integers only, which wrap alike."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ratesim.backends.hashing import GOLDEN, ROUNDS
from ratesim.plan.program import Noise


def draw(
    noise: Noise, keys: np.ndarray, steps: range, *, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """(trial, step, unit), with a key for each trial."""
    bits = torch.tensor(keys.view(np.int64), device=device)
    if bits.is_cuda and _has_kernel(bits.device):
        from ratesim.backends.triton.draws import fill

        draws = bits.new_empty((len(keys), len(steps), noise.slot.space.size), dtype=dtype)
        fill(draws, bits, steps.start, noise.uniform)
        return draws
    for counters in (steps, range(noise.slot.space.size)):
        offsets = torch.arange(counters.start + 1, counters.stop + 1, device=device)
        bits = bits[..., None] + offsets * _signed(GOLDEN)
        for shift, multiplier in ROUNDS:
            bits ^= _shifted(bits, shift)
            bits *= _signed(multiplier)
    uniform = _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return (uniform if noise.uniform else torch.special.ndtri(uniform)).to(dtype)


@cache
def _has_kernel(device: torch.device) -> bool:
    try:
        from ratesim.backends.triton.draws import fill

        fill(torch.empty(1, 1, 1, device=device), torch.zeros(1, device=device).long(), 0, False)
    except Exception:  # Triton is missing, or the C compiler that it needs
        return False
    return True


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


def _shifted(bits: Tensor, count: int) -> Tensor:
    return (bits >> count).bitwise_and_((1 << 64 - count) - 1)
