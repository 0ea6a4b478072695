"""Limits on weights: bounds, Dale's law and normalisation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ratesim.description.low_rank import LowRank
from ratesim.description.sealed import remembered
from ratesim.description.sliding import Pooling
from ratesim.description.wiring import AnyWiring, Implicit, Kernel
from ratesim.errors import RatesimError, line_error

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


def weight_signs(synapses: "Synapses", wiring: AnyWiring, factor: int) -> np.ndarray:
    """What Dale's law asks of each weight or of all, if positive ones act with that sign."""
    name, sender, is_own = synapses.name, synapses.site.pre, synapses.tied_to is None
    signs = sender.population.unit_signs()
    assert signs is not None
    signs = signs[sender.span] * np.int8(factor)
    if np.ptp(signs) == 0 and not isinstance(wiring, LowRank):
        return signs[:1]
    if isinstance(wiring, Pooling):
        raise RatesimError(
            f"'{name}' has one weight, so its senders in '{sender.name}' must all have one sign."
        )
    if isinstance(wiring, Kernel):
        maps = wiring.source if is_own else wiring.target
        if np.ptp(signs.reshape(maps[0], -1), axis=1).any():
            raise RatesimError(
                f"'{name}' uses one kernel at all positions, so the sign of '{sender.name}' must "
                "be the same within each channel."
            )
    return wiring.at_columns(signs) if is_own else wiring.at_rows(signs)


def check_options_fit(wiring: AnyWiring, synapses: "Synapses") -> None:
    limits = [synapses.bounds, synapses.trainable.get("w", ())]
    is_bounded = any(np.isfinite(bounds).any() for bounds in limits)
    if isinstance(wiring, LowRank) and (is_bounded or synapses.normalize):
        raise RatesimError(
            f"'{synapses.name}' never forms its weights, so it cannot bound or normalise them."
        )
    if isinstance(wiring, Implicit) and synapses.declared["w"].expression is not None:
        raise line_error(
            synapses.name,
            synapses.declared["w"].line,
            f"These synapses are {wiring.kind} and share their weights, so they cannot have a "
            "learning rule. Set them between stimuli, or train them.",
        )
    if isinstance(wiring, Pooling) and synapses.normalize:
        raise RatesimError(f"'{synapses.name}' has one weight. Give it as weight=, not normalize=.")


def check_bounds(weights: np.ndarray, synapses: "Synapses") -> None:
    low, high = synapses.bounds
    if not weights.size:
        return
    is_free = (low, high) == (-np.inf, np.inf)
    if is_free and remembered(weights, "finite", lambda: np.isfinite(np.vdot(weights, weights))):
        return  # the quickest look there is
    smallest, largest = extremes(weights)
    if not np.isfinite([smallest, largest]).all():
        raise RatesimError(f"The weights of '{synapses.name}' hold NaN or infinity.")
    if smallest < low or largest > high:
        raise RatesimError(
            f"The weights of '{synapses.name}' run from {smallest:g} to {largest:g}, outside its "
            f"bounds ({low:g}, {high:g})."
        )


def check_signs(
    weights: np.ndarray, signs: np.ndarray, synapses: "Synapses", wiring: AnyWiring
) -> None:
    wrong = np.where(signs > 0, weights < 0, weights > 0)
    if wrong.any() and isinstance(wiring, LowRank):
        raise RatesimError(
            f"'{synapses.name}' keeps Dale's law through its factors: the receivers' factor must "
            "not be negative, and each sender's row must have the sign that its weights need. "
            f"{np.count_nonzero(wrong)} entries do not. Change them, or sign= of "
            f"'{synapses.pre.name}'."
        )
    if wrong.any():
        example = np.broadcast_to(weights, wrong.shape)[wrong][0]
        raise RatesimError(
            f"'{synapses.name}' breaks Dale's law: {np.count_nonzero(wrong)} of its weights have "
            f"the wrong sign, such as {example:g}. Given its summed line and how "
            f"'{synapses.post.name}.{synapses.target}' acts on the cell, that weight does the "
            f"opposite of what sign= says of '{synapses.pre.name}'. Change the weights, or sign=."
        )


def normalised(weights: np.ndarray, wiring: AnyWiring, order: int) -> np.ndarray:
    """Each receiving unit's weights, or each kernel, at norm 1. All-zero rows stay zero."""
    counts = np.diff(wiring.row_starts)
    row_of = np.repeat(np.arange(len(counts)), counts)
    norms = np.bincount(row_of, np.abs(weights) ** order, len(counts)) ** (1 / order)
    # Leaving normal rows alone makes saving and loading exact.
    return weights / np.where((norms > 0) & (np.abs(norms - 1) > 1e-14), norms, 1)[row_of]


def extremes(weights: np.ndarray) -> tuple[float, float]:
    """The smallest and the largest, or NaN. Block by block, so that memory is read only once."""

    def find() -> tuple[float, float]:
        blocks = (weights[start : start + _BLOCK] for start in range(0, len(weights), _BLOCK))
        lows, highs = np.array([(block.min(), block.max()) for block in blocks]).T
        return lows.min(), highs.max()

    return remembered(weights, "extremes", find)
