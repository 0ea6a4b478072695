"""What the run layer hands to a backend, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ratesim.plan.program import Slot

Values = Mapping[Slot, np.ndarray]  # each (batch or 1, size or 1)


@dataclass(frozen=True)
class Feed:
    """Values from outside: at the chunk's step k, element b reads data[rows[b], samples[k]]."""

    data: Any  # (rows, samples, size or 1)
    rows: np.ndarray | None  # None where data has one row for all, or one for each
    samples: np.ndarray


@dataclass(frozen=True)
class Chunk:
    """A stretch of steps. Those whose number `every` divides are recorded."""

    first: int
    count: int
    feeds: Mapping[Slot, Feed]
    every: int
    out: Mapping[Slot, np.ndarray]  # (batch, recorded steps, size) for each sampled slot
    is_last: bool

    @property
    def steps(self) -> range:
        return range(self.first, self.first + self.count)


class Engine(Protocol):
    def advance(self, chunk: Chunk) -> None: ...

    def read(self, slot: Slot) -> np.ndarray:
        """A present value as (batch or 1, size or 1). It is valid until the next `advance`."""

    def release(self, slot: Slot) -> np.ndarray:
        """The same for the caller to keep, once the run is over."""

    def write(self, values: Values) -> None:
        """Replace carried values."""

    def keep(self, rows: np.ndarray) -> None:
        """Go on with these batch elements only."""
