"""How many threads a run gets, how they share its work, and how they are started."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from ratesim.backends.cpu.codegen.fusion import Loop, Pair, Products, Schedule, Stage
from ratesim.backends.cpu.operators.sparse import GROUP
from ratesim.description.wiring import Convolution, Dense

_BARRIER_NANOSECONDS = 1000  # with the cache lines that change hands at one
_TRANSFORM_BARRIERS = 50  # all of its values change hands several times
_PASSING = 0.003  # barriers, for going past a stage that another thread takes
_L1_BYTES = 32 << 10
_TILE_BYTES = 32 << 20
_FIRST_TRIAL, _LONGEST_TRIAL, _FIRST_PAUSE = 8e6, 1e8, 0.02  # nanoseconds, and seconds

if sys.platform == "win32":
    YIELD_ADDRESS = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
else:
    YIELD_ADDRESS = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


@dataclass(frozen=True)
class Division:
    """Either each worker takes tiles of the batch, or all share each element as a team."""

    tile: int
    workers: int
    is_team: bool
    nanoseconds: float  # a rough cost of one step of one element


def nanoseconds(stage: Stage) -> float:
    """A rough cost for one element."""
    if isinstance(stage, Products):
        wiring = stage.weight.space.wiring
        assert wiring is not None
        if isinstance(wiring, Convolution):
            return 0.02 * wiring.rows * wiring.size / wiring.shape[0] + wiring.rows + wiring.columns
        if stage.history:
            return 0.2 * wiring.size if stage.operand == stage.history.ring else wiring.rows
        return (
            wiring.size
            * (0.08 if isinstance(wiring, Dense) else 0.4)
            * (1 + isinstance(stage, Pair))
        )
    space = stage.space if isinstance(stage, Loop) else stage.operations[0].target.space
    if isinstance(stage, Loop) and isinstance(space.wiring, Convolution):
        return space.wiring.rows * space.size / space.wiring.shape[0]
    return 0.5 * space.size if isinstance(stage, Loop) else 0.1 * min(space.size, 10**4)


def divide(
    schedule: Schedule,
    batch: int,
    itemsize: int,
    threads: int,
    filters: Mapping[Stage, tuple[float, bool]],
    unbarred: Collection[Stage],
) -> Division:
    """`filters` has the multiply-adds of the products that go as one, and whether it is direct.

    In a team, the `unbarred` stages would go to one thread each, with no barrier before them.
    """
    stages = schedule.evaluate + schedule.advance
    costs = (0.02 * filters[s][0] if s in filters else nanoseconds(s) for s in stages)
    cost = sum(costs) + 5 * len(stages) + 1
    barriers = sum(_PASSING if stage in unbarred else 1 for stage in stages) + 1
    barriers += sum(2 if is_direct else _TRANSFORM_BARRIERS for _, is_direct in filters.values())
    team = min(threads, int(cost / (_BARRIER_NANOSECONDS * barriers)))
    products = [s.weight for s in schedule.stages if isinstance(s, Products) and not s.history]
    transformed = {stage.weight for stage in filters if isinstance(stage, Products)}
    element_bytes = max(1, itemsize * sum(s.space.size for s in schedule.slots - set(products)))
    is_dense = any(isinstance(weight.space.wiring, Dense) for weight in products)
    if team >= 2 * batch:
        return Division(1, team, True, cost)

    tile = _L1_BYTES // element_bytes
    # A matrix is read once for each tile, so a large one calls for large tiles.
    kept = set(products) - transformed
    matrices = [w.space.size for w in kept if not isinstance(w.space.wiring, Convolution)]
    if sum(matrices) * itemsize > max(_L1_BYTES, element_bytes) // 2:
        tile = max(tile, min(256 if is_dense else GROUP, _TILE_BYTES // element_bytes))
    workers = min(threads, batch)
    tiles = -(-batch // (workers * max(1, tile))) * workers
    return Division(-(-batch // tiles), workers, False, cost)


class Crowding:
    """Notices when other programs hold the cores. A team that takes turns is slower than one.

    So a team is tried on `trusted` nanoseconds of work at a time, and on more while it does well.
    """

    def __init__(self) -> None:
        self.trusted, self._alone_until, self._pause = _FIRST_TRIAL, 0.0, _FIRST_PAUSE

    @property
    def is_crowded(self) -> bool:
        return time.perf_counter() < self._alone_until

    @contextmanager
    def watching(self, team: int) -> Iterator[None]:
        wall, processor = time.perf_counter(), time.process_time()
        yield
        now = time.perf_counter()
        if team == 1 or now - wall < 0.002:
            return
        if time.process_time() - processor < 0.65 * team * (now - wall):
            self._alone_until = now + max(self._pause, min(4 * (now - wall), 1.0))
            self.trusted, self._pause = _FIRST_TRIAL, min(2 * self._pause, 4.0)
        else:
            self.trusted = min(2 * self.trusted, _LONGEST_TRIAL)
            self._pause = max(_FIRST_PAUSE, self._pause / 4)


crowding = Crowding()  # what one run finds holds for the next


def run_together(work: Callable[[int], None], workers: int, abort: Callable[[], None]) -> None:
    """Run work(0) here and the others on threads. No thread outlives the call, even on Ctrl-C."""
    errors: list[BaseException] = []

    def guarded(worker: int) -> None:
        try:
            work(worker)
        except BaseException as error:
            errors.append(error)
            abort()

    threads = [threading.Thread(target=guarded, args=(n,)) for n in range(1, workers)]
    try:
        for thread in threads:
            thread.start()
        work(0)
        for thread in threads:
            thread.join()
    except BaseException:
        abort()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        raise
    if errors:
        raise errors[0]
