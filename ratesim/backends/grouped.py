"""One batch on several engines, whose plans differ but carry and record the same slots."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ratesim.backends.protocol import Advance, Chunk, Engine, Feed, Mode, Shortcuts, Values
from ratesim.plan.program import Plan, Slot


def rows_of(values: Values, rows: np.ndarray) -> dict[Slot, np.ndarray]:
    return {slot: array[rows] if len(array) > 1 else array for slot, array in values.items()}


class GroupedEngine:
    """Each group is an engine and the batch elements that it runs. `plan` stands for all."""

    works_in_place = draws_noise = False

    def __init__(self, plan: Plan, groups: Sequence[tuple[Engine, np.ndarray]]) -> None:
        self._plan, self._groups = plan, list(groups)

    def prepare(self, chunk: Chunk) -> Advance:
        parts = []
        for engine, rows in self._groups:
            feeds = {slot: _feed_for(feed, rows) for slot, feed in chunk.feeds.items()}
            out = {s: np.empty((len(rows), *a.shape[1:]), a.dtype) for s, a in chunk.out.items()}
            parts.append((engine.prepare(replace(chunk, feeds=feeds, out=out)), rows, out))

        def advance(first: int, count: int, mode: int) -> None:
            taken = chunk.samples(first, 0 if mode == Mode.LOOK else count)
            for own, rows, out in parts:
                own(first, count, mode)
                for slot, array in out.items():
                    chunk.out[slot][rows, taken] = array[:, taken]

        return advance

    def read(self, slot: Slot) -> np.ndarray:
        parts = [engine.read(slot) for engine, _ in self._groups]
        is_common = slot not in self._plan.varying and len(parts[0]) == 1
        if is_common and all(np.array_equal(part, parts[0]) for part in parts[1:]):
            return parts[0]
        batch, size = sum(len(rows) for _, rows in self._groups), max(p.shape[1] for p in parts)
        whole = np.empty((batch, size), parts[0].dtype)
        for (_, rows), part in zip(self._groups, parts, strict=True):
            whole[rows] = part
        return whole

    def shortcuts(self) -> Shortcuts:
        return {}  # each engine's would hold for its own plan only

    def release(self, slot: Slot) -> np.ndarray:
        return np.array(self.read(slot))

    def write(self, values: Values) -> None:
        for engine, rows in self._groups:
            engine.write(rows_of(values, rows))

    def keep(self, rows: np.ndarray) -> None:
        left = []
        for engine, own in self._groups:
            if len(kept := np.flatnonzero(np.isin(own, rows))):
                if len(kept) < len(own):
                    engine.keep(kept)
                left.append((engine, np.searchsorted(rows, own[kept])))
        self._groups = left


def _feed_for(feed: Feed, rows: np.ndarray) -> Feed:
    if feed.rows is None:
        return feed if len(feed.data) == 1 else replace(feed, rows=rows)
    return replace(feed, rows=feed.rows[rows])
