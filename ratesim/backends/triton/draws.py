"""The CPU's random draws in one kernel, where torch takes twenty. It needs a real GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor
from triton.language.extra import libdevice

from ratesim.backends import hashing

_GOLDEN, _ROUNDS = tl.constexpr(hashing.GOLDEN), tl.constexpr(hashing.ROUNDS)
_BLOCK = tl.constexpr(512)


def fill(draws: Tensor, keys: Tensor, first: int, uniform: bool) -> None:
    """`draws` is a contiguous (trial, step, unit)."""
    _, steps, units = draws.shape
    with torch.cuda.device_of(draws):
        _fill[-(-draws.numel() // _BLOCK.value),](
            draws, keys, draws.numel(), first, steps, units, uniform, enable_fp_fusion=True
        )


@triton.jit
def _mixed(keys: tensor, counters: tensor) -> tensor:
    bits = keys + (counters + 1).to(tl.uint64) * tl.full((), _GOLDEN, tl.uint64)
    for n in tl.static_range(len(_ROUNDS)):
        bits = (bits ^ bits >> _ROUNDS[n][0]) * tl.full((), _ROUNDS[n][1], tl.uint64)
    return bits


@triton.jit(do_not_specialize=["size", "first", "steps"])
def _fill(
    draws: tensor,
    keys: tensor,
    size: tl.int64,
    first: tl.int64,
    steps: int,
    units: tl.constexpr,
    uniform: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    row = place // units
    bits = tl.load(keys + row // steps, place < size).to(tl.uint64)
    bits = _mixed(_mixed(bits, first + row % steps), place % units)
    share = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52
    tl.store(draws + place, share if uniform else libdevice.normcdfinv(share), place < size)
