"""Give whole stages to the threads of a team, where there are many that are too short to share."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ratesim.backends.cpu.codegen.barriers import followed_by_barrier
from ratesim.backends.cpu.codegen.fusion import Products, Schedule, Stage
from ratesim.backends.cpu.runtime.memory import Memory
from ratesim.backends.cpu.runtime.primitives import SHARED
from ratesim.backends.cpu.runtime.table import Private
from ratesim.backends.cpu.runtime.threads import nanoseconds
from ratesim.description.wiring import Convolution
from ratesim.plan.program import Slot

_CALL, _LONGEST = 30, 4000  # nanoseconds
_FEWEST = 4  # stages, or the threads' loads would be too uneven
_CACHE_LINE, _MOST_FETCHED = 64, 512  # bytes; the processor itself fetches ahead in longer arrays


class _Deal(NamedTuple):
    owners: dict[Stage, int]
    barred: set[Stage]
    # For a group's first stage and each thread: what it reads and writes that others use too.
    crossing: dict[Stage, list[tuple[set[Slot], set[Slot]]]]


class Dealer:
    """`filters` are the products whose cost does not follow from their wiring."""

    def __init__(self, schedule: Schedule, filters: Collection[Stage]) -> None:
        def is_short(stage: Stage) -> bool:
            return stage not in filters and nanoseconds(stage) < _LONGEST

        groups = (list(filter(is_short, wave)) for wave in schedule.waves)
        self._schedule, self._short = schedule, [g for g in groups if len(g) >= _FEWEST]
        self.unbarred = {stage for group in self._short for stage in group[1:]}
        self._deals: dict[int, _Deal] = {}

    def headers(self, memory: Memory) -> dict[Stage, tuple[Private | int, bool, int]]:
        """Each stage's `FETCH`, `WAITS` and `OWNER`."""
        if not memory.is_team:
            return dict.fromkeys(self._schedule.stages, (0, False, SHARED))
        if memory.workers not in self._deals:
            self._deals[memory.workers] = self._deal(memory.workers)
        owners, barred, crossing = self._deals[memory.workers]
        fetched = {
            stage: Private([_cache_lines(memory, *slots) for slots in threads])
            for stage, threads in crossing.items()
        }
        return {
            stage: (fetched.get(stage, 0), stage in barred, owners.get(stage, SHARED))
            for stage in self._schedule.stages
        }

    def _deal(self, threads: int) -> _Deal:
        """Neighbours stay together, since they tend to serve one population."""
        owners, users = dict[Stage, int](), defaultdict[Slot, set[int]](set)
        groups = list(self._short)
        for wave in self._schedule.waves:  # long ones too, such as the groups of a convolution
            if len(wave) % threads == 0 and _are_like_convolutions(wave) and wave not in groups:
                groups.append(wave)
        for group in groups:
            costs = np.array([_CALL + nanoseconds(stage) for stage in group])
            middles = (np.cumsum(costs) - costs / 2) / costs.sum()
            owners |= {stage: int(at * threads) for stage, at in zip(group, middles, strict=True)}
        for stage, owner in owners.items():
            for slot in stage.reads | stage.writes:
                users[slot].add(owner)
        common = {slot for stage in owners for slot in stage.writes if len(users[slot]) > 1}

        def crossing(group: list[Stage], thread: int) -> tuple[set[Slot], set[Slot]]:
            own = Stage([op for s in group if owners[s] == thread for op in s.operations])
            return own.reads & common, own.writes & common

        lists = {g[0]: [crossing(g, thread) for thread in range(threads)] for g in groups}
        return _Deal(owners, followed_by_barrier(self._schedule, owners), lists)


def _are_like_convolutions(stages: list[Stage]) -> bool:
    kinds = {(s.weight.space.wiring, s.into) if isinstance(s, Products) else (0, 0) for s in stages}
    return len(kinds) == 1 and isinstance(kinds.pop()[0], Convolution)


def _cache_lines(memory: Memory, *sides: set[Slot]) -> np.ndarray:
    """How many to read and to write, and their addresses. All are asked for before any is due."""
    read, written = (
        [
            line
            for row in (memory[slot].arrays[0][0] for slot in slots)
            for start in [row.ctypes.data]
            for line in range(start, start + min(row.nbytes, _MOST_FETCHED), _CACHE_LINE)
        ]
        for slots in sides
    )
    return np.array([len(read), len(written), *read, *written], np.int64)
