"""The operator for a convolution by fast Fourier transform. `fourier_plans` makes its arguments.

A transform runs down a strip of `LANES` columns at once, within the nearest cache. A strip is
(position, real or imaginary, lane). Going back is going forwards with the conjugate.
"""

import math
from typing import Any

from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from ratesim.backends.cpu.operators.maths import (
    Value,
    absolute,
    as_bits,
    clip,
    from_bits,
    nearest_integer,
    where,
)
from ratesim.backends.cpu.operators.moves import move
from ratesim.backends.cpu.operators.vectors import (
    load,
    scale,
    splat,
    store,
    transpose_block,
    vector_at,
    zeros_of,
)
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENTS,
    array,
    arrays_are_distinct,
    compiled,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.team import share, wait

LANES = 8
PAIR = 2 * LANES
_WORD = ir.IntType(64)
_zero_lanes = zeros_of(lambda itemsize: LANES)

Complex = tuple[Value, Value]


def _plus(x: Complex, y: Complex) -> Complex:
    return x[0] + y[0], x[1] + y[1]


def _minus(x: Complex, y: Complex) -> Complex:
    return x[0] - y[0], x[1] - y[1]


def _times(x: Complex, y: Complex) -> Complex:
    return x[0].fma(y[0], -(x[1] * y[1])), x[0].fma(y[1], x[1] * y[0])


def _either_way(x: Complex, y: Complex) -> tuple[Complex, Complex]:
    """x - iy and x + iy"""
    return (x[0] + y[1], x[1] - y[0]), (x[0] - y[1], x[1] + y[0])


