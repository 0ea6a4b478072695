"""After which stages a team must meet. It need not if each thread goes on with its own part."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ratesim.backends.cpu.codegen.fusion import Loop, Schedule, Stage
from ratesim.backends.cpu.codegen.rewrites import BlockSum
from ratesim.description.wiring import Convolution
from ratesim.plan.program import At, Delayed, Slot, SynapseSum


class Access(NamedTuple):
    slot: Slot
    writes: bool
    cut: Hashable | None  # how the threads divide the array; None if each may touch all of it


def followed_by_barrier(schedule: Schedule, owners: Mapping[Stage, int]) -> set[Stage]:
    """Each part of a step ends with one. An operator that the team shares has its own."""
    barred = set[Stage]()
    for stages in schedule.parts:
        accesses = [set(_accesses(stage, owners.get(stage))) for stage in stages]
        unfinished = defaultdict[Slot, set[Access]](set)
        for stage, own, following in zip(stages, accesses, [*accesses[1:], None], strict=False):
            for access in own:
                unfinished[access.slot].add(access)
            if not isinstance(stage, Loop) and stage not in owners:
                unfinished.clear()
            elif following is None or any(_clash(unfinished[a.slot], a) for a in following):
                barred.add(stage)
                unfinished.clear()
    return barred


def _clash(earlier: Iterable[Access], later: Access) -> bool:
    return any(
        one.cut is None or one.cut != later.cut for one in earlier if one.writes or later.writes
    )


def _accesses(stage: Stage, owner: int | None) -> Iterator[Access]:
    if owner is not None or not isinstance(stage, Loop) or stage.walk == "scatter":
        cut = None if owner is None else ("thread", owner)
        yield from (Access(slot, False, cut) for slot in stage.reads)
        yield from (Access(slot, True, cut) for slot in stage.writes)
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
