"""The functions of the equation language, without branches, so that loops over them vectorise.

Each keeps its argument's precision and passes NaN on. The common ones are polynomials, accurate to
a few units in the last place; the C library's versions take one value at a time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# In parts. The first of ln 2 is so short that its product with an exponent is exact.
_LN2 = 0.6931471803691238, 1.9082149292705877e-10
_SINGLE_LN2 = 0.693359375, -2.1219444e-4
_HALF_PI = 1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33

# Chebyshev interpolants of -log(erfc(x)) / (x (x + 4)) up to 6, as powers of x / (x + 4) - 0.3.
_SINGLE_ERF = (
    0.4264642028, 0.605562338, 0.3901097215, -0.1224072957, -0.0855049237, 0.1794549146,
    -0.0413685717, -0.1639081482, 0.138363742, 0.0853792068,
)  # fmt: skip
_DOUBLE_ERF = (
    0.4264642056523443, 0.6055623369650395, 0.3901081399916335, -0.12240670992898564,
    -0.08536280646784936, 0.17940096179257436, -0.04589646463639148, -0.16209688809547837,
    0.1989125122060493, 0.05841892756233655, -0.3125137856910235, 0.18054631884837136,
    0.3063330620656537, -0.49965243429135603, -0.031251517429819034, 0.7731709567189985,
    -0.5494312485312026, -0.7316041766812994, 1.2513348150223313, 0.34414465792553267,
    -1.2281718186381803,
)  # fmt: skip


class Value:
    """A float in code that is being generated."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        self.is_double = raw.type == ir.DoubleType()

    def _raw(self, other: "Value | float") -> Any:
        return other.raw if isinstance(other, Value) else ir.Constant(self.raw.type, other)

    def _apply(self, instruction: str, *operands: "Value | float") -> "Value":
        return Value(self.builder, getattr(self.builder, instruction)(*map(self._raw, operands)))

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("fadd", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("fsub", self, other)

    def __neg__(self) -> "Value":
        return self._apply("fneg", self)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("fmul", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._apply("fdiv", self, other)

    def number(self, value: float) -> "Value":
        return Value(self.builder, self._raw(value))

    def pick(
        self, test: str, other: "Value | float", yes: "Value | float", no: "Value | float"
    ) -> "Value":
        """`yes` if `self test other`, and otherwise, NaN included, `no`."""
        holds = self.builder.fcmp_ordered(test, self.raw, self._raw(other))
        return Value(self.builder, self.builder.select(holds, self._raw(yes), self._raw(no)))

    def call(self, name: str, *others: "Value | float") -> "Value":
        """One of LLVM's functions, or of the C library's."""
        own = self.raw.type
        if isinstance(own, ir.VectorType):
            suffix = f".v{own.count}{own.element.intrinsic_name}"
        else:
            suffix = (
                f".{own.intrinsic_name}" if name.startswith("llvm.") else "f" * (not self.is_double)
            )
        operands = [self.raw, *map(self._raw, others)]
        kind = ir.FunctionType(self.raw.type, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name + suffix)
        return Value(self.builder, self.builder.call(function, operands))

    def fma(self, factor: "Value | float", term: "Value | float") -> "Value":
        return self.call("llvm.fmuladd", factor, term)

    def exact_fma(self, factor: "Value | float", term: "Value | float") -> "Value":
        """Rounded once, also on a processor that must emulate that."""
        return self.call("llvm.fma", factor, term)

    def widened(self) -> "Value":
        return Value(self.builder, self.builder.fpext(self.raw, ir.DoubleType()))

    def like(self, other: "Value") -> "Value":
        return Value(self.builder, self.builder.fptrunc(self.raw, other.raw.type))

    def at_most(self, limit: "Value | float") -> "Value":
        return self.pick(">", limit, limit, self)

    def at_least(self, limit: "Value | float") -> "Value":
        return self.pick("<", limit, limit, self)


def _elementwise(arity: int, body: Callable[..., Value]) -> Any:
    def typed(*kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return body(*(Value(builder, argument) for argument in arguments)).raw

        return kinds[0](*[kinds[0]] * arity), generate

    typers = [lambda _, a: typed(a), lambda _, a, b: typed(a), lambda _, a, b, c: typed(a)]
    return intrinsic(typers[arity - 1])


def _rounder(x: Value) -> float:
    """Adding this rounds to an integer, which then stands in the sum's low bits."""
    return 1.5 * 2.0 ** (52 if x.is_double else 23)


def _reduced(x: Value, rest: Value | None = None) -> tuple[Value, Value]:
    """x + rest = n ln 2 + r. Returns expm1(r), and n in the low bits of a float."""
    magic = _rounder(x)
    tagged = x.fma(1 / math.log(2), magic)
    n = tagged - magic
    high, low = _LN2 if x.is_double else _SINGLE_LN2
    r = n.fma(-low, n.fma(-high, x)) if rest is None else n.fma(-high, x) + n.fma(-low, rest)
    # The Taylor series of (expm1(r) - r) / r**2, in pairs, which shortens the chain of operations.
    terms = [r.number(1 / math.factorial(k)) for k in range(2, 14 if x.is_double else 8)]
    power = r
    while len(terms) > 1:
        pairs = [terms[k + 1].fma(power, terms[k]) for k in range(0, len(terms) - 1, 2)]
        terms, power = pairs + terms[2 * len(pairs) :], power * power
    return (r * r).fma(terms[0], r), tagged


def _power_of_two(tagged: Value, offset: "Value | None" = None) -> Value:
    builder = tagged.builder
    bits, mantissa, bias = (
        (ir.IntType(64), 52, 1023) if tagged.is_double else (ir.IntType(32), 23, 127)
    )
    biased = builder.add(
        builder.bitcast((tagged if offset is None else tagged + offset).raw, bits), bits(bias)
    )
    return Value(builder, builder.bitcast(builder.shl(biased, bits(mantissa)), tagged.raw.type))


def _exp(x: Value, minus_one: bool = False, below_digits: Value | None = None) -> Value:
    limit = 750.0 if x.is_double else 105.0
    series, tagged = _reduced(x.at_most(limit).at_least(-limit), below_digits)
    # Far out, 2**n is no float although the result may be, so a part of it is applied last.
    offset = x.pick(">", 60.0, -64.0, x.pick("<", -60.0, 64.0, 0.0))
    rest = x.pick(">", 60.0, 2.0**64, x.pick("<", -60.0, 2.0**-64, 1.0))
    scale = _power_of_two(tagged, offset)
    whole = series.fma(scale, scale) * rest
    if not minus_one:
        return whole
    return x.call("llvm.fabs").pick("<=", 60.0, series.fma(scale, scale - 1.0), whole - 1.0)


def _tanh_fraction(h: Value) -> tuple[Value, Value]:
    """tanh(h) = h odd / even, for h within ln(2) / 4 of zero."""
    z = h * h
    if not h.is_double:
        return z.fma(6.0, 15.0), z + 15.0
    return (z * z).fma(z + 210.0, z.fma(4725.0, 10395.0)), z.fma(z.fma(21.0, 1260.0), 10395.0)


def _tanh(x: Value) -> Value:
    """x = n ln(2) / 2 + h. A continued fraction gives tanh(h), the addition formula the rest."""
    magic = _rounder(x)
    tagged = x.fma(2 / math.log(2), magic)
    h = (tagged - magic).fma(-math.log(2) / 2, x)
    even, odd = _tanh_fraction(h)
    scale = _power_of_two(tagged)
    below, above = scale - 1.0, scale + 1.0
    quotient = even.fma(below, odd * (h * above)) / even.fma(above, odd * (h * below))
    return x.call("llvm.fabs").pick(">", 20.0, x.number(1.0).call("llvm.copysign", x), quotient)


def _sigmoid(x: Value) -> Value:
    """-|x| = n ln 2 + 2 h. Its exponential is a fraction in tanh(h), so one division does."""
    magic, lowest = _rounder(x), -709.0 if x.is_double else -88.0  # where 2**n comes out as 0
    below = (-x.call("llvm.fabs")).at_least(lowest)
    tagged = below.fma(1 / math.log(2), magic)
    n, (high, low) = tagged - magic, _LN2 if x.is_double else _SINGLE_LN2
    h = n.fma(-low, n.fma(-high, below)) * 0.5
    even, odd = _tanh_fraction(h)
    small, large = h.fma(odd, even) * _power_of_two(tagged), (-h).fma(odd, even)
    return x.pick("<", 0.0, small, large) / (small + large)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Four interleaved Horner chains, since one would keep the processor waiting."""
    square, chains = x * x, []
    fourth = square * square
    for first in range(4):
        *lower, total = (x.number(c) for c in coefficients[first::4])
        for coefficient in reversed(lower):
            total = total.fma(fourth, coefficient)
        chains.append(total)
    return chains[3].fma(x, chains[2]).fma(square, chains[1].fma(x, chains[0]))


def _erf(x: Value) -> Value:
    size = x.call("llvm.fabs").at_most(6.0)
    factor = polynomial(size / (size + 4.0) - 0.3, _DOUBLE_ERF if x.is_double else _SINGLE_ERF)
    return _exp(-size * (size + 4.0) * factor, minus_one=True).call("llvm.copysign", x)


def _hyperbolic(x: Value, is_odd: bool) -> Value:
    """From the exponential of half of it, which overflows later than the result."""
    less = _exp(x.call("llvm.fabs").at_most(720.0 if x.is_double else 100.0) * 0.5, minus_one=True)
    twice = less + less / (less + 1.0)  # 2 sinh(x / 2)
    if is_odd:
        return (twice * ((less + 1.0) - twice * 0.5)).call("llvm.copysign", x)
    return twice.fma(twice * 0.5, 1.0)


def _split(x: Value) -> tuple[Value, Value]:
    """A positive, normal x as m 2**n with m near 1."""
    builder, kind = x.builder, x.raw.type
    bits, digits, bias = (ir.IntType(64), 52, 1023) if x.is_double else (ir.IntType(32), 23, 127)
    root = int((0.5**0.5 * 2 - 1) * 2**digits) + ((bias - 1) << digits)  # the bits of sqrt(1/2)
    moved = builder.add(builder.bitcast(x.raw, bits), bits((bias << digits) - root))
    m = builder.add(builder.and_(moved, bits((1 << digits) - 1)), bits(root))
    n = builder.or_(builder.lshr(moved, bits(digits)), bits((bias + digits) << digits))
    m, n = (Value(builder, builder.bitcast(part, kind)) for part in (m, n))
    return m, n - (2.0**digits + bias)


def _artanh_series(s: Value, first: int = 0) -> Value:
    """log(m) = 2 artanh(s) = s times this, for s = (m - 1) / (m + 1)."""
    return polynomial(
        s * s, [2 / (2 * k + 1) for k in range(first, first + (10 if s.is_double else 5))]
    )


def positive_log(x: Value) -> Value:
    m, n = _split(x)
    s = (m - 1.0) / (m + 1.0)
    return s.fma(_artanh_series(s), n * math.log(2))


def _log_or_limit(x: Value, value: Value) -> Value:
    return x.pick(
        ">", 0.0, x.pick("==", math.inf, x, value), x.pick("==", 0.0, -math.inf, math.nan)
    )


def _log(x: Value) -> Value:
    return _log_or_limit(x, positive_log(x))


def _log1p(x: Value) -> Value:
    """What adding 1 rounds away is added back."""
    whole = x + 1.0
    return _log_or_limit(whole, positive_log(whole) + (x - (whole - 1.0)) / whole)


def _softplus(x: Value) -> Value:
    return x.at_least(0.0) + _log1p(_exp(x.call("llvm.fabs") * -1.0))


def _power_of_size(size: Value, y: Value) -> Value:
    """exp(y log(size)), whose exponent needs more digits than the result."""
    if not size.is_double:
        return _exp(y.widened() * _log(size.widened())).like(size)
    m, n = _split(size)
    above, below = m - 1.0, m + 1.0
    s = above / below
    s_rest = (s * -1.0).exact_fma(above, above - s * 2.0) / below
    high = n * _LN2[0] + s * 2.0
    rest = (n * _LN2[0] - high) + s * 2.0 + n.fma(_LN2[1], s_rest * 2.0)
    rest = (s * s * s).fma(_artanh_series(s, 1), rest)
    logarithm = high + rest
    rest = (high - logarithm) + rest
    exponent = y * _log_or_limit(size, logarithm)
    rest = y.fma(rest, y.exact_fma(logarithm, exponent * -1.0))
    return _exp(exponent, below_digits=rest.call("llvm.fabs").pick("<", 1e-9, rest, 0.0))


def _power(x: Value, y: Value) -> Value:
    size = x.call("llvm.fabs")
    value, whole_y, half = _power_of_size(size, y), y.call("llvm.rint"), y * 0.5
    # Whole numbers give whole numbers, and the commonest exponents the exact result.
    whole = x.pick(
        "==", x.call("llvm.rint"), y.pick(">", 0.0, value.call("llvm.rint"), value), value
    )
    value = size.pick("==", 1.0, 1.0, y.pick("==", whole_y, whole, value))
    signed = half.pick("==", half.call("llvm.rint"), value, value.call("llvm.copysign", x))
    real = x.pick("<", 0.0, size.pick("==", math.inf, value, math.nan), value)
    value = y.pick("==", whole_y, signed, real)
    return y.pick("==", 0.0, 1.0, y.pick("==", 1.0, x, y.pick("==", 2.0, x * x, value)))


def _sine(x: Value, quarters: int = 0) -> Value:
    """Of x and that many quarter turns. Beyond 2**50 a float does not tell its place in a turn."""
    wide = x.widened()
    n = (wide * (2 / math.pi)).call("llvm.rint")
    for part in _HALF_PI[: 3 if x.is_double else 2]:
        wide = n.exact_fma(-part, wide)
    turns = (n + float(quarters)) * 0.25
    quarter, r = (
        (turns - turns.call("llvm.floor")).like(x),
        wide.like(x).at_most(1.0).at_least(-1.0),
    )
    z, count = r * r, 8 if x.is_double else 4
    odd, even = (
        polynomial(z, [(-1) ** k / math.factorial(2 * k + first) for k in range(1, count + 1)])
        for first in (1, 0)
    )
    is_late = quarter.pick(">=", 0.5, quarter - 0.5, quarter)
    value = is_late.pick("==", 0.0, (r * z).fma(odd, r), z.fma(even, 1.0))
    return quarter.pick(">=", 0.5, value * -1.0, value)


def _log10(x: Value) -> Value:
    """A power of ten gives a whole number."""
    value = _log(x) * (1 / math.log(10))
    whole, rounding = value.call("llvm.rint"), 2.0 ** (-51 if x.is_double else -22)
    miss = (value - whole).call("llvm.fabs")
    return miss.pick("<", value.call("llvm.fabs") * rounding, whole, value)


def _angle(rise: Value, run: Value) -> Value:
    """arctan(rise / run), for neither below 0. It is taken from the nearest eighth of a turn."""
    tangent = math.tan(math.pi / 8)

    def by_sector(flat: "Value | float", slanted: "Value | float", steep: "Value | float") -> Value:
        return rise.pick("<=", run * tangent, flat, run.pick("<", rise * tangent, steep, slanted))

    t = by_sector(rise, rise - run, -run) / by_sector(run, rise + run, rise)
    terms = [(-1) ** k / (2 * k + 1) for k in range(1, 21 if t.is_double else 9)]
    return (t * t * t).fma(polynomial(t * t, terms), t) + by_sector(0.0, math.pi / 4, math.pi / 2)


def _arctan(x: Value) -> Value:
    return _angle(x.call("llvm.fabs"), x.number(1.0)).call("llvm.copysign", x)


def _arcsin(x: Value) -> Value:
    cosine = ((x + 1.0) * (-x + 1.0)).call("llvm.sqrt")
    return _angle(x.call("llvm.fabs"), cosine).call("llvm.copysign", x)


def _arccos(x: Value) -> Value:
    return _angle((-x + 1.0).call("llvm.sqrt"), (x + 1.0).call("llvm.sqrt")) * 2.0


def _minimum(a: Value, b: Value) -> Value:
    return b.pick("==", b, a.at_most(b), b)


def _maximum(a: Value, b: Value) -> Value:
    return b.pick("==", b, a.at_least(b), b)


def _library(name: str, arity: int = 1) -> Any:
    return _elementwise(arity, lambda x, *others: x.call(name, *others))


exp = _elementwise(1, _exp)
expm1 = _elementwise(1, lambda x: _exp(x, minus_one=True))
exprel = _elementwise(1, lambda x: x.pick("==", 0.0, 1.0, _exp(x, True) / x.at_most(1e30)))
tanh = _elementwise(1, _tanh)
sigmoid = _elementwise(1, _sigmoid)
softplus = _elementwise(1, _softplus)
log, log1p, power = _elementwise(1, _log), _elementwise(1, _log1p), _elementwise(2, _power)
sin, cos = _elementwise(1, _sine), _elementwise(1, lambda x: _sine(x, 1))
tan, erf = _elementwise(1, lambda x: _sine(x) / _sine(x, 1)), _elementwise(1, _erf)
sinh, cosh = (_elementwise(1, partial(_hyperbolic, is_odd=is_odd)) for is_odd in (True, False))
reciprocal = _elementwise(2, lambda x, limit: x.number(1.0) / x)
relu = _elementwise(1, lambda x: x.at_least(0.0))
sign = _elementwise(1, lambda x: x.pick(">", 0.0, 1.0, x.pick("<", 0.0, -1.0, x)))
minimum = _elementwise(2, _minimum)
maximum = _elementwise(2, _maximum)
clip = _elementwise(3, lambda x, low, high: _minimum(_maximum(x, low), high))
where = _elementwise(3, lambda test, yes, no: test.pick("==", 0.0, no, yes))
fma = _elementwise(3, Value.fma)
within_turn = _elementwise(1, lambda x: (x * (1 / math.tau)).call("llvm.rint").fma(-math.tau, x))

absolute, sqrt, floor, ceil, trunc, nearest_integer = (
    _library(f"llvm.{name}") for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "rint")
)
log10, arcsin, arccos, arctan = (_elementwise(1, f) for f in (_log10, _arcsin, _arccos, _arctan))
arctan2 = _library("atan2", 2)


@intrinsic
def integer_power(context: Any, base: Any, exponent: Any) -> Any:
    """A constant exponent becomes a few multiplications."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(arguments[0].type, [arguments[0].type, ir.IntType(32)])
        name = f"llvm.powi.f{base.bitwidth}.i32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

    return base(base, types.int32), generate


@intrinsic
def as_bits(context: Any, value: Any) -> Any:
    kind = types.Integer.from_bitwidth(value.bitwidth)
    return kind(value), _reinterpret


@intrinsic
def from_bits(context: Any, bits: Any, like: Any) -> Any:
    return like(bits, like), _reinterpret


def _reinterpret(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))