def _small_transform(x: list[Complex]) -> list[Complex]:
    size = len(x)
    if size == 2:
        return [_plus(*x), _minus(*x)]
    if size == 4:
        (a, b), (c, d) = _small_transform(x[::2]), _small_transform(x[1::2])
        early, late = _either_way(b, d)
        return [_plus(a, c), early, _minus(a, c), late]
    half = range(1, size // 2 + 1)
    sums, gaps = ([join(x[k], x[-k]) for k in half] for join in (_plus, _minus))

    def mixed(terms: list[Complex], wave: Any, frequency: int) -> Complex:
        factors = [wave(math.tau * k * frequency / size) for k in half]
        first, *others = ((re * f, im * f) for (re, im), f in zip(terms, factors, strict=True))
        return _plus(first, others[0]) if others else first

    pairs = [
        _either_way(_plus(x[0], mixed(sums, math.cos, j)), mixed(gaps, math.sin, j)) for j in half
    ]
    whole = _plus(x[0], _plus(*sums) if size > 3 else sums[0])
    return [whole, *(pair[0] for pair in pairs), *(pair[1] for pair in reversed(pairs))]


class _Strip:
    """A strip, in code that is being generated."""

    def __init__(self, builder: Any, start: Any) -> None:
        self._builder, self._start = builder, start

    def _places(self, position: Any) -> list[Any]:
        builder, kind = self._builder, ir.VectorType(self._start.type.pointee, LANES)
        first = builder.gep(self._start, [builder.mul(position, _WORD(PAIR))])
        return [vector_at(builder, first, _WORD(offset), kind) for offset in (0, LANES)]

    def __getitem__(self, position: Any) -> Complex:
        re, im = (
            Value(self._builder, self._builder.load(p, align=4)) for p in self._places(position)
        )
        return re, im

    def __setitem__(self, position: Any, value: Complex) -> None:
        for place, part in zip(self._places(position), value, strict=True):
            self._builder.store(part.raw, place, align=4)


def _stockham_pass(radix: int) -> Any:
    @intrinsic
    def one_pass(typing: Any, target: Any, source: Any, turns: Any, groups: Any, done: Any) -> Any:
        """`done` is the product of the earlier radices. `turns` has radix - 1 for each group."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            (target, source), (turns, groups, done) = (
                (_Strip(builder, a) for a in arguments[:2]),
                arguments[2:],
            )
            kind = ir.VectorType(turns.type.pointee, LANES)

            def moved(start: Any, count: int, stride: Any) -> Any:
                return builder.add(start, builder.mul(_WORD(count), stride))

            def butterflies(group: Any, factors: list[Value]) -> None:
                start, apart = builder.mul(group, done), builder.mul(groups, done)
                with cgutils.for_range(builder, done) as inner:
                    first = builder.add(start, inner.index)
                    values = [source[moved(first, k, apart)] for k in range(radix)]
                    for k, value in enumerate(_small_transform(values)):
                        if k and factors:
                            value = _times(value, (factors[2 * k - 2], factors[2 * k - 1]))
                        target[moved(moved(inner.index, radix, start), k, done)] = value

            butterflies(_WORD(0), [])  # whose factors are 1
            with cgutils.for_range(builder, groups, start=_WORD(1)) as group:
                own = builder.gep(turns, [builder.mul(group.index, _WORD(2 * radix - 2))])
                numbers = (builder.load(builder.gep(own, [_WORD(n)])) for n in range(2 * radix - 2))
                butterflies(group.index, [Value(builder, splat(builder, kind, x)) for x in numbers])
            return context.get_dummy_value()

        return types.void(target, source, turns, int64, int64), generate

    return one_pass


_pass_2, _pass_3, _pass_4, _pass_5 = map(_stockham_pass, (2, 3, 4, 5))


def _multiplier(of_conjugate: bool) -> Any:
    @intrinsic
    def multiply(typing: Any, target: Any, source: Any, factors: Any, size: Any, adds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            target, source, factors = (_Strip(builder, a) for a in arguments[:3])
            with cgutils.for_range(builder, arguments[3]) as loop:
                re, im = source[loop.index]
                value = _times((re, -im if of_conjugate else im), factors[loop.index])
                with builder.if_else(arguments[4]) as (adding, replacing):
                    with adding:
                        target[loop.index] = _plus(target[loop.index], value)
                    with replacing:
                        target[loop.index] = value
            return context.get_dummy_value()

        return types.void(target, source, factors, int64, types.boolean), generate

    return multiply


_multiply, _multiply_conjugate = _multiplier(False), _multiplier(True)


@compiled
def _transform(strip: Any, size: int, turns: Any, even: Any, odd: Any) -> Any:
    """Returns the one of `even` and `odd` that holds the result. `strip` may be `odd`."""
    done = 1
    while size > 1:
        radix = 4 if size % 4 == 0 else 2 if size % 2 == 0 else 3 if size % 3 == 0 else 5
        size //= radix
        if radix == 4:
            _pass_4(even, strip, turns, size, done)
        elif radix == 2:
            _pass_2(even, strip, turns, size, done)
        elif radix == 3:
            _pass_3(even, strip, turns, size, done)
        else:
            _pass_5(even, strip, turns, size, done)
        turns, done = shifted(turns, 2 * size * (radix - 1)), done * radix
        strip, even, odd = even, odd, even
    return strip


@compiled
def _turn_over(strips: Any, length: int, number: int, strip: Any, size: int) -> None:
    """Deal out the strip of that number to the strips of the other axis, of that `length`."""
    for other in range(size // LANES):
        for part in range(0, PAIR, LANES):
            corner = shifted(strips, (other * length + number * LANES) * PAIR + part)
            transpose_block(corner, PAIR, shifted(strip, other * LANES * PAIR + part), PAIR)


@compiled
def _reach(values: Any, count: int, zero: Any) -> tuple[Any, Any]:
    """How far they go above zero, and below. Compared as integers, which vectorises."""
    above = below = as_bits(zero)
    for k in range(count):
        up, down = as_bits(values[k]), as_bits(-values[k])
        above, below = up if up > above else above, down if down > below else below
    return from_bits(above, zero), from_bits(below, zero)


@compiled
def _limits(source: Any, size: int, sums: Any, count: int, facts: Any) -> tuple[Any, Any, Any]:
    """The rounding error of a sum, and its bounds if all terms have one sign."""
    zero = facts[0] - facts[0]
    above, below = _reach(source, size if facts[1] else 0, zero)
    sign, endless = facts[1] * (int(above != 0) - int(below != 0)), type(zero)(math.inf)
    noise = facts[0] * max(_reach(sums, count, zero))
    return noise, zero if sign > 0 else -endless, zero if sign < 0 else endless


@compiled
def _clean(target: Any, sums: Any, first: int, last: int, limits: Any) -> None:
    """A sum within rounding of a whole number is that number, so silence and counts stay exact."""
    arrays_are_distinct()
    for k in range(first, last):
        whole = nearest_integer(sums[k])
        is_whole = type(whole)(absolute(sums[k] - whole) < limits[0])
        target[k] = clip(where(is_whole, whole + type(whole)(0), sums[k]), limits[1], limits[2])


@compiled
def convolve(a: Any, run: Any, zero: Any) -> None:
    """source, target, whether to add; then what `fourier_plans.fourier_call` lists."""
    sources, targets, height, width = a[5], a[6], a[7], a[8]
    area, spectra, twists = 2 * height * width, pointer(a[14], zero), pointer(a[15], zero)
    down, across, empty = pointer(a[12], zero), pointer(a[13], zero), _zero_lanes(zero)
    images, rows, columns = pointer(a[17], zero), pointer(a[18], zero), pointer(a[19], zero)
    even, longest = pointer(a[20], zero), max(height, width) * PAIR
    odd, (first, last) = shifted(even, longest), share(width // LANES, run)
    for b in range(run[ELEMENTS]):
        source = array(a, 0, b, zero)
        move(images, source, a[10], 0, run)
        wait(run)
        for channel in range(sources):
            for strip in range(first, last):
                image = shifted(images, channel * area + strip * height * PAIR)
                result = _transform(image, height, down, even, odd)
                _turn_over(shifted(rows, channel * area), width, strip, result, height)
        wait(run)
        for strip in range(*share(height // LANES, run)):
            place = strip * width * PAIR
            for channel in range(sources):
                own = shifted(rows, channel * area + place)
                if a[15]:
                    _multiply(own, own, shifted(twists, place), width, False)
                result = _transform(own, width, across, even, odd)
                for other in range(targets):
                    factors = shifted(spectra, (other * sources + channel) * area + place)
                    total = shifted(odd, (1 + other) * longest)
                    _multiply_conjugate(total, result, factors, width, channel > 0)
            for other in range(targets):
                result = _transform(shifted(odd, (1 + other) * longest), width, across, even, odd)
                if a[15]:
                    _multiply(result, result, shifted(twists, place), width, False)
                _turn_over(shifted(columns, other * area), height, strip, result, width)
        wait(run)
        for other in range(targets):
            for strip in range(first, last):
                own = shifted(columns, other * area + strip * height * PAIR)
                result = _transform(own, height, down, even, odd)
                image = shifted(rows, other * area + strip * height * PAIR)
                for k in range(2 * height):
                    store(image, k * LANES, scale(load(result, k * LANES, empty), 1 - 2 * (k & 1)))
        wait(run)
        limits = _limits(source, a[9], rows, targets * area, pointer(a[16], zero))
        first_sum, last_sum = share(targets * area, run)
        _clean(columns, rows, first_sum, last_sum, limits)
        wait(run)
        move(array(a, 2, b, zero), columns, a[11], a[4], run)
