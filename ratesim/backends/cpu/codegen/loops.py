"""The source of one fused loop."""

from ratesim.backends.cpu.codegen.expressions import Names, Printer, comment, literal
from ratesim.backends.cpu.codegen.fusion import Loop
from ratesim.backends.cpu.codegen.rewrites import BLOCK
from ratesim.backends.cpu.codegen.unrolling import Entry, Unrolled
from ratesim.description.wiring import Dense, Sparse
from ratesim.equations.expression import Expression, Number
from ratesim.plan.program import (
    SCALAR,
    Accumulate,
    At,
    Delayed,
    Exact,
    History,
    Slot,
    StepSize,
    SynapseSum,
    Time,
)

# For each way to loop: its arguments, the lines that begin a row, and those that begin a synapse.
_WALKS: dict[str, tuple[list[str], list[str], list[str]]] = {
    "Flat": ([], [], []),
    "Blocks": (
        ["size: int64"],
        [f"start, count = row * {BLOCK}, min({BLOCK}, size - row * {BLOCK})"],
        ["k = start + n"],
    ),
    "Dense": (
        ["columns: int64"],
        ["start, count = row * columns, columns"],
        ["k, column = start + n, n"],
    ),
    "Sparse": (
        ["row_starts: CPointer(int64)", "column_of: CPointer(int32)"],
        ["start, count = row_starts[row], row_starts[row + 1] - row_starts[row]"],
        ["k, column = start + n, column_of[start + n]"],
    ),
    "Convolution": (
        ["geometry: CPointer(int64)", "entry_of: CPointer(int64)", "column_of: CPointer(int32)"],
        ["count = list_synapses(geometry, row, entry_of, column_of)"],
        ["k, column = entry_of[n], column_of[n]"],
    ),
}


