"""Triton source for the loop of a straightened plan, or of its adjoint.

A program takes a tile of batch elements through all steps. It holds units as (tile, units), and
synapses as (tile, rows, columns), padded to powers of two. What the registers cannot hold is read
again at each step, in strips. Delays read a past in which each unit's steps are adjacent.
"""

from collections.abc import Callable
from math import prod
from typing import Any

from ratesim.backends.cpu.codegen.expressions import Names, Printer, comment
from ratesim.backends.triton.frames import Argument, DoesNotFit, Frame, extent, padded, pointer
from ratesim.description.wiring import Dense, Sparse
from ratesim.equations.expression import Call, Expression, Number, call
from ratesim.plan import program as ops
from ratesim.plan.program import At, Operation, Plan, Slot, Space

MOST_UNITS = 1024
MOST_PAIRS = 1 << 19  # in all matrices together: one multiprocessor reads them at every step
MOST_ARRAYS = 64  # that a kernel reads and writes. Triton's compiling time grows steeply with them.
HELD = 1 << 12  # values in an array of a program that takes part in any arithmetic
HELD_WEIGHT_BYTES = 1 << 17  # of plain products, which is half the registers
_CACHED_WEIGHT_BYTES = 3 << 16  # more, which the first-level cache keeps. Beyond, cuBLAS is faster.
_WARP = 32  # threads
BLOCK, _MOST_BLOCKS = 1024, 65_535  # the units of one program, and CUDA's limit
WIDE_WARPS = 16  # at most, for a program of more units. With 32, a thread has too few registers.
_NATIVE = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "sin", "sqrt")
_FUNCTIONS = """arccos arcsin arctan arctan2 clip cosh expm1 exprel integer_power log10 log1p
    maximum minimum power reciprocal relu remainder sigmoid sign sinh softplus tan tanh trunc where
    within_turn"""
_OPERATIONS = (
    ops.Assign, ops.Load, ops.Product, ops.SynapseSum, ops.Reduce, ops.Window, ops.Recall,
    ops.Push, ops.Accumulate,
)  # fmt: skip
SIZES = ("batch", "first", "steps", "every", "due")


def _is_divisible(operation: Operation) -> bool:
    """Whether no unit reads another, except through a sum over all."""
    is_plain = type(operation) in (ops.Assign, ops.Load, ops.Reduce, ops.Accumulate)
    has_wiring = any(slot.space.wiring for slot in (operation.target, *operation.reads()))
    return is_plain and not has_wiring and not getattr(operation, "history", None)


class _Printer(Printer):
    def __init__(self, number: Callable[[float], str]) -> None:
        super().__init__()
        self._number = number

    def source(
        self, expression: Expression, leaf: Callable[[Expression], str], outer: int = 0
    ) -> str:
        match expression:
            case Number(value):  # a bare literal would be rounded to float32
                return self._number(value)
            case Call(function, (x,)) if function in _NATIVE:
                return f"tl.{function}({self.source(x, leaf)})"
            case Call("mod", arguments):  # Triton's has the dividend's sign
                expression = Call("remainder", arguments)
            case Call("reciprocal", (divisor, _)):
                expression = call("reciprocal", divisor)
        return super().source(expression, leaf, outer)


