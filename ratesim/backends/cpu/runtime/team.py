"""How compiled code runs the stages of a step, and how the threads of a team share them.

Every stage of every model needs these, so they are written as LLVM instructions. Compiling them
from Python would double the time that a new model takes.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ratesim.backends.cpu.operators.vectors import emit_prefetch
from ratesim.backends.cpu.runtime.primitives import (
    ALWAYS,
    BARRIER,
    ELEMENTS,
    FETCH,
    HAS_NEGATIVE,
    IF_OBSERVED,
    MEMBER,
    MEMBERS,
    OBSERVED,
    OWNER,
    PASSED,
    SHARED,
    STEP,
    THREAD,
    THREADS,
    WAITS,
    YIELD,
)

_WORD = ir.IntType(64)
_TABLE = _WORD.as_pointer()
_SPINS = 4000  # before giving way to the others, who may be waiting for this core


def _place(builder: Any, table: Any, position: int) -> Any:
    return builder.gep(table, [_WORD(position)])


def _entry(builder: Any, table: Any, position: int) -> Any:
    return builder.load(_place(builder, table, position))


def _led_to(builder: Any, table: Any, position: Any) -> Any:
    return builder.gep(table, [builder.load(builder.gep(table, [position]))])


def _call_address(builder: Any, address: Any, *tables: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_TABLE] * len(tables))
    builder.call(builder.inttoptr(address, kind.as_pointer()), tables)


def _call_shared(builder: Any, write: Callable[..., None], *tables: Any) -> None:
    """Call a function whose body `write` makes, once for each module."""
    name = f"ratesim{write.__name__}"
    if name not in builder.module.globals:
        kind = ir.FunctionType(ir.VoidType(), [_TABLE] * len(tables))
        function = ir.Function(builder.module, kind, name)
        function.linkage = "internal"
        if write is not _run_calls:  # the others serve a team, for which a call costs nothing
            function.attributes.add("noinline")
        write(ir.IRBuilder(function.append_basic_block()), *function.args)
    builder.call(builder.module.globals[name], tables)


def _barrier(builder: Any, run: Any) -> None:
    counter = builder.inttoptr(_entry(builder, run, BARRIER), _TABLE)
    goal = builder.add(_entry(builder, run, PASSED), _entry(builder, run, THREADS))
    builder.store(goal, _place(builder, run, PASSED))
    builder.atomic_rmw("add", counter, _WORD(1), "acq_rel")
    start, spin = builder.block, builder.append_basic_block()
    builder.branch(spin)
    builder.position_at_end(spin)
    spins = builder.phi(_WORD)
    with builder.if_then(
        builder.icmp_signed(">=", builder.load_atomic(counter, "acquire", 8), goal)
    ):
        builder.ret_void()
    with builder.if_then(builder.icmp_signed(">", spins, _WORD(_SPINS))):
        _call_address(builder, _entry(builder, run, YIELD))
    spins.add_incoming(_WORD(0), start)
    spins.add_incoming(builder.add(spins, _WORD(1)), builder.block)
    builder.branch(spin)


def _in_team(builder: Any, run: Any) -> Any:
    return builder.icmp_signed(">", _entry(builder, run, THREADS), _WORD(1))


def _wait(builder: Any, run: Any) -> None:
    with builder.if_then(_in_team(builder, run)):
        _call_shared(builder, _barrier, run)


def _share(builder: Any, count: Any, run: Any) -> list[Any]:
    alone = builder.block
    with builder.if_then(_in_team(builder, run)):
        shared, thread = builder.block, _entry(builder, run, THREAD)
        parts = [
            builder.udiv(builder.mul(count, number), _entry(builder, run, THREADS))
            for number in (thread, builder.add(thread, _WORD(1)))
        ]
    ends = [builder.phi(_WORD) for _ in parts]
    for end, whole, part in zip(ends, (_WORD(0), count), parts, strict=True):
        end.add_incoming(whole, alone)
        end.add_incoming(part, shared)
    return ends


def _step_aside(builder: Any, entries: Any, run: Any) -> None:
    """For a stage that one thread takes, it becomes a team of one, and the others of none."""
    with builder.if_then(builder.icmp_signed("!=", _entry(builder, entries, FETCH), _WORD(0))):
        counts = builder.inttoptr(_entry(builder, entries, FETCH), _TABLE)
        lines = _place(builder, counts, 2)
        for writes in (False, True):
            with cgutils.for_range(builder, count := _entry(builder, counts, int(writes))) as line:
                address = builder.load(builder.gep(lines, [line.index]))
                emit_prefetch(builder, builder.inttoptr(address, _TABLE), 1, writes)
            lines = builder.gep(lines, [count])
    owner, thread = _entry(builder, entries, OWNER), _entry(builder, run, THREAD)
    builder.store(thread, _place(builder, run, MEMBER))
    builder.store(_entry(builder, run, THREADS), _place(builder, run, MEMBERS))
    with builder.if_then(builder.icmp_signed("!=", owner, _WORD(SHARED))):
        builder.store(_WORD(0), _place(builder, run, THREAD))
        is_mine = builder.icmp_signed("==", owner, thread)
        builder.store(builder.zext(is_mine, _WORD), _place(builder, run, THREADS))
    builder.ret_void()


def _rejoin(builder: Any, entries: Any, run: Any) -> None:
    builder.store(_entry(builder, run, MEMBER), _place(builder, run, THREAD))
    builder.store(_entry(builder, run, MEMBERS), _place(builder, run, THREADS))
    with builder.if_then(builder.icmp_signed("!=", _entry(builder, entries, WAITS), _WORD(0))):
        _call_shared(builder, _barrier, run)
    builder.ret_void()


@contextmanager
def _taking_part(builder: Any, entries: Any, run: Any) -> Iterator[None]:
    """The block is run if this thread has a part in the stage."""
    in_team = _in_team(builder, run)
    with builder.if_then(in_team):
        _call_shared(builder, _step_aside, entries, run)
    with builder.if_then(builder.icmp_signed("!=", _entry(builder, run, THREADS), _WORD(0))):
        yield
    with builder.if_then(in_team):
        _call_shared(builder, _rejoin, entries, run)


def _run_calls(builder: Any, first: Any, run: Any) -> None:
    start, look = builder.block, builder.append_basic_block()
    builder.branch(look)
    builder.position_at_end(look)
    call = builder.phi(_TABLE)
    address = builder.load(call)
    with builder.if_then(builder.icmp_signed("==", address, _WORD(0))):
        builder.ret_void()
    always, if_observed = (
        builder.icmp_signed("==", _entry(builder, call, 2), _WORD(when))
        for when in (ALWAYS, IF_OBSERVED)
    )
    observed, has_negative = (
        builder.icmp_signed("!=", _entry(builder, run, flag), _WORD(0))
        for flag in (OBSERVED, HAS_NEGATIVE)
    )
    is_due = builder.or_(always, builder.and_(observed, builder.or_(if_observed, has_negative)))
    with builder.if_then(is_due):
        _call_address(builder, address, _place(builder, call, 3), run)
        _wait(builder, run)
    call.add_incoming(first, start)
    call.add_incoming(builder.gep(call, [_entry(builder, call, 1)]), builder.block)
    builder.branch(look)


@intrinsic
def wait(context: Any, run: Any) -> Any:
    """Let every thread of the team get here. Spinning is far quicker than sleeping."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _wait(builder, arguments[0])
        return context.get_dummy_value()

    return types.void(run), generate


