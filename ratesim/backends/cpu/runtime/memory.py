"""Where a run's arrays live, and how its batch is cut into tiles for the threads."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ratesim.backends.cpu.runtime.table import Private, Rows, aligned_zeros
from ratesim.plan.program import Slot

# Arrays this short are looped over a whole tile at a time, so constants are repeated to match.
LONGEST_FLAT = 256


def weights_of(slot: Slot, constants: Mapping[Slot, np.ndarray]) -> np.ndarray:
    values = constants[slot][0]
    return values if len(values) == slot.space.size else np.broadcast_to(values, slot.space.size)


class Memory:
    """Arrays that outlast a step hold the whole batch. The rest is scratch for one tile.

    Each of `workers` threads has its own scratch, unless they work on one tile as a team.
    """

    def __init__(
        self,
        lasting: Mapping[Slot, np.ndarray],
        constants: Mapping[Slot, np.ndarray],
        repeated: Collection[Slot],
        tile: int,
        workers: int,
        is_team: bool,
        dtype: np.dtype,
    ) -> None:
        self.tile, self.workers, self.is_team, self.dtype = tile, workers, is_team, dtype
        self._constants, self._repeated = constants, repeated
        self._rows = {slot: Rows([array], whole_batch=True) for slot, array in lasting.items()}
        self._passing: Private | None = None
        self.is_dealt = False  # while a stage is bound that one thread of a team takes alone

    def __getitem__(self, slot: Slot) -> Rows:
        if slot not in self._rows:
            is_constant = slot in self._constants
            self._rows[slot] = (
                self._constant(slot) if is_constant else self.scratch(slot.space.size, slot.wide)
            )
        return self._rows[slot]

    def has_all_rows(self, slot: Slot) -> bool:
        """Whether a short array has a row for each element that a call covers."""
        return True

    def scratch(self, size: int, wide: bool = False) -> Rows:
        dtype = np.float64 if wide else self.dtype
        return Rows([aligned_zeros((self.tile, size), dtype) for _ in range(self._teams)])

    def shared_scratch(self, size: int) -> Private:
        """Scratch for one element at a time, which a team shares."""
        return Private([aligned_zeros((size,), self.dtype) for _ in range(self._teams)])

    def passing_scratch(self, size: int) -> Private:
        """The same, but other operators use it too, so that it stays in the cache."""
        if self.is_dealt:
            return self.private(size, self.dtype)
        if self._passing is None or len(self._passing.arrays[0]) < size:
            self._passing = self.shared_scratch(size)
        return self._passing

    def private(self, size: int, dtype: Any) -> Private:
        return Private([aligned_zeros((size,), dtype) for _ in range(self.workers)])

    def weights(self, slot: Slot) -> np.ndarray:
        return weights_of(slot, self._constants)

    @property
    def _teams(self) -> int:
        return 1 if self.is_team else self.workers

    def _constant(self, slot: Slot) -> Rows:
        values, size = self._constants[slot], slot.space.size
        repeated = slot in self._repeated or (size <= LONGEST_FLAT and slot.space.wiring is None)
        rows = len(values) if len(values) > 1 else self.tile if repeated else 1
        array = np.ascontiguousarray(np.broadcast_to(values, (rows, size)), slot.dtype(self.dtype))
        return Rows([array], whole_batch=len(values) > 1)