class LoopSource:
    """A function of (first, last, step, then `parameters`) for one batch element or a flat tile.

    With `in_series`, a history is no ring, but each unit's series over the whole call.
    """

    def __init__(self, loop: Loop, names: Names, printer: Printer, in_series: bool) -> None:
        self.loop, self._names, self._printer, self._in_series = loop, names, printer, in_series
        self.arrays: dict[Slot, str] = {}
        self.has_scalars = False  # values of a whole batch element
        self._prologue: dict[str, str] = {}
        self.histories: dict[History, str] = {}
        sums = [op for op in loop.operations if isinstance(op, SynapseSum)]
        self.sums = [op for op in sums if op.into == "row"]
        self._column_sums = [op for op in sums if op.into == "column"]
        wiring = loop.space.wiring
        kind = (
            "Dense"
            if isinstance(wiring, Dense)
            else "Sparse"
            if isinstance(wiring, Sparse)
            else "Convolution"
        )
        if loop.walk in ("flat", "batch"):
            kind = "Blocks" if self.sums else "Flat"
        self.kind, self.walk_arguments = kind, _WALKS[kind][0]
        statements = self._statements()
        self.body = [f"{name} = {value}" for name, value in self._prologue.items()]
        if kind == "Flat":
            self.body += ["for k in range(first, last):", *_indented(statements)]
        else:
            self.body += self._over_synapses(statements, *_WALKS[kind][1:])

    @property
    def term_buffers(self) -> list[str]:
        return [f"terms_{n}" for n in range(len(self.sums))]

    @property
    def parameters(self) -> list[str]:
        rings = [
            f"{name}_{part}"
            for name in self.histories.values()
            for part in ("offsets: CPointer(int32)", "width: int64", "size: int64")
        ]
        buffers = [f"{name}: CPointer(real)" for name in self.term_buffers]
        sizes = ["targets: int64"] if self.loop.walk == "scatter" else []
        fixed = [*rings, *self.walk_arguments, *buffers, *sizes]
        arrays = [name + ": float64" * slot.wide for slot, name in self.arrays.items()]
        return ["clock: CPointer(float64)", *arrays, *fixed]

    def _statements(self) -> list[str]:
        lines, last_comment = [], ""
        for operation in self.loop.operations:
            assert operation.operand is not None
            if operation.line and operation.line != last_comment:
                lines.append(comment(last_comment := operation.line))
            if isinstance(operation, Unrolled):
                lines += self._unrolled(operation)
                continue
            value, target = self._printer.source(operation.operand, self._leaf), operation.target
            if isinstance(operation, Accumulate):
                place = self._leaf(Delayed(operation.history)) if operation.history else None
                lines.append(f"{place or self._array(target) + '[k]'} += {value}")
            elif isinstance(operation, SynapseSum) and operation.into == "row":
                lines.append(f"terms_{self.sums.index(operation)}[n] = {value}")
            elif isinstance(operation, SynapseSum):
                lines.append(f"{self._array(target)}[column] += {value}")
            elif target in self.loop.temporary:
                lines.append(f"{self._names.of(target, target.name)} = {value}")
            else:
                lines.append(f"{self._array(target)}[k] = {value}")
        return lines

    def _unrolled(self, operation: Unrolled) -> list[str]:
        values = operation.operand.arguments
        sources = [self._printer.source(value, self._leaf) for value in values]
        places = [self._leaf(Entry(operation.target, "row", n)) for n in range(len(values))]
        return [f"{place} = {source}" for place, source in zip(places, sources, strict=True)]

    def _over_synapses(
        self, statements: list[str], row: list[str], synapse: list[str]
    ) -> list[str]:
        targets = [self._array(operation.target) for operation in self.sums]
        inner = [*row, "for n in range(count):", *_indented([*synapse, *statements])]
        inner += [f"{t}[row] = add_up(terms_{n}, count, real(0))" for n, t in enumerate(targets)]
        lines = []
        for operation in self._column_sums:
            lines += [
                "for column in range(targets):",
                f"    {self._array(operation.target)}[column] = 0",
            ]
        return [*lines, "for row in range(first, last):", *_indented(inner)]

    def _array(self, slot: Slot) -> str:
        return self.arrays.setdefault(slot, self._names.of(slot, slot.name))

    def _leaf(self, leaf: Expression) -> str:
        if isinstance(leaf, Entry):
            slot, index = leaf.slot, leaf.index
            if slot in self.loop.temporary:
                return self._names.of(leaf, f"{slot.name} {index}")
            row = "" if leaf.is_shared else f"{slot.space.size} * k + "
            return f"{self._array(slot)}[{row}{index}]"
        if isinstance(leaf, At):
            return f"{self._array(leaf.slot)}[{leaf.side}]"
        if isinstance(leaf, Delayed):
            name = self.histories.setdefault(leaf.history, self._array(leaf.history.ring))
            if self._in_series:
                self._prologue[f"{name}_now"] = "step - int64(clock[3])"
                return f"{name}[{name}_now + {name}_offsets[k]]"
            self._prologue[f"{name}_now"] = f"step * {name}_width % {name}_size"
            return f"{name}[in_ring({name}_now + {name}_offsets[k], {name}_size)]"
        node, kind = (leaf.leaf, "float64") if isinstance(leaf, Exact) else (leaf, "real")
        if isinstance(node, Number):
            return f"{kind}({literal(node)})"
        if isinstance(node, Time):
            name = self._names.of(leaf, "time")
            self._prologue[name] = f"{kind}((step + {node.fraction!r}) * clock[1] / clock[2])"
            return name
        if isinstance(node, StepSize):
            name = "dt" if node is leaf else self._names.of(leaf, "exact dt")
            self._prologue[name] = f"{kind}(clock[0])"
            return name
        assert isinstance(leaf, Slot)
        if leaf in self.loop.temporary:
            return self._names.of(leaf, leaf.name)
        if leaf.space is SCALAR and self.loop.space is not SCALAR:
            self.has_scalars = True
            return f"{self._array(leaf)}[0]"
        return f"{self._array(leaf)}[k]"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
