"""The functions of the equation language, without branches, so that loops over them vectorise.

Each keeps its argument's precision and passes NaN on. `exp` and its relatives are polynomials,
accurate to a few units in the last place; the C library's versions take one value at a time.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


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
        suffixes = (".f32", ".f64") if name.startswith("llvm.") else ("f", "")
        operands = [self.raw, *map(self._raw, others)]
        kind = ir.FunctionType(self.raw.type, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(
            self.builder.module, kind, name + suffixes[self.is_double]
        )
        return Value(self.builder, self.builder.call(function, operands))

    def fma(self, factor: "Value | float", term: "Value | float") -> "Value":
        return self.call("llvm.fmuladd", factor, term)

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


def _reduced(x: Value) -> tuple[Value, Value]:
    """x = n ln 2 + r. Returns expm1(r), and n in the low bits of a float."""
    magic = _rounder(x)
    tagged = x.fma(1 / math.log(2), magic)
    n = tagged - magic
    # ln 2 in two parts, the first so short that its product with n is exact.
    high, low = (
        (0.6931471803691238, 1.9082149292705877e-10)
        if x.is_double
        else (0.693359375, -2.1219444e-4)
    )
    r = n.fma(-low, n.fma(-high, x))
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


def _exp(x: Value, minus_one: bool = False) -> Value:
    limit = 750.0 if x.is_double else 105.0
    series, tagged = _reduced(x.at_most(limit).at_least(-limit))
    # Far out, 2**n is no float although the result may be, so a part of it is applied last.
    offset = x.pick(">", 60.0, -64.0, x.pick("<", -60.0, 64.0, 0.0))
    rest = x.pick(">", 60.0, 2.0**64, x.pick("<", -60.0, 2.0**-64, 1.0))
    scale = _power_of_two(tagged, offset)
    whole = series.fma(scale, scale) * rest
    if not minus_one:
        return whole
    return x.call("llvm.fabs").pick("<=", 60.0, series.fma(scale, scale - 1.0), whole - 1.0)


def _tanh(x: Value) -> Value:
    """x = n ln(2) / 2 + h. A continued fraction gives tanh(h), the addition formula the rest."""
    magic = _rounder(x)
    tagged = x.fma(2 / math.log(2), magic)
    h = (tagged - magic).fma(-math.log(2) / 2, x)
    z = h * h
    if x.is_double:
        odd = z.fma(z.fma(21.0, 1260.0), 10395.0)
        even = (z * z).fma(z + 210.0, z.fma(4725.0, 10395.0))
    else:
        odd, even = z + 15.0, z.fma(6.0, 15.0)
    scale = _power_of_two(tagged)
    below, above = scale - 1.0, scale + 1.0
    quotient = even.fma(below, odd * (h * above)) / even.fma(above, odd * (h * below))
    return x.call("llvm.fabs").pick(">", 20.0, x.number(1.0).call("llvm.copysign", x), quotient)


def _softplus(x: Value) -> Value:
    return x.at_least(0.0) + _exp(x.call("llvm.fabs") * -1.0).call("log1p")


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
sigmoid = _elementwise(1, lambda x: x.number(1.0) / (_exp(x * -1.0) + 1.0))
softplus = _elementwise(1, _softplus)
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
log, log10, sin, cos = (_library(f"llvm.{name}") for name in ("log", "log10", "sin", "cos"))
log1p, tan, sinh, cosh, erf = (_library(name) for name in ("log1p", "tan", "sinh", "cosh", "erf"))
arcsin, arccos, arctan = (_library(name) for name in ("asin", "acos", "atan"))
arctan2, power = _library("atan2", 2), _library("llvm.pow", 2)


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
