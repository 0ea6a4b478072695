"""Run a straightened plan, or its adjoint, over a stretch of steps. Training is made of these.

A scan is bound once for a batch and a number of steps. A call then only copies values in and out.
"""

import threading
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import chain

import numpy as np

from ratesim.backends import available_threads
from ratesim.backends.cpu.codegen.fusion import Products, Schedule, Stage, Store, scan_schedule
from ratesim.backends.cpu.codegen.source import LISTED, write_scan
from ratesim.backends.cpu.operators import draws, scans, series
from ratesim.backends.cpu.operators.convolution_plans import fourier_geometry
from ratesim.backends.cpu.operators.learned import Total, WeightOperators
from ratesim.backends.cpu.runtime import openmp, primitives
from ratesim.backends.cpu.runtime.cache import callable_at, compile_source, operator_address
from ratesim.backends.cpu.runtime.entries import loop_entries, plain_call
from ratesim.backends.cpu.runtime.primitives import COUNT, FIRST, PASSED, SHARED, TAPE, THREADS
from ratesim.backends.cpu.runtime.scan_memory import ScanMemory, tape_layout
from ratesim.backends.cpu.runtime.table import AddressTable, Invocation, aligned_zeros
from ratesim.backends.cpu.runtime.threads import (
    YIELD_ADDRESS,
    Division,
    crowding,
    divide,
    run_together,
)
from ratesim.backends.protocol import Values
from ratesim.description.wiring import Convolution
from ratesim.plan import program as ops
from ratesim.plan.passes.lift import lifted
from ratesim.plan.program import Plan, Slot

_BLOCK_ROWS, _BLOCK_BYTES = 256, 8 << 20  # at most, in one block of steps; the bytes for one array
_WORTH_THREADS = 100_000  # nanoseconds of work in a call


@dataclass(frozen=True)
class Extent:
    """What a scan and its adjoint must agree on, to find the same rows on the tape."""

    batch: int
    capacity: int  # steps
    division: Division


class Scan:
    """`plan` records its `outputs`, and it records or loads the `tape`."""

    def __init__(
        self,
        plan: Plan,
        outputs: Collection[Slot],
        tape: Collection[Slot],
        per_trial: Collection[Slot],
        dtype: np.dtype,
        backwards: bool = False,
    ) -> None:
        self.plan, self.tape, self.per_trial = plan, tape, per_trial
        self.dtype, self.backwards = dtype, backwards
        parts = lifted(plan, per_trial, lambda op: isinstance(op, ops.Product | ops.Outer))
        self.kernel = write_scan(scan_schedule(parts, outputs, tape), dtype)
        # Each binding holds its own copies of the weights.
        self.bound = lru_cache(8 if plan.work < 1 << 20 else 2)(partial(BoundScan, self))

    def divide(self, batch: int, threads: int) -> Division:
        stages, costs = self.kernel.schedule.step, dict[Stage, tuple[float, bool]]()
        for stage in stages:
            if isinstance(stage, Products) and isinstance(
                w := stage.weight.space.wiring, Convolution
            ):
                geometry = fourier_geometry(w, stage.into, self.dtype, True)
                costs |= {stage: (geometry.cost, False)} if geometry else {}
        sizes = batch, self.dtype.itemsize, min(threads, available_threads())
        return divide(Schedule(stages, [], [], []), *sizes, costs, ())


