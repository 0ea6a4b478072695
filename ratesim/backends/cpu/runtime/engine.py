"""Bind a plan's compiled time loop to one run's arrays."""

from functools import cached_property
from typing import Any

import numpy as np

from ratesim.backends import available_threads
from ratesim.backends.buffers import allocate
from ratesim.backends.cpu.codegen.fusion import Pair, Products, Schedule, Stage
from ratesim.backends.cpu.codegen.rewrites import as_scalars, with_scalars
from ratesim.backends.cpu.codegen.source import LISTED, Kernel, write_kernel
from ratesim.backends.cpu.operators import copies, draws
from ratesim.backends.cpu.operators.delays import ring_offsets
from ratesim.backends.cpu.operators.products import Filter, ProductBuilder, as_filter
from ratesim.backends.cpu.operators.uniform import Uniform
from ratesim.backends.cpu.runtime import primitives
from ratesim.backends.cpu.runtime.cache import callable_at, compile_source
from ratesim.backends.cpu.runtime.dealing import Dealer
from ratesim.backends.cpu.runtime.entries import loop_entries, plain_call
from ratesim.backends.cpu.runtime.memory import Memory, weights_of
from ratesim.backends.cpu.runtime.primitives import COUNT, ELEMENTS, FIRST, MODE
from ratesim.backends.cpu.runtime.shortcuts import FEWEST_TERMS, SetupArrays, product_function
from ratesim.backends.cpu.runtime.table import AddressTable, Invocation, Rows, aligned_zeros
from ratesim.backends.cpu.runtime.threads import YIELD_ADDRESS, crowding, divide, run_together
from ratesim.backends.interpreter import Interpreter
from ratesim.backends.protocol import Advance, Chunk, Mode, Shortcuts, Values
from ratesim.description.wiring import Dense, Wiring
from ratesim.plan import program as ops
from ratesim.plan.passes.products import with_products
from ratesim.plan.program import Plan, Slot

_WORTH_THREADS = 300_000  # nanoseconds of work in a chunk
_NO_ROWS = Rows([np.zeros((1, 1), np.int64)])


