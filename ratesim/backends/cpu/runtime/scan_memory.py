"""Where a scan's arrays live. They are made once, and each call fills them anew."""

from collections.abc import Collection, Mapping

import numpy as np

from ratesim.backends.cpu.operators.delays import AHEAD
from ratesim.backends.cpu.operators.vectors import PANEL
from ratesim.backends.cpu.runtime.memory import LONGEST_FLAT, Memory
from ratesim.backends.cpu.runtime.table import Private, Rows, Series, aligned_zeros
from ratesim.backends.cpu.runtime.threads import Division
from ratesim.backends.synapse_views import sending_units
from ratesim.description.wiring import Wiring
from ratesim.errors import RatesimError
from ratesim.plan.program import History, Plan, Slot


def tape_layout(slots: Collection[Slot], rows: int, dtype: np.dtype) -> tuple[dict[Slot, int], int]:
    """Each slot's offset, and the bytes of all. Operators may read a panel beyond the last row."""
    offsets, size = {}, 0
    for slot in slots:
        offsets[slot] = size
        size += -(-rows * slot.space.size * slot.dtype(dtype).itemsize // PANEL) * PANEL + PANEL
    return offsets, size


class ScanMemory(Memory):
    """`shape` is the batch, the most steps, and those in a block, which `blocked` slots hold.

    `in_block` is set while the stages before and after the step are bound.
    """

    def __init__(
        self,
        plan: Plan,
        written: Collection[Slot],
        blocked: Collection[Slot],
        tape: Mapping[Slot, int],
        per_trial: Collection[Slot],
        division: Division,
        shape: tuple[int, int, int],
        dtype: np.dtype,
    ) -> None:
        self._batch, self._capacity, self._steps = shape
        self._plan, self._blocked, self._tape, self._per_trial = plan, blocked, tape, per_trial
        self._written = written
        sizes = {slot: slot.space.size for slot in plan.memories}
        sizes |= {h.ring: h.source.space.size * self.length(h) for h in plan.histories}
        self.lasting = {
            s: aligned_zeros((self._batch, n), s.dtype(dtype)) for s, n in sizes.items()
        }
        super().__init__(
            self.lasting, {}, (), division.tile, division.workers, division.is_team, dtype
        )
        self.in_block = False
        self.constants: dict[Slot, list[np.ndarray]] = {}
        self.totals: dict[Slot, list[np.ndarray]] = {}
        self._passing_private: dict[int, Private] = {}

    def __getitem__(self, slot: Slot) -> Rows:
        if slot not in self._rows:
            self._rows[slot] = self._make(slot)
        rows = self._rows[slot]
        return rows if self.has_all_rows(slot) else Rows([array[:1] for array in rows.arrays])

    def has_all_rows(self, slot: Slot) -> bool:
        return not self.in_block or slot in self._written

    def passing_private(self, size: int, number: int) -> Private:
        """Scratch that other operators use too, so that it stays in the cache."""
        known = self._passing_private.get(number)
        if known is None or len(known.arrays[0]) < size:
            self._passing_private[number] = self.private(size, self.dtype)
        return self._passing_private[number]

    def length(self, history: History) -> int:
        """Of a unit's series. An odd number of cache lines spreads the units over the cache."""
        return (history.depth + self._capacity + AHEAD) // 32 * 32 + 48

    def offsets(self, wiring: Wiring, history: History) -> np.ndarray:
        if self.lasting[history.ring].shape[1] >= 2**31:
            raise RatesimError("The delays need a history of over 2**31 values. Pass recompute=.")
        starts = sending_units(wiring).astype(np.int64) * self.length(history)
        return (starts + history.depth - history.lag).astype(np.int32)

    def _make(self, slot: Slot) -> Rows:
        size, dtype = slot.space.size, slot.dtype(self.dtype)
        if slot in self._tape:
            return Series([], row_bytes=size * dtype.itemsize, on_tape=self._tape[slot])
        if slot in self._blocked:
            length = self._steps * self.tile * size + PANEL
            blocks = [aligned_zeros((length,), dtype) for _ in range(self._teams)]
            return Series(blocks, row_bytes=size * dtype.itemsize)
        is_total = slot in self._plan.results
        if not is_total and slot in self._written:
            return self.scratch(size, slot.wide)
        is_own = slot in self._per_trial
        rows = self._batch if is_own else self.tile if size <= LONGEST_FLAT else 1
        count = self._teams if is_total and not is_own else 1
        arrays = [aligned_zeros((rows, size), dtype) for _ in range(count)]
        (self.totals if is_total else self.constants)[slot] = arrays
        return Rows(arrays, whole_batch=is_own)
