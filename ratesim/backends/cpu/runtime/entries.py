"""The entries of the table for a stage, where a run and a scan have the same."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ratesim.backends.cpu.codegen.loops import LoopSource
from ratesim.backends.cpu.codegen.rewrites import BLOCK, Total
from ratesim.backends.cpu.operators import copies, moves, picks
from ratesim.backends.cpu.runtime.memory import LONGEST_FLAT, Memory
from ratesim.backends.cpu.runtime.table import Invocation
from ratesim.description.wiring import Dense, Sparse, Wiring
from ratesim.plan.program import Gather, History, Operation, Picking, Picks, Reduce, Window

_moves = WeakKeyDictionary[Picks, list[Any]]()


def plain_call(operation: Operation, memory: Memory) -> Invocation:
    target, size = memory[operation.target], operation.target.space.size
    match operation:
        case Total(_, source, function, count):
            divisor = count if function == "mean" else 1
            return Invocation(copies.total, [target, memory[source], source.space.size, divisor])
        case Reduce(_, source):
            return Invocation(copies.largest, [target, memory[source], source.space.size])
        case Window(_, source, offset):
            places = min(size, source.space.size), 1, max(0, -offset), 0, 0, max(0, offset), 0, 0
            dtype = source.dtype(memory.dtype)
            return Invocation(copies.copy, [target, memory[source], *places], dtype=dtype)
        case Gather(_, source, chosen) if chosen.places.shape[1] == 1:
            if chosen not in _moves:
                empty = np.flatnonzero(chosen.places < 0).astype(np.int64)
                _moves[chosen] = [moves.picked(chosen.places), len(empty), empty]
            arguments = [target, memory[source], *_moves[chosen]]
            return Invocation(picks.gather_singly, arguments, dtype=source.dtype(memory.dtype))
        case Picking(_, source, _, by):
            is_gather, index = isinstance(operation, Gather), operation.picks.places
            rows, picked = (operation.target, source)[:: 1 if is_gather else -1]
            arrays = memory[rows], memory[picked], memory[by or picked]
            sizes = rows.space.size, picked.space.size, index.shape[1]
            operator = picks.gather if is_gather else picks.scatter
            arguments = [*arrays, *sizes, index, by is not None, picks.squares_across(index)]
            return Invocation(operator, arguments, dtype=source.dtype(memory.dtype))
    raise NotImplementedError(operation)


def loop_entries(
    source: LoopSource,
    memory: Memory,
    clock: np.ndarray,
    offsets: Callable[[Wiring, History], np.ndarray],
) -> list[Any]:
    """As `run_loop` reads them."""
    loop, wiring, size = source.loop, source.loop.space.wiring, source.loop.space.size
    arrays = [clock, *(memory[slot] for slot in source.arrays)]
    if source.kind == "Blocks":
        terms = [memory.private(BLOCK, memory.dtype) for _ in source.term_buffers]
        return [False, -(-size // BLOCK), False, *arrays, size, *terms]
    if source.kind == "Flat":
        is_flat = size <= LONGEST_FLAT and not source.has_scalars and not wiring
        return [is_flat and all(map(memory.has_all_rows, source.arrays)), size, False, *arrays]
    assert wiring is not None
    entries: list[Any] = [False, wiring.rows, loop.walk == "scatter", *arrays]
    for history in source.histories:
        entries += [offsets(wiring, history), history.source.space.size, history.ring.space.size]
    longest = int(np.diff(wiring.row_starts).max())
    if isinstance(wiring, Dense):
        entries.append(wiring.columns)
    elif isinstance(wiring, Sparse):
        entries += [np.ascontiguousarray(wiring.row_starts, np.int64), wiring.column_of]
    else:
        geometry = (
            *wiring.source,
            *wiring.shape[2:],
            *wiring.target[1:],
            *wiring.stride,
            *wiring.padding,
        )
        lists = memory.private(longest, np.int64), memory.private(longest, np.int32)
        entries += [np.array(geometry, np.int64), *lists]
    entries += [memory.private(longest, memory.dtype) for _ in source.term_buffers]
    return entries + [wiring.columns] * (loop.walk == "scatter")
