"""Choose a scan's operators for weights. Their values change from call to call, so the choice
rests on the wiring alone, and each call lays them out again in the same memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from ratesim.backends.cpu.operators import dense, matrices, series, sparse
from ratesim.backends.cpu.operators.convolution_plans import convolution_call
from ratesim.backends.cpu.operators.delays import AHEAD
from ratesim.backends.cpu.operators.vectors import PANEL, REGISTER
from ratesim.backends.cpu.runtime.scan_memory import ScanMemory
from ratesim.backends.cpu.runtime.table import Invocation, Private, aligned_zeros
from ratesim.backends.synapse_views import sending_units
from ratesim.description.wiring import Convolution, Dense, Sparse, Wiring
from ratesim.plan.program import DelayedProduct, History, Outer, Product, Side, Slot, Spread

_FEWEST_SHARED = 1 << 16  # weights for whose copies threads pay
_MOST_PICKED = 1 << 13  # weights that NumPy lays out sooner than a compiled call begins


@dataclass(frozen=True)
class Total:
    """Where each team gathers a gradient. `take` gives it in the weights' order, and clears it."""

    arrays: Sequence[np.ndarray]
    take: Callable[[], np.ndarray]


@dataclass
class WeightOperators:
    memory: ScanMemory
    fills: dict[Slot, list[Callable[[np.ndarray], Any]]] = field(default_factory=dict)
    totals: dict[Slot, Total] = field(default_factory=dict)
    _made: dict[Any, Any] = field(default_factory=dict)

    def product(self, op: Product, rows: int) -> Invocation:
        """For about that many `rows` at a time."""
        memory, wiring = self.memory, _wiring(op.weight)
        ends = memory[op.operand], memory[op.target]
        if isinstance(op, DelayedProduct) and op.reads_the_past:
            return self._delayed(series.product, ends, op.weight, op.history)
        if isinstance(wiring, Convolution):
            operator, arguments = self._convolution(op, wiring)
            return Invocation(operator, [*ends, False, *arguments])
        history = op.history if isinstance(op, DelayedProduct) else None
        sizes = op.operand.space.size, op.target.space.size
        if _is_full(wiring, history):
            registers = dense.best_registers(rows, sizes[1], memory.dtype)
            panels = self._once(self._panels, op.weight, op.into, registers)
            return Invocation(dense.PRODUCTS[registers], [*ends, *sizes[::-1], panels])
        lists = self._once(self._lists, op.weight, op.into, history)
        if rows < 3:
            arguments = [*ends, *[0] * 4, sizes[1], 1, 0, *lists, 0]
            return Invocation(matrices.sparse_product, arguments)
        scratch = (memory.private(sparse.GROUP * n, memory.dtype) for n in (sizes[0], 1))
        return Invocation(sparse.product, [*ends, *sizes, *lists, *scratch])

    def spread(self, op: Spread) -> Invocation:
        ends = self.memory[op.target], self.memory[op.operand]
        return self._delayed(series.spread, ends, op.weight, op.history)

    def outer(self, op: Outer, rows: int) -> Invocation:
        """For at most that many `rows` at a time."""
        memory, wiring = self.memory, _wiring(op.target)
        if isinstance(wiring, Convolution):
            return self._kernel_outer(op, wiring)
        if _is_full(wiring, op.history):
            return self._dense_outer(op, wiring, rows)
        listed, columns = _listed(wiring, op.history), sending_units(wiring)
        if op.history and op.reads_the_past:
            listed, columns = np.flatnonzero(op.history.lag), memory.offsets(wiring, op.history)

        def flat(gathered: np.ndarray) -> np.ndarray:
            whole = np.zeros(wiring.size, gathered.dtype)
            whole[listed] = gathered
            return whole

        total = self._total(op, len(listed), flat if op.history else np.ravel)
        ends, lists = (memory[op.operand], memory[op.rows]), _by_rows(wiring, listed, columns)
        if op.reads_the_past:
            ahead = memory.scratch(wiring.rows * AHEAD)
            return Invocation(series.outer, [*ends, ahead, wiring.rows, *lists, total])
        sizes, width = (wiring.columns, wiring.rows), sparse.OUTER_BYTES // memory.dtype.itemsize
        scratch = (memory.passing_private(n * width, side) for side, n in enumerate(sizes))
        return Invocation(sparse.outer, [*ends, *sizes, *lists, total, *scratch])

    def _once(self, make: Callable[..., Any], *arguments: Any) -> Any:
        if (key := (make.__name__, *arguments)) not in self._made:
            self._made[key] = make(*arguments)
        return self._made[key]

    def _on_fill(self, weight: Slot, fill: Callable[[np.ndarray], Any]) -> None:
        self.fills.setdefault(weight, []).append(fill)

    def _picked(self, weight: Slot, listed: np.ndarray) -> np.ndarray:
        picked = aligned_zeros(listed.shape, self.memory.dtype)
        self._on_fill(weight, lambda weights: weights.take(listed, out=picked, mode="clip"))
        return picked

    def _total(
        self, op: Outer, size: int, flat: Callable[[np.ndarray], np.ndarray], shape: Any = None
    ) -> Private:
        """`flat` takes the sum as a matrix of `shape`, which leaves out the padding of its rows."""
        if op.target not in self.totals:
            arrays, (rows, columns, stride) = (
                self.memory.shared_scratch(size).arrays,
                shape or (1, size, 0),
            )
            threads = self.memory.workers if size > _FEWEST_SHARED else 1
            take = dense.collector(arrays, (rows, columns), stride, threads)
            self.totals[op.target] = Total(arrays, lambda: flat(take()))
        return Private(self.totals[op.target].arrays)

    def _panels(self, weight: Slot, into: Side, registers: int) -> np.ndarray:
        wiring, dtype = _wiring(weight), self.memory.dtype
        width = registers * REGISTER // dtype.itemsize
        size, depth = wiring.shape if into == "row" else wiring.shape[::-1]
        panels = aligned_zeros((-(-size // width), depth, width), dtype)
        if isinstance(wiring, Sparse):
            target, source = (wiring.row_of, wiring.column_of)[:: 1 if into == "row" else -1]
            places = (target.astype(np.intp) // width * depth + source) * width + target % width
            self._on_fill(weight, lambda weights: panels.put(places, weights, mode="clip"))
        elif wiring.size <= _MOST_PICKED:  # the padding's sums are dropped, so any weight will do
            target = np.minimum(np.arange(panels.size // depth), size - 1).reshape(-1, 1, width)
            source = np.arange(depth)[:, None]
            places = target * depth + source if into == "row" else source * size + target
            return self._picked(weight, places)
        else:
            threads = self.memory.workers if wiring.size > _FEWEST_SHARED else 1
            self._on_fill(weight, dense.packer(panels, size, into == "row", threads))
        return panels

    def _lists(self, weight: Slot, into: Side, history: History | None) -> list[np.ndarray]:
        wiring = _wiring(weight)
        listed, columns = _listed(wiring, history), sending_units(wiring)
        if into == "row":
            return [*_by_rows(wiring, listed, columns), self._picked(weight, listed)]
        listed = listed[np.argsort(columns[listed], kind="stable")]
        starts = np.searchsorted(columns[listed], np.arange(wiring.columns + 1)).astype(np.int64)
        rows = wiring.at_rows(np.arange(wiring.rows, dtype=np.int32))
        return [starts, rows[listed], self._picked(weight, listed)]

    def _delayed(self, operator: Any, ends: Any, weight: Slot, history: History) -> Invocation:
        wiring, lag = _wiring(weight), history.lag
        arguments = [*ends, self.memory.scratch(wiring.rows * AHEAD), wiring.rows]
        for listed in map(np.flatnonzero, (lag >= AHEAD, (lag > 0) & (lag < AHEAD))):
            arguments += _by_rows(wiring, listed, self.memory.offsets(wiring, history))
            arguments.append(self._picked(weight, listed))
        return Invocation(operator, arguments)

    def _convolution(self, op: Product, wiring: Convolution) -> tuple[Any, list[Any]]:
        kernel = np.zeros(wiring.shape, self.memory.dtype)
        self._on_fill(op.weight, lambda weights: np.copyto(kernel.reshape(-1), weights))

        def keep(form: str, make: Callable[[], Any]) -> Any:
            kept = make()

            def fill(weights: np.ndarray) -> None:
                for old, new in zip(_numbers(kept), _numbers(make()), strict=True):
                    old[...] = new

            self._on_fill(op.weight, fill)
            return kept

        return convolution_call(wiring, kernel, op.into, self.memory, True, keep, is_fixed=False)

    def _dense_outer(self, op: Outer, wiring: Dense | Sparse, rows: int) -> Invocation:
        memory, width = self.memory, PANEL // self.memory.dtype.itemsize

        def padded(left: int, right: int) -> tuple[int, int]:
            return -(-left // dense.HEIGHT) * dense.HEIGHT, -(-right // width) * width

        is_turned = wiring.rows > 2 * wiring.columns  # the right side is the cheaper to pack
        left, right = (op.operand, op.rows) if is_turned else (op.rows, op.operand)
        sizes = left.space.size, right.space.size

        def flat(matrix: np.ndarray) -> np.ndarray:
            return wiring.flatten(matrix.T if is_turned else matrix)

        total = self._total(op, prod(padded(*sizes)), flat, (*sizes, padded(*sizes)[1]))
        lengths = padded(*sizes)[0] * rows + 8, width * rows
        scratch = (memory.passing_private(n, side) for side, n in enumerate(lengths))
        return Invocation(dense.outer, [memory[left], memory[right], *sizes, total, *scratch])

    def _kernel_outer(self, op: Outer, wiring: Convolution) -> Invocation:
        memory, width = self.memory, PANEL // self.memory.dtype.itemsize
        (channels, height, across), (top, left) = wiring.source, wiring.padding
        padded = np.arange(channels * (height + 2 * top) * (across + 2 * left), dtype=np.int32)
        maps = padded.reshape(channels, height + 2 * top, -1)
        corners = maps[0, :: wiring.stride[0], :: wiring.stride[1]]
        offsets = maps[:, : wiring.shape[2], : wiring.shape[3]].ravel()
        places = (
            maps[:, top : top + height, left : left + across].ravel(),
            corners[: wiring.target[1], : wiring.target[2]].ravel(),
            np.pad(offsets, (0, -len(offsets) % width)),
        )
        atoms, area, entries = wiring.shape[0], len(places[1]), len(places[2])
        total = self._total(op, atoms * entries, np.ravel, (atoms, len(offsets), entries))
        scratch = memory.private(padded.size, memory.dtype), memory.passing_private(area * width, 0)
        sizes = atoms, area, entries, wiring.columns
        ends = memory[op.rows], memory[op.operand]
        return Invocation(dense.kernel_outer, [*ends, *sizes, total, *scratch, *places])


def _wiring(weight: Slot) -> Wiring:
    assert weight.space.wiring is not None
    return weight.space.wiring


def _is_full(wiring: Wiring, history: History | None) -> bool:
    return history is None and (not isinstance(wiring, Sparse) or wiring.is_crowded)


def _listed(wiring: Wiring, history: History | None) -> np.ndarray:
    """Beside a history, a product of the present values has the synapses without a lag."""
    return np.arange(wiring.size) if history is None else np.flatnonzero(history.lag == 0)


def _by_rows(wiring: Wiring, listed: np.ndarray, places: np.ndarray) -> list[np.ndarray]:
    starts = np.searchsorted(listed, wiring.row_starts).astype(np.int64)
    return [starts, places[listed].astype(np.int32)]


def _numbers(nested: Any) -> list[np.ndarray]:
    if isinstance(nested, tuple | list):
        return [array for part in nested for array in _numbers(part)]
    return [nested] if isinstance(nested, np.ndarray) and nested.dtype.kind == "f" else []