class CompiledEngine:
    works_in_place = True

    def __init__(self, plan: Plan, values: Values, batch: int, dtype: np.dtype) -> None:
        self._plan, self._dtype, self._batch = plan, dtype, batch
        self._kernel, self._constants = kernel_and_constants(plan, values, dtype)
        self._main = callable_at(compile_source(self._kernel.source).address)
        self._lasting = {
            slot: aligned_zeros((batch, slot.space.size), slot.dtype(dtype))
            for slot in (*plan.carried, *plan.varying.intersection(plan.results))
        }
        self.write({slot: values[slot] for slot in plan.carried if slot in values})
        self._prepared: dict[Any, Any] = {}
        self._filters: dict[Any, Filter | Uniform] = {
            stage: found
            for stage in self._kernel.positions
            if isinstance(stage, Products)
            and (found := as_filter(stage, weights_of(stage.weight, self._constants), dtype))
        }
        self._bind()

    def shortcuts(self) -> Shortcuts:
        return self._shortcuts

    @cached_property
    def _shortcuts(self) -> Shortcuts:
        """Just for the plan's own slots. Those of a pass may mean something else to the caller."""
        own, found = {*self._plan.values, *(op.target for op in self._plan.setup)}, dict[Any, Any]()
        for stage in self._kernel.positions:
            if not isinstance(stage, Products) or stage.history or stage.weight not in own:
                continue
            space = stage.weight.space
            is_small = isinstance(space.wiring, Dense) and space.size < FEWEST_TERMS
            if "all" in stage.targets and not is_small:
                alone = stage.members[0] if isinstance(stage, Pair) else stage
                weights, tile = {stage.weight: self._constants[stage.weight]}, self._division.tile
                memory = Memory({}, weights, (), tile, 1, False, self._dtype)
                builder = ProductBuilder(memory, alone, self._prepared, self._filters.get(stage))
                found[stage.weight, stage.into] = product_function(builder)
        return found

    def read(self, slot: Slot) -> np.ndarray:
        if slot in self._lasting:
            return self._lasting[slot]
        return self._constants[slot].astype(self._dtype, copy=False)

    def release(self, slot: Slot) -> np.ndarray:
        if slot in self._lasting:
            return self._lasting[slot]
        copy = allocate(self._constants[slot].shape, self._dtype)
        copy[...] = self._constants[slot]
        return copy

    def write(self, values: Values) -> None:
        for slot, array in self._plan.with_twins(values).items():
            self._lasting[slot][...] = array

    def keep(self, rows: np.ndarray) -> None:
        """`rows` ascend, so each kept row can move up in place."""
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        for slot, array in self._lasting.items():
            if slot.space.size > 1000:
                for new, old in moves if slot in self._plan.carried else ():
                    array[new] = array[old]
            else:
                array[: len(rows)] = array[rows]
            self._lasting[slot] = array[: len(rows)]
        self._constants = {s: v[rows] if len(v) > 1 else v for s, v in self._constants.items()}
        self._batch = len(rows)
        self._bind()

    def prepare(self, chunk: Chunk) -> Advance:
        for slot, position in self._loads.items():
            if slot in chunk.keys:
                self._table.put(position, 0, Rows([chunk.keys[slot][:, None]], True))
                continue
            feed = chunk.feeds[slot]
            rows = (
                _NO_ROWS if feed.rows is None else Rows([feed.rows.astype(np.int64)[:, None]], True)
            )
            self._table.put(
                position, feed.data, rows, feed.samples.astype(np.int64), *feed.data.shape[1:]
            )
        for slot, position in self._stores.items():
            if slot in chunk.out:
                self._table.put(position, Rows([chunk.out[slot]], whole_batch=True))
        division, table_for = self._division, self._table.frozen()
        firsts = range(0, self._batch, division.tile)
        is_simple = len(firsts) <= division.workers
        most_alone = _WORTH_THREADS / (division.nanoseconds * self._batch) if is_simple else -1
        run, tables = _new_run(chunk), [table_for(0, first) for first in firsts if is_simple]
        main, entries, address = self._main, run.data, run.ctypes.data
        tiles = [
            (table.ctypes.data, min(division.tile, self._batch - first))
            for table, first in zip(tables, firsts, strict=False)
        ]

        def advance(first: int, count: int, mode: int, kept: Any = tables) -> None:  # alive with it
            if count > most_alone:
                self._share_out(chunk, table_for, first, count, mode)
                return
            entries[FIRST], entries[COUNT], entries[MODE] = first, count, mode
            for table, elements in tiles:
                entries[ELEMENTS] = elements
                main(table, address)

        return advance

    def _share_out(self, chunk: Chunk, table_for: Any, step: int, count: int, mode: int) -> None:
        division, stop = self._division, step + count
        work = division.nanoseconds * self._batch
        is_small = work * count <= _WORTH_THREADS
        while step < stop:
            alone, count = is_small or (division.is_team and crowding.is_crowded), stop - step
            if division.is_team and not is_small and count > 2 * crowding.trusted / work:
                count = max(1, int(crowding.trusted * (4 if alone else 1) / work))
            own_mode = mode if step + count >= stop else Mode.PLAIN
            count = min(count, stop - step)
            self._run(chunk, table_for, 1 if alone else division.workers, (step, count, own_mode))
            step += count

    def _run(self, chunk: Chunk, table_for: Any, workers: int, call: tuple[int, int, int]) -> None:
        division = self._division
        team = workers if division.is_team else 1
        barrier = aligned_zeros((8,), np.int64)
        firsts = range(0, self._batch, division.tile)
        # A team's members all go through the tiles. Other workers take whichever is next.
        queue, aborted = iter(firsts), list[bool]()

        def work_on_tiles(worker: int) -> None:
            run = _new_run(chunk)
            run[[primitives.THREAD, primitives.THREADS]] = worker % team, team
            run[[FIRST, COUNT, MODE]] = call
            run[[primitives.BARRIER, primitives.YIELD]] = barrier.ctypes.data, YIELD_ADDRESS
            for first in firsts if division.is_team else queue:
                if aborted:
                    return
                run[ELEMENTS] = min(division.tile, self._batch - first)
                table = table_for(worker, first)
                self._main(table.ctypes.data, run.ctypes.data)

        def abort() -> None:
            aborted.append(True)
            barrier[0] = 1 << 62  # opens every barrier

        with crowding.watching(team):
            run_together(work_on_tiles, workers, abort)

    def _bind(self) -> None:
        kernel = self._kernel
        costs = {stage: (found.cost, found.is_direct) for stage, found in self._filters.items()}
        sizes = self._batch, self._dtype.itemsize, available_threads()
        if (key := (Dealer, kernel, *costs)) not in self._plan.compiled:
            self._plan.compiled[key] = Dealer(kernel.schedule, costs)
        dealer: Dealer = self._plan.compiled[key]
        self._division = division = divide(kernel.schedule, *sizes, costs, dealer.unbarred)
        # Where one thread takes the steps, all draw ahead of it.
        self.draws_noise = division.workers > 1 and division.nanoseconds * self._batch > 1000
        operations = (op for stage in kernel.positions for op in stage.operations)
        repeated = {op.operand for op in operations if isinstance(op, ops.Product)}
        repeated.update(*(s.arrays for s in kernel.loops.values() if s.loop.walk == "batch"))
        self._memory = memory = Memory(
            self._lasting, self._constants, repeated, division.tile,
            division.workers, division.is_team, self._dtype,
        )  # fmt: skip
        self._table = table = AddressTable(kernel.size, division.workers, self._dtype)
        self._loads: dict[Slot, int] = {}
        headers = dealer.headers(memory)
        clock = np.array([self._plan.clock.dt, *self._plan.clock.ratio])
        for stage, position in kernel.positions.items():
            memory.is_dealt = headers[stage][-1] != primitives.SHARED
            table.append(*headers[stage], kernel.kinds[stage])
            if stage in kernel.loops:
                entries = loop_entries(kernel.loops[stage], memory, clock, self._ring_offsets)
                table.put(position, table.append(*entries))
                continue
            starts = table.put_calls(position, self._calls(stage))
            if isinstance(load := stage.operations[0], ops.Load):
                self._loads[load.target] = starts[0]
        start = table.size
        self._stores = {
            slot: table.append(_NO_ROWS, memory[slot], slot.space.size)
            for slot in self._plan.sampled
        }
        table.put(LISTED, start, table.size)

    def _calls(self, stage: Stage) -> list[Invocation]:
        memory, operation = self._memory, stage.operations[0]
        if isinstance(stage, Products):
            return ProductBuilder(memory, stage, self._prepared, self._filters.get(stage)).calls()
        target, size = memory[operation.target], operation.target.space.size
        match operation:
            case ops.Load(slot):
                arguments = [0, _NO_ROWS, 0, 0, 0, target, size]
                for noise in self._plan.noises if self.draws_noise else ():
                    if noise.slot == slot:
                        scratch = (memory.private(n, np.int64) for n in (draws.SCRATCH, 16))
                        arguments += [noise.uniform, *scratch, self._dtype.itemsize]
                        return [Invocation(draws.draw_or_load, arguments)]
                return [Invocation(copies.load, arguments)]
            case ops.Recall(_, source, history):
                places = size, history.depth, 0, 0, 0, 0, size, history.depth - int(history.lag[0])
            case ops.Push(_, source, history):
                places = source.space.size, history.depth, 0, source.space.size, 0, 0, 0, 0
            case _:
                return [plain_call(operation, memory)]
        dtype = source.dtype(self._dtype)
        return [Invocation(copies.copy, [target, memory[source], *places], dtype=dtype)]

    def _ring_offsets(self, wiring: Wiring, history: ops.History) -> np.ndarray:
        if history not in self._prepared:
            self._prepared[history] = ring_offsets(wiring, history)
        return self._prepared[history]


