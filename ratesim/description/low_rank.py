"""The wiring of a matrix that is held as two thin factors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ratesim.description.wiring import Implicit

# The exact E/I split visits every pair, so beyond this many it is recorded only if it is named.
MOST_SPLIT_UNASKED = 1 << 16


@dataclass(frozen=True, eq=False)
class LowRank(Implicit):
    """Every pair, with the weights ``m @ n.T``. The values held are m's rows, and then n's."""

    rows: int
    columns: int
    rank: int

    kind = "of low rank"
    dims = ("post_then_pre", "rank")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows + self.columns, self.rank

    @property
    def synapse_count(self) -> int:
        return self.rows * self.columns

    def factors(self, flat: np.ndarray) -> list[np.ndarray]:
        return np.split(self.expand(flat), [self.rows], axis=-2)

    def weight_bounds(self, flat: np.ndarray) -> np.ndarray:
        """Two numbers between which all weights lie."""
        factors = self.factors(np.broadcast_to(flat, (*flat.shape[:-1], self.size)))
        m, n = (np.stack([f.min(-2), f.max(-2)]) for f in factors)
        corners = m[:, None] * n
        return np.array([corners.min((0, 1)).sum(-1).min(), corners.max((0, 1)).sum(-1).max()])

    def at_columns(self, values: np.ndarray) -> np.ndarray:
        """The signs of the factors that give each column's weights its sign."""
        return np.repeat(np.concatenate([np.ones(self.rows, values.dtype), values]), self.rank)

    def at_rows(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(np.concatenate([values, np.ones(self.columns, values.dtype)]), self.rank)

    def degrees(self, at_rows: bool) -> np.ndarray:
        return np.full(self.rows, self.columns) if at_rows else np.full(self.columns, self.rows)

    def recipe(self) -> tuple[str, dict[str, Any]]:
        return "low_rank", {}

    def __str__(self) -> str:
        return f"of rank {self.rank}, held as factors"
