"""Limits on weights: bounds, Dale's law and normalisation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ratesim.description.wiring import Wiring
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses

NORM_ORDERS = {"l1": 1, "l2": 2}

_BLOCK = 1 << 16


@dataclass(frozen=True, eq=False)
class Constraint:
    """Bounds are one number or one per synapse. Each row's `order`-norm is held at 1."""

    low: np.ndarray
    high: np.ndarray
    order: int | None = None

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def with_signs(self, signs: np.ndarray) -> "Constraint":
        low = np.where(signs > 0, np.maximum(self.low, 0), self.low)
        high = np.where(signs < 0, np.minimum(self.high, 0), self.high)
        return Constraint(low, high, self.order)


def check_signs(weights: np.ndarray, signs: np.ndarray, synapses: "Synapses") -> None:
    wrong = np.where(signs > 0, weights < 0, weights > 0)
    if wrong.any():
        example = np.broadcast_to(weights, wrong.shape)[wrong][0]
        raise RatesimError(
            f"'{synapses.name}' breaks Dale's law: {np.count_nonzero(wrong)} of its weights have "
            f"the wrong sign, such as {example:g}. Given its summed line and how "
            f"'{synapses.post.name}.{synapses.target}' acts on the cell, that weight does the "
            f"opposite of what sign= says of '{synapses.pre.name}'. Change the weights, or sign=."
        )


def normalised(weights: np.ndarray, wiring: Wiring, order: int) -> np.ndarray:
    """Each receiving unit's weights, or each kernel, at norm 1. All-zero rows stay zero."""
    counts = np.diff(wiring.row_starts)
    row_of = np.repeat(np.arange(len(counts)), counts)
    norms = np.bincount(row_of, np.abs(weights) ** order, len(counts)) ** (1 / order)
    # Leaving normal rows alone makes saving and loading exact.
    return weights / np.where((norms > 0) & (np.abs(norms - 1) > 1e-14), norms, 1)[row_of]


def extremes(weights: np.ndarray) -> tuple[float, float]:
    """The smallest and the largest, or NaN. Block by block, so that memory is read only once."""
    blocks = (weights[start : start + _BLOCK] for start in range(0, len(weights), _BLOCK))
    lows, highs = np.array([(block.min(), block.max()) for block in blocks]).T
    return lows.min(), highs.max()