def _new_run(chunk: Chunk) -> np.ndarray:
    run = aligned_zeros((primitives.RUN_SIZE,), np.int64)
    run[primitives.THREADS] = 1
    run[primitives.EVERY], run[primitives.ORIGIN] = chunk.every, chunk.steps.start
    return run


def kernel_and_constants(
    plan: Plan, values: Values, dtype: np.dtype
) -> tuple[Kernel[Schedule], dict[Slot, np.ndarray]]:
    """The constants are those among the given values, and those that follow from them."""
    arrays, constants = SetupArrays(dtype), plan.with_twins(values)

    def set_up(operations: ops.Operations) -> None:
        read = {slot for op in operations for slot in op.reads() if slot in constants}
        machine = Interpreter(plan, {s: arrays.convert(constants[s], s.wide) for s in read}, arrays)
        with arrays.simulating():
            machine.run(operations)
        constants.update(machine.values)

    def scalars_for(swept: bool) -> dict[Slot, Slot]:
        scalars = as_scalars({s: v for s, v in constants.items() if s not in plan.varying}, swept)
        constants.update({scalar: constants[slot] for slot, scalar in scalars.items()})
        return scalars

    set_up(done := plan.setup)
    swept = scalars_for(swept=True)
    per_trial = frozenset(s for s, v in constants.items() if len(v) > 1 and s not in plan.varying)
    if (form := (dtype, per_trial, *swept)) not in plan.compiled:
        resolution = float(np.finfo(dtype).eps)
        plan.compiled[form] = with_products(with_scalars(plan, swept), per_trial, resolution)
    plan = plan.compiled[form]
    set_up(plan.setup[len(done) :])
    if (key := (dtype, *(scalars := scalars_for(swept=False)))) not in plan.compiled:
        plan.compiled[key] = write_kernel(with_scalars(plan, scalars), dtype)
    return plan.compiled[key], {s: v for s, v in constants.items() if s not in plan.varying}
