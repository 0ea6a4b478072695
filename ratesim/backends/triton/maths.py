"""The functions of the equation language in Triton, under the names that the printer gives them.

They use no libdevice, which Triton's interpreter lacks, so the CPU's tests run this very code.
A literal takes the precision of the tensor that it meets.
"""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def float32(x: tensor) -> tensor:
    return x.to(tl.float32)


@triton.jit
def float64(x: tensor) -> tensor:
    return x.to(tl.float64)


@triton.jit
def where(test: tensor, yes: tensor, no: tensor) -> tensor:
    return tl.where(test != 0, yes, no)


@triton.jit
def maximum(a: tensor, b: tensor) -> tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tensor, b: tensor) -> tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def largest(x: tensor, axis: tl.constexpr) -> tensor:
    """Triton's own maximum passes over NaN."""
    return tl.max(x, axis) + tl.sum(tl.where(x != x, x, 0.0), axis)


@triton.jit
def meet(
    own: tensor,
    neutral: tensor,
    board: tensor,
    arrived: tensor,
    met: tensor,
    count: tl.constexpr,
    padded: tl.constexpr,
) -> tensor:
    """Wait for the `own` values of `count` programs, which have `met` so many times before.

    The board's two rows take turns, since a quick program writes while a slow one still reads.
    """
    row, places = board + met % 2 * count, tl.arange(0, padded)[None, :]
    tl.store(row + tl.program_id(1), tl.sum(own))
    tl.debug_barrier()
    tl.atomic_add(arrived, 1, sem="release")
    while tl.atomic_add(arrived, 0, sem="acquire") < (met + 1) * count:
        pass
    tl.debug_barrier()
    parts = tl.load(row + places, places < count, 0.0, volatile=True)
    return tl.where(places < count, parts.to(own.dtype), neutral)


@triton.jit
def clip(x: tensor, low: tensor, high: tensor) -> tensor:
    return minimum(maximum(x, low), high)


@triton.jit
def relu(x: tensor) -> tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def sign(x: tensor) -> tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))


@triton.jit
def trunc(x: tensor) -> tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def remainder(a: tensor, b: tensor) -> tensor:
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def reciprocal(x: tensor) -> tensor:
    return 1.0 / x


@triton.jit
def integer_power(x: tensor, exponent: tl.constexpr) -> tensor:
    result = tl.full(x.shape, 1.0, x.dtype)
    for _ in tl.static_range(max(exponent, -exponent)):
        result *= x
    return 1.0 / result if exponent < 0 else result


@triton.jit
def power(base: tensor, exponent: tensor) -> tensor:
    """The logarithm's rounding is magnified, so it is taken in float64."""
    size = tl.exp(float64(exponent) * tl.log(tl.abs(float64(base))))
    signed = tl.where(tl.floor(exponent / 2) * 2 == exponent, size, -size)
    result = tl.where(
        base < 0, tl.where(tl.floor(exponent) == exponent, signed, float("nan")), size
    )
    result = tl.where(base == 1, 1.0, result)
    return tl.where(exponent == 0, 1.0, result).to((base + exponent).dtype)


@triton.jit
def _exprel_near_zero(x: tensor) -> tensor:
    """For |x| < 1/2, where exp(x) - 1 cancels."""
    series, scale = tl.full(x.shape, 1.0, x.dtype), tl.full((), 1.0, x.dtype)
    for n in tl.static_range(15 if x.dtype == tl.float64 else 8, 2, -1):
        scale *= n  # which the compiler works out
        series = series * x + scale
    return 1.0 + x * (0.5 / scale) * series


@triton.jit
def expm1(x: tensor) -> tensor:
    return tl.where(tl.abs(x) < 0.5, x * _exprel_near_zero(x), tl.exp(x) - 1.0)


@triton.jit
def exprel(x: tensor) -> tensor:
    far = (tl.exp(x) - 1.0) / tl.where(x > 1e4, 1.0, x)
    return tl.where(tl.abs(x) < 0.5, _exprel_near_zero(x), far)


@triton.jit
def log1p(x: tensor) -> tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1.0 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * tl.where(x > 1, 1.0, x / (rounded - 1.0)))


@triton.jit
def log10(x: tensor) -> tensor:
    return tl.log(x) * 0.4342944819032518


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def softplus(x: tensor) -> tensor:
    return relu(x) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def _wide_tanh(size: tensor) -> tensor:
    """In float64, Triton's exp and division branch, which makes a thread with many units spill."""
    y = -2.0 * tl.where(size > 20, 20.0, size)
    shifted = y * 1.4426950408889634 + 1.5 * 2.0**52  # its last bits are the nearest power of 2
    scale = ((shifted.to(tl.int64, bitcast=True) + 1023) << 52).to(tl.float64, bitcast=True)
    y -= (shifted - 1.5 * 2.0**52) * 0.6931471805599453
    less = scale * y * _exprel_near_zero(y) + (scale - 1.0)
    inverse = (8.0 - 8.0 * less) * (1 / 17)  # of 2 + less, by Newton's method
    for _ in tl.static_range(4):
        inverse += inverse * (1.0 - (2.0 + less) * inverse)
    return tl.abs(less) * inverse


@triton.jit
def tanh(x: tensor) -> tensor:
    if x.dtype == tl.float64:
        size = _wide_tanh(tl.abs(x))
    else:
        less = expm1(-2.0 * tl.abs(x))
        size = -less / (2.0 + less)
    return tl.where(x < 0, -size, size)


@triton.jit
def sinh(x: tensor) -> tensor:
    return (expm1(x) - expm1(-x)) * 0.5


@triton.jit
def cosh(x: tensor) -> tensor:
    return (tl.exp(x) + tl.exp(-x)) * 0.5


@triton.jit
def tan(x: tensor) -> tensor:
    return tl.sin(x) / tl.cos(x)


@triton.jit
def within_turn(angle: tensor) -> tensor:
    return angle - tl.floor(angle * 0.15915494309189535 + 0.5) * 6.283185307179586


@triton.jit
def arctan(x: tensor) -> tensor:
    """Each correction cubes the error of a rational guess."""
    small = tl.where(tl.abs(x) > 1, 1.0 / x, x)
    angle = small / (1.0 + 0.28 * small * small)
    for _ in tl.static_range(2):
        slope = tan(angle)
        angle += (small - slope) / (1.0 + small * slope)
    return tl.where(tl.abs(x) > 1, sign(x) * 1.5707963267948966 - angle, angle)


@triton.jit
def arctan2(y: tensor, x: tensor) -> tensor:
    angle = arctan(tl.abs(tl.where(y == 0, y, y / x)))
    angle = tl.where(x < 0, 3.141592653589793 - angle, angle)
    return tl.where(y < 0, -angle, angle)


@triton.jit
def arcsin(x: tensor) -> tensor:
    return arctan(x / tl.sqrt((1.0 - x) * (1.0 + x)))


@triton.jit
def arccos(x: tensor) -> tensor:
    return 2.0 * arctan(tl.sqrt((1.0 - x) / (1.0 + x)))