@intrinsic
def share(context: Any, count: Any, run: Any) -> Any:
    """The first and last of this thread's part of range(count)."""
    result = types.UniTuple(types.int64, 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, result, _share(builder, *arguments))

    return result(types.int64, run), generate


@intrinsic
def operate(context: Any, table: Any, position: Any, run: Any) -> Any:
    """Run the operators that table[position] leads to: [address, length, when, ...] each."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, run = _led_to(builder, *arguments[:2]), arguments[2]
        with _taking_part(builder, entries, run):
            _call_shared(builder, _run_calls, entries, run)
        return context.get_dummy_value()

    return types.void(table, types.int64, run), generate


@intrinsic
def run_loop(typing: Any, loop: Any, real: Any, table: Any, position: Any, run: Any) -> Any:
    """Call `loop(first, last, step, ...)` on this thread's part of each batch element.

    table[position] leads to: whether a tile is one flat run, the loop's length, whether it is for
    one thread alone, and the further arguments. Those without a type annotation are `Rows`, and
    those annotated `float64` are wide ones.
    """
    parameters = list(inspect.signature(loop.dispatcher.py_func).parameters.values())[3:]
    declared = [real.instance_type if p.annotation is p.empty else p.annotation for p in parameters]
    are_rows = [isinstance(kind, types.Float) for kind in declared]
    kinds = [types.CPointer(kind) if isinstance(kind, types.Float) else kind for kind in declared]
    call = typing.resolve_function_type(loop, (*[types.int64] * 3, *kinds), {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        entries, run = _led_to(builder, *arguments[2:4]), arguments[4]
        with _taking_part(builder, entries, run):
            call_loop(context, builder, entries, run)
        return context.get_dummy_value()

    def call_loop(context: Any, builder: Any, entries: Any, run: Any) -> None:
        is_flat, is_for_one = (
            builder.icmp_signed("!=", _entry(builder, entries, n), _WORD(0)) for n in (0, 2)
        )
        elements = _entry(builder, run, ELEMENTS)
        length = builder.mul(
            _entry(builder, entries, 1), builder.select(is_flat, elements, _WORD(1))
        )
        ends = [
            builder.select(is_for_one, whole, part)
            for whole, part in zip((_WORD(0), length), _share(builder, length, run), strict=True)
        ]
        is_idle = builder.and_(
            is_for_one, builder.icmp_signed(">", _entry(builder, run, THREAD), _WORD(0))
        )
        count = builder.select(is_idle, _WORD(0), builder.select(is_flat, _WORD(1), elements))
        with cgutils.for_range(builder, count) as element:
            values, place = [*ends, _entry(builder, run, STEP)], 3
            for kind, is_rows in zip(kinds, are_rows, strict=True):
                value = _entry(builder, entries, place)
                if is_rows:
                    stride = _entry(builder, entries, place + 1)
                    value = builder.add(value, builder.mul(element.index, stride))
                if isinstance(kind, types.CPointer):
                    value = builder.inttoptr(value, context.get_value_type(kind))
                values.append(value)
                place += 1 + is_rows
            context.get_function(loop, call)(builder, values)

    return types.void(loop, real, table, types.int64, run), generate
