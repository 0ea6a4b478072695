"""Random draws as a pure function of the seed, the stream's name, the trial, the step and the unit.

Nothing is drawn in sequence, so no backend, thread count or cut into chunks can change a value.
Each level of the key is passed through the SplitMix64 finaliser. One compiled loop makes the draws
for every backend on the CPU, and an accelerator makes the same ones itself.
"""

import hashlib
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd

from ratesim.backends import for_each
from ratesim.backends.hashing import GOLDEN, ROUNDS
from ratesim.backends.protocol import Feed
from ratesim.plan.program import Noise

_PIECE = 1 << 17  # draws that are worth handing to a thread


def _mixed(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    bits = keys[..., None] + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN)
    for shift, multiplier in ROUNDS:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    return bits


class NoiseSource:
    """Batch elements with the same one of `numbers` get the same noise.

    With `is_halved`, two steps of white noise add up to one of a run at twice the step.
    """

    def __init__(self, seed: int, numbers: np.ndarray, is_halved: bool = False) -> None:
        self.seed, self.numbers, self.is_halved = seed, numbers, is_halved
        self._keys: dict[str, np.ndarray] = {}

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        if (self.numbers[1:] > self.numbers[:-1]).all():
            return self.numbers, np.arange(len(self.numbers))
        return np.unique(self.numbers, return_inverse=True)

    @property
    def count(self) -> int:
        return len(self._distinct[0])

    def feed(self, noise: Noise, steps: range, dtype: np.dtype) -> Feed:
        (distinct, rows), order = self._distinct, np.arange(len(steps))
        if not self.is_halved:
            data = _draws(noise, self.seed, distinct, steps, dtype)
        else:
            numbers, whole = order + steps.start, range(steps.start // 2, (steps.stop + 1) // 2)
            data, bridge = (
                _draws(noise, seed, distinct, whole, dtype)[:, numbers // 2 - whole.start]
                for seed in (self.seed, -1 - self.seed)
            )
            if noise.is_white:  # any other draw holds for both halves
                data = (data + (1 - 2 * (numbers % 2))[:, None] * bridge) / np.sqrt(2)
        return Feed(np.ascontiguousarray(data, dtype), rows if len(distinct) > 1 else None, order)

    def keys(self, noise: Noise) -> np.ndarray:
        """For each batch element, from which a kernel makes `feed`'s draws itself."""
        if noise.stream not in self._keys:
            self._keys[noise.stream] = _keys(noise, self.seed, self.numbers)
        return self._keys[noise.stream]


def label_numbers(dim: str, labels: np.ndarray) -> np.ndarray:
    """A number for each label along a dimension. A label that is repeated gets a new one."""
    if labels.dtype.kind in "fiub":
        plain = (labels.astype(np.float64) + 0.0).view(np.uint64)
    else:
        plain = np.array([_hashed(str(label)) for label in labels], np.uint64)
    repeats = pd.Series(plain).groupby(plain).cumcount().to_numpy(np.uint64)
    return _mixed(_mixed(np.array(_hashed(dim), np.uint64), plain) + repeats, np.zeros(1))[:, 0]


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _keys(noise: Noise, seed: int, trials: np.ndarray) -> np.ndarray:
    return _mixed(np.array(_hashed(f"{seed} {noise.stream}"), np.uint64), trials)


def _draws(
    noise: Noise, seed: int, trials: np.ndarray, steps: range, dtype: np.dtype
) -> np.ndarray:
    from ratesim.backends.cpu.operators.draws import fill  # imports numba

    keys, units = _keys(noise, seed, trials), noise.slot.space.size
    draws = np.empty((len(trials), len(steps), units), dtype)
    length = max(1, min(len(steps), _PIECE // max(1, units)))
    height = max(1, _PIECE // max(1, length * units))

    def draw(corner: tuple[int, int]) -> None:
        rows, step = slice(corner[0], corner[0] + height), corner[1]
        piece = draws[rows, step : step + length].swapaxes(0, 1)
        fill(piece, keys[rows], steps.start + step, noise.uniform)

    for_each(draw, list(product(range(0, len(trials), height), range(0, len(steps), length))))
    return draws
