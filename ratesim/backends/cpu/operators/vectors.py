"""Explicit SIMD. A vector may span several registers, and then serves as a block of accumulators.

Sums written with these have one fixed order, whatever the compiler or the thread count.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, register_model

from ratesim.backends.cpu.runtime.primitives import inlined


@cache
def _register_bytes() -> int:
    features = config.CPU_FEATURES
    features = binding.get_host_cpu_features().flatten() if features is None else features
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


REGISTER = _register_bytes()
PANEL = REGISTER * (2 if REGISTER == 32 else 4)  # bytes; four such blocks fit in the registers


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"vector({lanes} x {element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def zeros_of(lanes_for: Callable[[int], int]) -> Any:
    """A function from a number to a vector of zeros, whose length follows the number's bytes."""

    @intrinsic
    def zeros(context: Any, like: Any) -> Any:
        vector = Vector(like, lanes_for(like.bitwidth // 8))
        return vector(like), lambda context, *_: context.get_value_type(vector)(None)

    return zeros


zero_panel = zeros_of(lambda itemsize: PANEL // itemsize)
zero_register = zeros_of(lambda itemsize: REGISTER // itemsize)


def splat(builder: Any, kind: Any, scalar: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), kind.count)(None))


def vector_at(builder: Any, start: Any, offset: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(start, [offset]), kind.as_pointer())


def emit_add_scaled(builder: Any, total: Any, vector: Any, factor: Any) -> Any:
    return _emit_add_products(builder, total, vector, splat(builder, total.type, factor))


def _emit_add_products(builder: Any, total: Any, vector: Any, factors: Any) -> Any:
    kind = total.type
    name = f"llvm.fmuladd.v{kind.count}{kind.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(kind, [kind] * 3), name
    )
    return builder.call(function, [vector, factors, total])


def emit_prefetch(builder: Any, address: Any, cache_level: int, writes: bool = False) -> None:
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    line = builder.bitcast(address, cgutils.voidptr_t)
    builder.call(function, [line, flag(int(writes)), flag(4 - cache_level), flag(1)])


@intrinsic
def lanes(context: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: ir.IntType(64)(vector.lanes)


@intrinsic
def load(context: Any, start: Any, offset: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(vector_at(builder, values[0], values[1], values[2].type), align=4)

    return like(start, types.int64, like), generate


@intrinsic
def store(context: Any, start: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], vector_at(builder, values[0], values[1], values[2].type), align=4)
        return context.get_dummy_value()

    return types.void(start, types.int64, vector), generate


@intrinsic
def prefetch(context: Any, start: Any, offset: Any) -> Any:
    """Ask for a cache line ahead of its use. It need not exist."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit_prefetch(builder, builder.gep(values[0], [values[1]]), cache_level=1)
        return context.get_dummy_value()

    return types.void(start, types.int64), generate


@intrinsic
def add(context: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, values: builder.fadd(*values)


@intrinsic
def multiply_lanes(context: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, values: builder.fmul(*values)


@intrinsic
def scale(context: Any, vector: Any, factor: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fmul(values[0], splat(builder, values[0].type, values[1]))

    return vector(vector, vector.element), generate


@intrinsic
def add_scaled(context: Any, total: Any, vector: Any, factor: Any) -> Any:
    """total + vector * factor"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_add_scaled(builder, *values)

    return total(total, total, total.element), generate


@intrinsic
def add_products(context: Any, total: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_add_products(builder, *values)

    return total(total, total, total), generate


def _clamp(test: str) -> Any:
    @intrinsic
    def clamp(context: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            zero = values[0].type(None)
            return builder.select(builder.fcmp_ordered(test, values[0], zero), zero, values[0])

        return vector(vector), generate

    return clamp


positive_part, negative_part = _clamp("<"), _clamp(">")


@intrinsic
def split_by_sign(context: Any, vector: Any) -> Any:
    """The positive and the negative part of numbers that are not NaN.

    It works on the bits, which leaves the floating-point units free for the sums.
    """
    result = types.UniTuple(vector, 2)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.IntType(vector.element.bitwidth), vector.lanes)
        bits = builder.bitcast(values[0], kind)
        above = builder.select(builder.icmp_signed(">", bits, kind(None)), bits, kind(None))
        parts = above, builder.xor(bits, above)
        return context.make_tuple(
            builder, result, [builder.bitcast(p, values[0].type) for p in parts]
        )

    return result(vector), generate


@intrinsic
def add_lanes(context: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total, count, index = values[0], vector.lanes, ir.IntType(32)
        while count > 1:
            count //= 2
            halves = [ir.VectorType(index, count)(list(range(n, n + count))) for n in (0, count)]
            total = builder.fadd(*(builder.shuffle_vector(total, total, half) for half in halves))
        return builder.extract_element(total, index(0))

    return vector.element(vector), generate


@intrinsic
def absorbs(context: Any, total: Any, vector: Any, factor: Any) -> Any:
    """Whether `add_scaled` would change no lane of the total."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        changed = builder.fcmp_unordered("!=", emit_add_scaled(builder, *values), values[0])
        bits = ir.IntType(total.lanes)
        return builder.icmp_unsigned("==", builder.bitcast(changed, bits), bits(0))

    return types.boolean(total, total, total.element), generate


@intrinsic
def set_bits(context: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def pop_lowest_bit(context: Any, bits: Any) -> Any:
    """The number of the lowest bit that is set, and the other bits."""
    result = types.UniTuple(types.int64, 2)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        others = builder.and_(values[0], builder.sub(values[0], values[0].type(1)))
        return context.make_tuple(
            builder, result, [builder.cttz(values[0], ir.IntType(1)(1)), others]
        )

    return result(types.int64), generate


@intrinsic
def transpose_block(
    context: Any, target: Any, target_stride: Any, source: Any, source_stride: Any
) -> Any:
    """Copy a block of 8 x 8 numbers, with rows and columns exchanged."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, index = ir.VectorType(context.get_value_type(target.dtype), 8), ir.IntType(32)

        def row(start: Any, stride: Any, number: int) -> Any:
            return vector_at(builder, start, builder.mul(stride, stride.type(number)), kind)

        rows = [builder.load(row(values[2], values[3], n), align=4) for n in range(8)]
        for span in (1, 2, 4):  # exchange single numbers, pairs and halves: one instruction each
            low = [8 + k - span if k & span else k for k in range(8)]
            masks = [ir.VectorType(index, 8)([k + shift for k in low]) for shift in (0, span)]
            rows = [
                builder.shuffle_vector(rows[n & ~span], rows[n | span], masks[bool(n & span)])
                for n in range(8)
            ]
        for n in range(8):
            builder.store(rows[n], row(values[0], values[1], n), align=4)
        return context.get_dummy_value()

    return types.void(target, types.int64, source, types.int64), generate


@inlined
def add_up(values: Any, count: int, zero: Any) -> Any:
    total, start = zero, 0
    partial = zero_register(zero)
    width = lanes(partial)
    if count >= width:
        other = partial
        while start + 2 * width <= count:
            partial = add(partial, load(values, start, partial))
            other = add(other, load(values, start + width, partial))
            start += 2 * width
        if start + width <= count:
            partial = add(partial, load(values, start, partial))
            start += width
        total = add_lanes(add(partial, other))
    for k in range(start, count):
        total += values[k]
    return total
