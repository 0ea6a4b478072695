"""Random draws as a pure function of the seed, the stream's name, the trial, the step and the unit.

Nothing is drawn in sequence, so no backend, thread count or cut into chunks can change a value.
Each level of the key is passed through the SplitMix64 finaliser.
"""

import hashlib

import numpy as np
from scipy.special import ndtri

from ratesim.backends import for_each
from ratesim.backends.protocol import Feed
from ratesim.plan.program import Noise

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 1 << 15  # draws at a time, to stay in the processor's cache


def _mixed(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    bits = keys[..., None] + (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(31)
    return bits


def noise_feed(noise: Noise, seed: int, trials: np.ndarray, steps: range, dtype: np.dtype) -> Feed:
    """Batch elements of the same trial read the same row."""
    digest = hashlib.sha256(f"{seed} {noise.stream}".encode()).digest()
    distinct, rows = np.unique(trials, return_inverse=True)
    by_trial = _mixed(np.array(int.from_bytes(digest[:8]), np.uint64), distinct)
    by_step = _mixed(by_trial, np.arange(steps.start, steps.stop)).ravel()
    units = np.arange(noise.slot.space.size)
    draws = np.empty((len(by_step), len(units)), dtype)
    height = max(1, _BLOCK // max(1, len(units)))

    def draw(start: int) -> None:
        bits = _mixed(by_step[start : start + height], units) >> np.uint64(12)
        uniform = (bits.view(np.int64) + 0.5) * 2.0**-52
        draws[start : start + height] = uniform if noise.uniform else ndtri(uniform)

    for_each(draw, range(0, len(by_step), height))
    data = draws.reshape(len(distinct), len(steps), len(units))
    return Feed(data, rows if len(distinct) > 1 else None, np.arange(len(steps)))