class Source:
    """`text` defines `kernel`, which takes `SIZES` and then `arguments`.

    A batch element has `blocks` programs of `width` units. If they have `meetings` in each step,
    they must all run at the same time.
    """

    def __init__(self, plan: Plan, backwards: bool, bits: int, width: int = BLOCK) -> None:
        self._plan, self._bits, self.width, self.meetings = plan, bits, width, 0
        self.arguments: dict[Argument, str] = {}
        self._names, self._printer = Names(set()), _Printer(self._number)
        self._start: list[str] = []
        self._step: list[str] = []
        self._ends: list[str] = []
        self._frames: dict[Any, Frame] = {}
        self._numbers: dict[tuple[str, bool], str] = {}
        self._weights: dict[Argument, tuple[str, int]] = {}  # the held part, and its width
        self._backwards, self._count, self.held_bytes, self.read_bytes = backwards, 0, 0, 0
        self._rings = {history.ring for history in plan.histories}
        self.units = self._check_sizes()
        self.blocks, longest = -(-self.units // width), min(padded(self.units), width)
        self.tile = max(1, _WARP // longest)
        self._threads, self._wide_warps = self.tile * longest, min(WIDE_WARPS, longest // 128)

        states = [slot for slot in plan.carried if slot not in self._rings]
        for slot in states:
            first = self._load(Argument("value", slot), self._frame(slot.space))
            self._start.append(f"{self._name(slot)} = {first}")
        for operation in (*plan.evaluate, *plan.observe):
            self._add(operation)
        row = "k" if backwards else "tl.cast(row, tl.int64)"
        stores = [self._store(Argument("sample", s), self._name(s), row) for s in plan.recorded]
        if stores and not backwards:
            self._start.append("row = due * 0")
            stores += ["row += 1", "due += every"]
            stores = ["if taken == due:", *(f"    {line}" for line in stores)]
        self._step += stores
        for operation in plan.advance:
            self._add(operation)
        if self._rings:  # other threads read what this step wrote
            self._step.append("tl.debug_barrier()")
        self._ends += [self._store(Argument("final", slot), self._name(slot)) for slot in states]
        if unknown := self._printer.functions.difference(_FUNCTIONS.split()):
            raise DoesNotFit(f"Triton has no {min(unknown)}() here")
        if len(self.arguments) > MOST_ARRAYS:
            raise DoesNotFit(f"its steps read and write more than {MOST_ARRAYS} arrays")
        if self.read_bytes > _CACHED_WEIGHT_BYTES and not plan.histories:
            raise DoesNotFit("its weights are too many for one multiprocessor")
        self.warps = min(8, padded(max(self._threads, self.held_bytes // 256) // _WARP))
        self.warps = max(self.warps, self._wide_warps)

        parameters = (f"{a}, {a}_b, {a}_t, {a}_u" for a in self.arguments.values())
        body = [
            f"b = tl.program_id(0).to(tl.int64) * {self.tile} + tl.arange(0, {self.tile})",
            *self._start,
            "for taken in range(steps):",
            f"    k = tl.cast({'steps - 1 - taken' if backwards else 'taken'}, tl.int64)",
            *(f"    {line}" for line in self._step),
            *self._ends,
        ]
        free = (*SIZES, *(f"{a}_{axis}" for a in self.arguments.values() for axis in "btu"))
        imported = sorted({*self._printer.functions, "float64", "largest", "meet"})
        self.text = "\n".join([
            "import triton",
            "import triton.language as tl",
            f"from ratesim.backends.triton.maths import {', '.join(imported)}",
            f"from ratesim.backends.triton.maths import float{bits} as real",
            f"@triton.jit(do_not_specialize={free})",
            f"def kernel({', '.join((*SIZES, *parameters))}):",
            *(f"    {line}" for line in body),
            "",
        ])  # fmt: skip

    def _check_sizes(self) -> int:
        """Return the most units in an array."""
        slots = {slot for op in self._plan.step for slot in (op.target, *op.reads())}
        spaces = {slot.space for slot in slots - self._rings}
        spaces |= {op.over for op in self._plan.step if isinstance(op, ops.SynapseSum)}
        most = _MOST_BLOCKS * BLOCK if all(map(_is_divisible, self._plan.step)) else MOST_UNITS
        longest, pairs = 1, 0
        for space in sorted(spaces, key=lambda space: space.name):
            sizes = extent(space)
            if not space.size:
                raise DoesNotFit(f"'{space.name}' is empty")
            if max(sizes) > most:
                raise DoesNotFit(f"'{space.name}' spans more than {MOST_UNITS:,} units")
            pairs += padded(sizes[0]) * padded(sizes[1]) if space.wiring else 0
            longest = max(longest, *sizes)
        if pairs > MOST_PAIRS:
            raise DoesNotFit(f"its matrices have more than {MOST_PAIRS:,} entries when padded")
        return longest

    def _add(self, operation: Operation) -> None:
        target, kind = operation.target, type(operation)
        if operation.line:
            self._step.append(comment(operation.line))
        match operation if kind in _OPERATIONS else None:  # a subclass may mean something else
            case ops.Assign(_, expression):
                self._set(target, self._value(expression, self._frame(target.space)))
            case ops.Load():
                frame = self._frame(target.space)
                self._set(target, self._load(Argument("series", target), frame, "k"))
            case ops.Product(_, operand, weight, into, "all"):
                self._product(target, operand, weight, into)
            case ops.SynapseSum(_, expression, over, into):
                self._sum(target, expression, over, into)
            case ops.Reduce(_, source, "sum" | "mean" | "max" as function):
                self._reduce(target, source, function)
            case ops.Window(_, source, offset):
                frame = self._frame(target.space)
                unit = f"({frame.place} + {offset})"
                inside = f"({unit} >= 0) & ({unit} < {source.space.size})"
                moved = self._gather(source, f"tl.where({inside}, {unit}, 0)", frame.shape[1])
                self._set(target, f"tl.where({inside}, {moved}, 0.0)")
            case ops.Recall(_, _, history) if len(history.lag) == 1:
                frame = self._frame(target.space)
                self._set(target, self._value(ops.Delayed(history), frame))
            case ops.Push(_, source, history, False):
                frame, row = self._frame(source.space), f"k + {history.depth}"
                value = self._value(source, frame)
                self._step.append(self._store(Argument("past", target), value, row, frame))
            case ops.Accumulate(_, expression, over, history):
                self._accumulate(target, expression, over, history)
            case _:
                raise DoesNotFit(f"Triton has no form for the {kind.__name__} of '{target.name}'")

    def _set(self, target: Slot, value: str) -> None:
        shape, dtype = self._frame(target.space).shape, self._dtype(target.wide)
        self._step.append(f"{self._name(target)} = tl.broadcast_to({value}, {shape}).to({dtype})")

    def _product(self, target: Slot, operand: Slot, weight: Slot, into: ops.Side) -> None:
        """The weights lie in memory as (source, target), and are held as (tile, target, source)."""
        argument, frame = Argument("matrix", (weight, into)), self._frame(target.space)
        name, total, sources = self._argument(argument), self._fresh("sum"), operand.space.size

        def units(corner: str, width: int) -> str:
            return f"({corner} + tl.arange(0, {width}))[None, None, :]"

        def weights(corner: str, width: int) -> str:
            own, source = f"{frame.place}[:, :, None]", units(corner, width)
            offset = f"b[:, None, None] * {name}_b + {own} * {name}_u"
            address = pointer(
                name, f"{offset} + {source} * {target.space.size}", (*frame.shape, width)
            )
            exists = f"({self._mask(frame)})[:, :, None] & ({source} < {sources})"
            return f"tl.load({address}, {exists}, 0.0)"

        def adding(held: str, corner: str, width: int) -> str:
            if width < padded(sources):
                sent = self._gather(operand, f"{corner} + tl.arange(0, {width})[None, :]", width)
            else:
                sent = self._leaf(operand, self._frame(operand.space))
            is_sparse = isinstance(weight.space.wiring, Sparse)
            exists = f"{held} != 0" if is_sparse else f"{units(corner, width)} < {sources}"
            terms = f"tl.where({exists}, {held} * {sent}[:, None, :], 0.0)"
            return f"{total} += tl.sum({terms}, 2).to({total}.dtype)"

        if argument not in self._weights:
            each = self.tile * frame.shape[1] * self._bits // 8
            room = (HELD_WEIGHT_BYTES - self.held_bytes) // each
            width = min(padded(sources), padded(room + 1) // 2)
            held = self._let(frame, weight.name, weights("0", width)) if width else ""
            self._weights[argument] = held, width
            self.held_bytes += width * each
            self.read_bytes += max(0, sources - width) * target.space.size * self._bits // 8
        (held, width), strip = self._weights[argument], min(_WARP, padded(sources))
        self._step.append(f"{total} = tl.zeros({frame.shape}, {self._dtype(target.wide)})")
        self._step += [adding(held, "0", width)] if width else []
        if width < sources:
            strip, read = min(strip, width or strip), self._fresh("strip")
            self._step += [
                f"for corner in range({width}, {sources}, {strip}):",
                f"    {read} = {weights('corner', strip)}",
                f"    {adding(read, 'corner', strip)}",
            ]
        self._set(target, total)

    def _sum(self, target: Slot, term: Expression, over: Space, into: ops.Side) -> None:
        axis, total = 2 if into == "row" else 1, self._fresh("sum")
        shape = self._frame(target.space).shape
        self._step.append(f"{total} = tl.zeros({shape}, {self._dtype(target.wide)})")
        frame = self._strips(over, axis)
        terms = f"tl.broadcast_to({self._value(term, frame)}, {frame.shape})"
        summed = f"tl.sum(tl.where({frame.exists}, {terms}, 0.0), {axis})"
        self._finish(frame, f"{total} += {summed}.to({total}.dtype)")
        self._set(target, total)

    def _reduce(self, target: Slot, source: Slot, function: str) -> None:
        frame = self._frame(source.space)
        neutral = self._number(-float("inf") if function == "max" else 0.0)
        value = f"tl.broadcast_to({self._value(source, frame)}, {frame.shape})"
        value = f"tl.where({frame.exists}, {value}, {neutral})"
        reduce = "largest" if function == "max" else "tl.sum"
        for _ in frame.units:
            value = f"{reduce}({value}, 1)"
        if self.blocks > 1 and source.space.size > 1:
            if not self.meetings:
                self._start.append("met = tl.zeros((), tl.int64)")
            self.meetings, parts = self.meetings + 1, self._fresh("parts")
            names = (self._argument(Argument(role, None)) for role in ("board", "arrived"))
            places = ", ".join(f"{name} + tl.program_id(0) * {name}_b" for name in names)
            # Triton would repeat a load that has fewer entries than threads, in several layouts.
            sizes = f"{self.blocks}, {max(padded(self.blocks), _WARP * self._wide_warps)}"
            self._step += [
                f"{parts} = meet({value}, {neutral}, {places}, met, {sizes})",
                "met += 1",
            ]
            value = f"{reduce}({parts}, 1)"
        divisor = f" / {self._number(source.space.size)}" if function == "mean" else ""
        self._set(target, f"{value}[:, None]{divisor}")

    def _accumulate(
        self, target: Slot, term: Expression, over: Space, history: ops.History | None
    ) -> None:
        frame = self._strips(over, 2) if over.wiring else self._frame(over)
        value = f"tl.broadcast_to({self._value(term, frame)}, {frame.shape})"
        value, total = f"{value}.to({self._dtype(target.wide)})", Argument("total", target)
        if not history and not frame.strip:
            if total not in frame.known:
                frame.known[total] = self._let(frame, "total", self._load(total, frame))
                self._ends.append(self._store(total, frame.known[total], frame=frame))
            return self._step.append(f"{frame.known[total]} += {value}")
        address = self._delayed(history, frame) if history else self._address(total, frame)
        return self._finish(
            frame, f"tl.atomic_add({address}, {value}, {self._mask(frame)}, 'relaxed')"
        )

    def _frame(self, space: Space) -> Frame:
        if space not in self._frames:
            frame = self._new_frame(space, self._start)
            if space.wiring and frame.shape[1] * frame.shape[2] > HELD:
                raise DoesNotFit(f"'{space.name}' changes over {HELD:,} synapses when padded")
            self._frames[space] = frame
            self._threads = max(self._threads, prod(frame.shape) // 16)
        return self._frames[space]

    def _strips(self, space: Space, axis: int) -> Frame:
        """A frame for one operation on synapses, which `_finish` ends."""
        sizes = extent(space)
        if self.tile * padded(sizes[0]) * padded(sizes[1]) <= HELD:
            return self._frame(space)
        self._threads = max(self._threads, HELD // 16)
        return self._new_frame(space, [], axis)

    def _finish(self, frame: Frame, line: str) -> None:
        if frame.strip is None:
            return self._step.append(line)
        size, width = extent(frame.space)[frame.strip - 1], frame.shape[frame.strip]
        self._step.append(f"for corner in range(0, {size}, {width}):")
        return self._step.extend(f"    {own}" for own in (*frame.lines, line))

    def _new_frame(self, space: Space, lines: list[str], strip: int | None = None) -> Frame:
        sizes = extent(space)
        shape = [self.tile, *(min(padded(size), self.width) for size in sizes)]
        if strip:
            shape[strip] = min(shape[strip], HELD // shape[3 - strip])
        frame = Frame(space, tuple(shape), lines, f"b[:{', None' * len(sizes)}]", strip=strip)
        for axis in range(1, len(shape)):
            spread = ", ".join(":" if n == axis else "None" for n in range(len(shape)))
            units = f"{'corner + ' * (axis == strip)}tl.arange(0, {shape[axis]})[{spread}]"
            units += f" + tl.program_id(1) * {self.width}" * (self.blocks > 1 and space.size > 1)
            frame.units.append(self._let(frame, "unit", units))
        inside = " & ".join(f"({u} < {n})" for u, n in zip(frame.units, sizes, strict=True))
        frame.exists = self._let(frame, "exists", inside)
        order = slice(None, None, -1 if strip else 1)
        place = f" * {sizes[order][-1]} + ".join(frame.units[order])
        frame.place = self._let(frame, "place", place)
        if isinstance(space.wiring, Sparse):
            places = Argument("places", space.wiring)
            frame.place = self._let(frame, "place", self._listed(places, frame, -1))
            frame.exists = self._let(frame, "exists", f"{frame.place} >= 0")
        return frame

    def _value(self, expression: Expression, frame: Frame) -> str:
        return self._printer.source(expression, lambda leaf: self._leaf(leaf, frame))

    def _leaf(self, leaf: Expression, frame: Frame) -> str:
        node, wide = (leaf.leaf, True) if isinstance(leaf, ops.Exact) else (leaf, False)
        match node:
            case Slot() if node.space.wiring is None and frame.space.wiring:
                return f"{self._leaf(node, self._frame(node.space))}[:, :, None]"
            case Slot() if node in self._plan.varying:
                if node.space.wiring and node.space.wiring is not frame.space.wiring:
                    raise DoesNotFit(f"'{node.name}' is read outside its own synapses")
                return self._name(node)
            case Slot():
                own = frame if node.space.size > 1 else self._frame(ops.SCALAR)
                if node not in own.known:
                    value = self._load(Argument("value", node), own)
                    own.known[node] = self._let(own, node.name, value)
                return own.known[node] + "[:, :, None]" * (len(own.shape) < len(frame.shape))
            case At(slot, side):
                axis, whole = 1 if side == "row" else 2, self._frame(slot.space)
                value = self._leaf(slot, whole)
                if axis == frame.strip and slot.space.size > 1:
                    width = frame.shape[axis]
                    value = self._gather(slot, f"corner + tl.arange(0, {width})[None, :]", width)
                return value + ("[:, :, None]" if side == "row" else "[:, None, :]")
            case ops.Delayed(history):
                address = self._delayed(history, frame)
                # Atomic sums pass the first-level cache by.
                is_summed = self._backwards and history.ring in self._plan.varying
                return f"tl.load({address}, {self._mask(frame)}, 0.0, volatile={is_summed})"
            case ops.Time(fraction):
                above, below = (self._number(x, True) for x in self._plan.clock.ratio)
                steps = f"(first + k).to(tl.float64) + {self._number(fraction, True)}"
                return f"(({steps}) * {above} / {below}).to({self._dtype(wide)})"
            case Number(value):
                return self._number(value, wide)
            case ops.StepSize():
                return self._number(self._plan.clock.dt, wide)
        raise DoesNotFit(f"Triton has no form for {type(node).__name__}")

    def _gather(self, slot: Slot, units: str, width: int) -> str:
        frame = self._frame(slot.space)
        whole = f"tl.broadcast_to({self._leaf(slot, frame)}, {frame.shape})"
        return f"tl.gather({whole}, tl.broadcast_to({units}, {(self.tile, width)}), 1)"

    def _delayed(self, history: ops.History, frame: Frame) -> str:
        """The address of what was sent a lag ago. The past begins a ring's depth before step 0."""
        past = self._argument(Argument("past", history.ring))
        if history not in frame.known:
            lag = str(history.lag[0])
            if len(history.lag) > 1:
                lag = self._listed(Argument("lags", history), frame, 0)
            offset = f"{history.depth} - {lag} + {frame.units[-1]} * {past}_u"
            frame.known[history] = self._let(frame, "offset", offset)
        return pointer(
            past, f"{frame.element} * {past}_b + k + {frame.known[history]}", frame.shape
        )

    def _address(self, argument: Argument, frame: Frame, time: str = "0") -> str:
        if frame.strip and (type(frame.space.wiring) is Dense or argument.role == "places"):
            argument = argument._replace(by_column=True)
        name = self._argument(argument)
        row = f"{frame.element} * {name}_b + ({time}) * {name}_t"
        return pointer(name, f"{row} + {frame.place} * {name}_u", frame.shape)

    def _mask(self, frame: Frame) -> str:
        return f"({frame.element} < batch) & {frame.exists}"

    def _load(self, argument: Argument, frame: Frame, time: str = "0") -> str:
        return f"tl.load({self._address(argument, frame, time)}, {self._mask(frame)}, 0.0)"

    def _listed(self, table: Argument, frame: Frame, otherwise: int) -> str:
        return f"tl.load({self._address(table, frame)}, {self._mask(frame)}, {otherwise})"

    def _store(
        self, argument: Argument, value: str, time: str = "0", frame: Frame | None = None
    ) -> str:
        frame = frame or self._frame(argument.of.space)
        address = self._address(argument, frame, time)
        # All programs have a lone value, and one that starts late must not add to a stored total.
        is_lone = self.blocks > 1 and frame.space.size == 1
        first = f" & ({frame.place} + tl.program_id(1) == 0)" * is_lone
        return f"tl.store({address}, {value}, {self._mask(frame)}{first})"

    def _argument(self, argument: Argument) -> str:
        return self.arguments.setdefault(argument, f"{argument.role}{len(self.arguments)}")

    def _number(self, value: float, wide: bool = False) -> str:
        if (key := (repr(float(value)), wide)) not in self._numbers:
            self._numbers[key] = name = self._fresh("number")
            self._start.append(f"{name} = tl.full((), float({key[0]!r}), {self._dtype(wide)})")
        return self._numbers[key]

    def _let(self, frame: Frame, wish: str, value: str) -> str:
        frame.lines.append(f"{(name := self._fresh(wish))} = {value}")
        return name

    def _fresh(self, wish: str) -> str:
        self._count += 1
        return self._names.of(self._count, f"c {wish}")

    def _name(self, slot: Slot) -> str:
        return self._names.of(slot, f"v {slot.name}")

    def _dtype(self, wide: bool) -> str:
        return f"tl.float{64 if wide else self._bits}"