class BoundScan:
    def __init__(self, scan: Scan, extent: Extent) -> None:
        self._scan, self._extent = scan, extent
        self.lock = threading.Lock()  # from `run` until its results are read
        plan, division, parts = scan.plan, extent.division, scan.kernel.schedule
        offsets, self.tape_bytes = tape_layout(
            scan.tape, extent.batch * extent.capacity, scan.dtype
        )
        written = {slot for stage in parts.stages for slot in stage.writes}.union(plan.carried)
        blocked = {s for stage in parts.before + parts.after for s in stage.reads | stage.writes}
        blocked = (blocked & written).difference(plan.results)
        widest = max((slot.space.size for slot in blocked), default=1) * scan.dtype.itemsize
        rows = min(_BLOCK_ROWS, _BLOCK_BYTES // max(1, widest))
        self._block_steps = max(1, min(extent.capacity, rows // division.tile))
        tape = {parts.copies.get(slot, slot): offset for slot, offset in offsets.items()}
        shape = extent.batch, extent.capacity, self._block_steps
        self._memory = ScanMemory(
            plan, written, blocked, tape, scan.per_trial, division, shape, scan.dtype
        )
        self._weights = WeightOperators(self._memory)
        self._clock = np.array([plan.clock.dt, *plan.clock.ratio, 0])
        self._ports: dict[Slot, np.ndarray] = {}
        self._keys: dict[Slot, np.ndarray] = {}
        self._untaken: dict[Slot, Total] = {}  # after an interruption
        self._filled: dict[Slot, np.ndarray] = {}
        self._table = self._bind()
        self._address = operator_address(scans.drive, np.dtype("f4"))
        self._drive = callable_at(self._address)
        self._share_out()

    def run(self, values: Values, arrays: Values, span: range, tape: np.ndarray) -> None:
        """`arrays` has a (batch or 1, steps, size or 1) array for each load and for the `stored`
        of each output, and for noise each trial's key.

        A carried slot without a value starts at zero. A constant that is the same object as in
        the last call is taken to be unchanged.
        """
        memory, self._span = self._memory, span
        for slot, (array,) in memory.constants.items():
            array[...] = values[slot]
        for slot, fills in self._weights.fills.items():
            if (value := values[slot]) is not self._filled.get(slot):
                self._filled[slot], weights = value, np.ascontiguousarray(value[0], memory.dtype)
                if weights.size != slot.space.size:
                    weights = np.broadcast_to(weights, slot.space.size).copy()
                for fill in fills:
                    fill(weights)
        for slot in self._scan.plan.memories:
            memory.lasting[slot][...] = values.get(slot, 0)
        for history in self._scan.plan.histories:
            self._write_past(history, values)
        for total in chain(*memory.totals.values(), *(t.arrays for t in self._untaken.values())):
            total.fill(0)
        self._untaken = dict(self._weights.totals)
        for slot, keys in self._keys.items():
            keys[...] = arrays[slot]
        for slot, port in self._ports.items():
            (batch, _, size), strides = arrays[slot].shape, arrays[slot].strides
            across = strides[2] // arrays[slot].itemsize if size > 1 else 0
            port[:] = arrays[slot].ctypes.data, strides[0] * (batch > 1), strides[1], across
        self._clock[3] = self._runs[:, FIRST] = span.start
        self._runs[:, COUNT], self._runs[:, TAPE] = len(span), tape.ctypes.data
        self._take_steps(len(span))

    def carried(self, slot: Slot) -> np.ndarray:
        """A copy of its value at the far end of the steps."""
        for history in self._scan.plan.histories:
            if history.ring == slot:
                past, rows = self._past(history, at_start=self._scan.backwards)
                return past[:, np.argsort(rows)].reshape(len(past), -1)
        return self._memory.lasting[slot].copy()

    def series(self, ring: Slot) -> np.ndarray:
        """A copy of a history over the whole call, which `run` takes in place of a ring."""
        return self._memory.lasting[ring][:, None].copy()

    def total(self, slot: Slot) -> np.ndarray:
        """(batch, size) for a constant that differs between trials, and (1, size) for another."""
        if slot in self._weights.totals:
            gradient = self._untaken[slot].take()[None]
            del self._untaken[slot]
            return gradient
        teams = self._memory.totals[slot]
        if slot in self._scan.per_trial:
            return teams[0].copy()
        return reduce(np.add, teams).sum(0, keepdims=True)

    def _past(self, history: ops.History, at_start: bool) -> tuple[np.ndarray, np.ndarray]:
        """The values that a ring would hold, oldest first, and the row that each has there."""
        whole, done = self._memory.lasting[history.ring], 0 if at_start else len(self._span)
        by_unit = whole.reshape(len(whole), history.source.space.size, -1)
        rows = (self._span.start + done + np.arange(history.depth)) % history.depth
        return by_unit[:, :, done : done + history.depth].swapaxes(1, 2), rows

    def _write_past(self, history: ops.History, values: Values) -> None:
        given, whole = values.get(history.ring), self._memory.lasting[history.ring]
        if given is not None and given.ndim == 3:
            whole[...] = given[:, 0]
            return
        whole.fill(0)
        if given is not None:
            past, rows = self._past(history, at_start=not self._scan.backwards)
            past[...] = given.reshape(len(given), history.depth, -1)[:, rows]

    def _take_steps(self, count: int) -> None:
        division, drive = self._extent.division, self._drive
        alone = division.nanoseconds * self._extent.batch * count <= _WORTH_THREADS
        aborted = list[bool]()

        def work(worker: int) -> None:
            passed = 0
            for run, addresses in self._tiles[worker]:
                if not aborted:
                    run[PASSED] = passed
                    drive(*addresses)
                    passed = run[PASSED]

        def abort() -> None:
            aborted.append(True)
            self._barrier[0] = 1 << 62  # opens every barrier

        alone = alone or (division.is_team and crowding.is_crowded)
        workers = 1 if alone else division.workers
        if division.is_team:
            self._barrier[0], self._runs[:, THREADS] = 0, workers
        if workers == 1:
            for worker in range(1 if division.is_team else division.workers):
                work(worker)
            return
        with crowding.watching(workers) if division.is_team else nullcontext():
            if pool := openmp.pool():
                pool(self._jobs, workers)
            else:
                run_together(work, workers, abort)

    def _share_out(self) -> None:
        """Each tile has its worker for good, so that gradients are always summed in one order."""
        batch, division = self._extent.batch, self._extent.division
        firsts, workers = range(0, batch, division.tile), range(division.workers)
        jobs = [
            (worker, first)
            for worker in workers
            for first in (firsts if division.is_team else firsts[worker :: division.workers])
        ]
        self._barrier, table_for = aligned_zeros((8,), np.int64), self._table.frozen()
        self._runs = aligned_zeros((len(jobs), primitives.RUN_SIZE), np.int64)
        self._tables = [table_for(*job) for job in jobs]
        self._tiles: list[list] = [[] for _ in workers]
        for (worker, first), run, table in zip(jobs, self._runs, self._tables, strict=True):
            run[[primitives.THREAD, THREADS]] = worker * division.is_team, 1
            run[[primitives.BARRIER, primitives.YIELD]] = self._barrier.ctypes.data, YIELD_ADDRESS
            run[[primitives.ELEMENT, primitives.TILE]] = first, min(division.tile, batch - first)
            run[primitives.BLOCK_STEPS] = self._block_steps
            run[[primitives.CAPACITY, primitives.BACKWARDS]] = (
                self._extent.capacity,
                self._scan.backwards,
            )
            self._tiles[worker].append((run, (table.ctypes.data, run.ctypes.data)))
        listed = [n for w, tiles in enumerate(self._tiles) for _, at in tiles for n in (w, *at)]
        self._jobs = np.array([0, 0, self._address, division.is_team, 5 + len(listed), *listed])

    def _bind(self) -> AddressTable:
        kernel, memory, parts = self._scan.kernel, self._memory, self._scan.kernel.schedule
        table = AddressTable(kernel.size, memory.workers, memory.dtype)
        for memory.in_block, stages in ((False, parts.step), (True, parts.before + parts.after)):
            step_end = table.size
            for stage in stages:
                table.append(0, stage in kernel.loops, SHARED, kernel.kinds[stage])
                if source := kernel.loops.get(stage):
                    entries = loop_entries(source, memory, self._clock, memory.offsets)
                    table.put(kernel.positions[stage], table.append(*entries))
                else:
                    table.put_calls(kernel.positions[stage], self._calls(stage))
        start = table.append(0, compile_source(kernel.source).address) + 2
        table.put(start - 2, table.append_series(below=step_end))
        table.put(LISTED, start, table.size)
        return table

    def _calls(self, stage: Stage) -> list[Invocation]:
        memory, operation = self._memory, stage.operations[0]
        rows = memory.tile * (self._block_steps if memory.in_block else 1)
        match operation:
            case ops.Load(target) if self._scan.backwards and target in self._scan.tape:
                return []
            case ops.Load(target):
                drawn = [
                    self._draw(noise) for noise in self._scan.plan.noises if noise.slot == target
                ]
                return drawn or [self._transfer(target, target)]
            case Store(target, source):
                return [self._transfer(source, target)]
            case ops.Product():
                return [self._weights.product(operation, rows)]
            case ops.Outer():
                return [self._weights.outer(operation, rows)]
            case ops.Spread():
                return [self._weights.spread(operation)]
            case ops.Recall(target, _, history):
                return [self._exchange(history, target, series.READ, history.lag[0])]
            case ops.Push(_, source, history):
                return [self._exchange(history, source, series.WRITE, 0)]
            case ops.Accumulate(_, Slot() as source, _, ops.History() as history):
                return [self._exchange(history, source, series.ADD, history.lag[0])]
        return [plain_call(operation, memory)]

    def _transfer(self, slot: Slot, key: Slot) -> Invocation:
        port = self._ports[key] = np.zeros(4, np.int64)
        return Invocation(scans.transfer, [self._memory[slot], slot.space.size, port, key != slot])

    def _draw(self, noise: ops.Noise) -> Invocation:
        keys = self._keys[noise.slot] = np.zeros(self._extent.batch, np.uint64)
        scratch = (self._memory.private(size, np.int64) for size in (draws.SCRATCH, 16))
        block = self._memory[noise.slot], noise.slot.space.size
        return Invocation(draws.draw_block, [*block, keys, noise.uniform, *scratch])

    def _exchange(self, history: ops.History, slot: Slot, action: int, lag: int) -> Invocation:
        memory = self._memory
        places = slot.space.size, memory.length(history), history.depth - lag, action
        arguments = [memory[history.ring], memory[slot], *places]
        return Invocation(series.exchange, arguments, dtype=slot.dtype(memory.dtype))
