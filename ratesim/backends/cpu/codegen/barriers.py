"""After which loops a team must meet. It need not if each thread goes on with its own part."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ratesim.backends.cpu.codegen.fusion import Loop, Schedule, Stage
from ratesim.backends.cpu.codegen.rewrites import BlockSum
from ratesim.description.wiring import Convolution
from ratesim.plan.program import At, Delayed, Slot, SynapseSum


class Access(NamedTuple):
    slot: Slot
    writes: bool
    cut: Hashable | None  # how the threads divide the array; None if each may touch all of it


def loops_without_barrier(schedule: Schedule) -> set[Stage]:
    """Operators always end with a barrier, and so does each part of a step."""
    free = set[Stage]()
    for stages in (schedule.evaluate, schedule.observe, schedule.close, schedule.advance):
        accesses, unfinished = [set(_accesses(stage)) for stage in stages], set[Access]()
        for stage, own, following in zip(stages, accesses, accesses[1:], strict=False):
            unfinished |= own
            if isinstance(stage, Loop) and not _clash(unfinished, following):
                free.add(stage)
            else:
                unfinished = set()
    return free


def _clash(earlier: set[Access], later: set[Access]) -> bool:
    return any(
        one.slot == other.slot and (one.cut is None or one.cut != other.cut)
        for one in earlier
        for other in later
        if one.writes or other.writes
    )


def _accesses(stage: Stage) -> Iterator[Access]:
    if not isinstance(stage, Loop) or stage.walk == "scatter":
        yield from (Access(slot, False, None) for slot in stage.reads)
        yield from (Access(slot, True, None) for slot in stage.writes)
        return
    space, wiring = stage.space, stage.space.wiring
    rows: Hashable | None = None
    entries: Hashable | None = space.size
    if stage.walk == "rows" and wiring:
        # A kernel's entries serve every row.
        rows, entries = wiring.rows, None if isinstance(wiring, Convolution) else wiring
    elif any(isinstance(operation, BlockSum) for operation in stage.operations):
        entries = "blocks", space.size
    for operation in stage.operations:
        yield Access(operation.target, True, rows if isinstance(operation, SynapseSum) else entries)
        for leaf in operation.leaves:
            if isinstance(leaf, Slot):
                yield Access(leaf, False, entries if leaf.space.size == space.size else None)
            elif isinstance(leaf, At):
                yield Access(leaf.slot, False, rows if leaf.side == "row" else None)
            elif isinstance(leaf, Delayed):
                yield Access(leaf.history.ring, False, None)
