"""What compiled code stands on: raw pointers, and calls by address.

Compiled code takes addresses and sizes from a table of integers, not from typed arguments. So it
compiles quickly, and never again for other sizes, batches or thread counts.
"""

import platform
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# The entries of `run`, which each thread has for itself.
THREAD, THREADS, ELEMENTS, STEP, POSITION, OBSERVED, HAS_NEGATIVE = range(7)
FIRST, COUNT, MODE, EVERY, ORIGIN, PASSED, BARRIER, YIELD = range(8, 16)
# And in a scan: a tile's first element and its size, the steps in a block and on the tape, the
# tape's address, and the direction of time.
ELEMENT, TILE, BLOCK_STEPS, CAPACITY, TAPE, BACKWARDS = range(16, 22)
# What `THREAD` and `THREADS` were, while a thread of a team has a stage to itself.
MEMBER, MEMBERS = 22, 23
RUN_SIZE = 24

# Before a stage's entries stand: the cache lines to fetch or 0, whether the team then waits, the
# thread that takes the stage or `SHARED`, and its kind.
FETCH, WAITS, OWNER = -4, -3, -2
SHARED = -1

# The part of a scan that `MODE` asks for.
BEFORE, IN_STEP, AFTER = range(3)

# When an operator in a list of calls is run.
ALWAYS, IF_OBSERVED, IF_NEGATIVE = range(3)

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_WORD = ir.IntType(64)
_TABLE = types.CPointer(types.int64)

compiled: Any = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
inlined: Any = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS
)


def entry(function: Callable[..., None]) -> Any:
    """Compile `function(table, run)` for calls by address, with a cache on disk."""
    return numba.cfunc(types.void(_TABLE, _TABLE), cache=True, **_OPTIONS)(function)


def thread_entry(function: Callable[..., None]) -> Any:
    """The same for `function(table)`."""
    return numba.cfunc(types.void(_TABLE), cache=True, **_OPTIONS)(function)


def _pointee(like: Any) -> Any:
    return getattr(like, "instance_type", like)


@intrinsic
def pointer(context: Any, address: Any, like: Any) -> Any:
    """The memory at an address, as numbers of a type, or of the type of a number."""
    result = types.CPointer(_pointee(like))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, like), generate


@intrinsic
def array(context: Any, table: Any, position: Any, element: Any, like: Any) -> Any:
    """One batch element's row of the array whose address and stride stand at `position`."""
    result = types.CPointer(_pointee(like))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, position, element, _ = arguments
        address = builder.load(builder.gep(table, [position]))
        stride = builder.load(builder.gep(table, [builder.add(position, _WORD(1))]))
        start = builder.add(address, builder.mul(element, stride))
        return builder.inttoptr(start, context.get_value_type(result))

    return result(table, types.int64, types.int64, like), generate


@intrinsic
def shifted(context: Any, start: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return start(start, types.int64), generate


@intrinsic
def copy_numbers(context: Any, target: Any, source: Any, count: Any) -> Any:
    """A few are copied one by one: a vector would wait for the stores that have just made them."""
    itemsize = target.dtype.bitwidth // 8

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, source, count = arguments
        with builder.if_else(builder.icmp_signed("<", count, _WORD(8))) as (few, many):
            with few, cgutils.for_range(builder, count) as loop:
                value = builder.load_atomic(
                    builder.gep(source, [loop.index]), "unordered", itemsize
                )
                builder.store(value, builder.gep(target, [loop.index]))
            with many:
                cgutils.raw_memcpy(builder, target, source, count, itemsize)
        return context.get_dummy_value()

    return types.void(target, source, types.int64), generate


@intrinsic
def arrays_are_distinct(context: Any) -> Any:
    """Promise that no array written in this function overlaps another, so that it vectorises."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for argument in builder.function.args:
            if isinstance(argument.type, ir.PointerType):
                argument.add_attribute("noalias")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def invoke(context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of pointers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[1])
        function = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), given)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate


@intrinsic
def ask(context: Any, address: Any) -> Any:
    """Call the C function at an address that takes nothing and returns an int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.IntType(32), []).as_pointer())
        return builder.sext(builder.call(function, []), _WORD)

    return types.int64(types.int64), generate


@intrinsic
def flush_denormals(context: Any, restore: Any) -> Any:
    """With -1, treat denormal numbers as zero and return the old mode. With that, restore it.

    Decaying rates end up denormal, where many processors are a hundred times slower.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not _IS_X86:
            return _WORD(0)
        bits = ir.IntType(32)
        cell = cgutils.alloca_once(builder, bits)
        address = builder.bitcast(cell, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        read, write = (
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}")
            for name in ("stmxcsr", "ldmxcsr")
        )
        builder.call(read, [address])
        old = builder.load(cell)
        entering = builder.icmp_signed("<", arguments[0], _WORD(0))
        mode = builder.select(
            entering, builder.or_(old, bits(0x8040)), builder.trunc(arguments[0], bits)
        )
        builder.store(mode, cell)
        builder.call(write, [address])
        return builder.zext(old, _WORD)

    return types.int64(types.int64), generate
