"""Uniform and normal draws from a hash of the trial's key, the step and the unit.

A normal draw is the quantile of a uniform one u. As in Giles' erfinv, that is (u - 1/2) times a
polynomial in w = -log(4 u (1 - u)), which vectorises. One draw in a thousand is too far out for it.
"""

import ctypes
import math
from typing import Any

import numpy as np
from numba import float64, int64, uint64
from numba.extending import intrinsic

from ratesim.backends.cpu.operators.copies import load
from ratesim.backends.cpu.operators.maths import Value, fma, from_bits, polynomial, positive_log
from ratesim.backends.cpu.runtime.cache import callable_at, operator_address
from ratesim.backends.cpu.runtime.primitives import (
    ELEMENT,
    ELEMENTS,
    STEP,
    TILE,
    arrays_are_distinct,
    compiled,
    copy_numbers,
    inlined,
    pointer,
    shifted,
)
from ratesim.backends.cpu.runtime.team import share

_KEYS, _OUT, _SCRATCH, _STEPS, _TRIALS, _UNITS = range(6)
_STEP_STRIDE, _TRIAL_STRIDE, _FIRST, _UNIFORM, _FIRST_UNIT = range(6, 11)
_BLOCK = 256  # draws at a time: most blocks then have none in the tails
SCRATCH = 3 * _BLOCK  # words
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_WIDEST = 6.25  # the w up to which the polynomials hold
_TAIL = math.exp(-_WIDEST)

# Chebyshev interpolants, as powers of w - _WIDEST / 2. Their relative errors are 1e-8 and 4e-17.
_SINGLE = (
    4.677241420053186, 0.6792699142432431, -0.017065833092112327, -0.0020950123184267583,
    0.0005282353590326073, -3.9278423194550196e-05, -3.903156697574331e-06, 1.203956182963645e-06,
    -7.255729239079397e-08, -1.3032392360537143e-08, 1.9752832008069767e-09,
)  # fmt: skip
_DOUBLE = (
    4.677241420053186, 0.6792699174022778, -0.017065798354537514, -0.002095023138970764,
    0.0005281640990949132, -3.926570572865955e-05, -3.86213008102979e-06, 1.1977789738280351e-06,
    -8.222345771920401e-08, -1.1632361418234641e-08, 2.9732939407438165e-09, -1.531391677222886e-10,
    -3.670417501796957e-11, 7.440130809216707e-12, -2.296230119431586e-13, -1.1317209342491929e-13,
    1.8657458499696055e-14, -1.139351379435706e-16, -3.6817432283575694e-16, 4.405082983392989e-17,
    3.25275413180589e-18, -9.89837611118075e-19, -3.1494076975594577e-21, 9.166096396196052e-21,
)  # fmt: skip


def fill(out: np.ndarray, keys: np.ndarray, first_step: int, uniform: bool) -> None:
    """Write draws into (step, trial, unit), with a key for each trial. Releases the GIL."""
    if not out.size:
        return
    keys = np.ascontiguousarray(keys, np.uint64)
    assert out.shape[1] == len(keys)
    assert out.flags.writeable
    assert out.shape[2] == 1 or out.strides[2] == out.itemsize
    strides = [stride // out.itemsize for stride in out.strides[:2]]
    scratch = np.empty(SCRATCH + 8)
    addresses = keys.ctypes.data, out.ctypes.data, (scratch.ctypes.data + 63) // 64 * 64
    table = (ctypes.c_int64 * 11)(*addresses, *out.shape, *strides, first_step, uniform)
    callable_at(operator_address(draw, out.dtype))(table, None)


def _unary(body: Any) -> Any:
    def typed(context: Any, x: Any) -> Any:
        return x(x), lambda _, builder, __, arguments: body(Value(builder, arguments[0])).raw

    return intrinsic(typed)


_centred_w = _unary(lambda spread: spread.number(-_WIDEST / 2) - positive_log(spread))
_factor = _unary(lambda w: polynomial(w, _DOUBLE if w.is_double else _SINGLE))


@inlined
def _begin_mix(bits: Any) -> Any:
    """SplitMix64's finaliser, in two halves: two short loops are faster than one long one."""
    return (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)


@inlined
def _end_mix(bits: Any) -> Any:
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))


@compiled
def _counters(counters: Any, row_keys: Any, rows: int, width: int, skipped: Any) -> None:
    """Rows of one or two units, as in a decision circuit, are taken several at a time."""
    arrays_are_distinct()
    first = skipped + _GOLDEN
    if width == 1:
        for row in range(rows):
            counters[row] = _begin_mix(row_keys[row] + first)
    elif width == 2:
        for row in range(rows):
            counters[2 * row] = _begin_mix(row_keys[row] + first)
            counters[2 * row + 1] = _begin_mix(row_keys[row] + first + _GOLDEN)
    else:
        for row in range(rows):
            counter, place, n = row_keys[row] + first, shifted(counters, row * width), 0
            while n < width:  # which the compiler leaves plain, as suits short rows
                place[n] = _begin_mix(counter)
                counter, n = counter + _GOLDEN, n + 1


@compiled
def _uniforms(counters: Any, values: Any, spreads: Any, count: int, offset: float) -> None:
    """u - 1/2 + offset, and 4 u (1 - u), which keeps the tails' digits in single precision."""
    arrays_are_distinct()
    for n in range(count):
        bits = _end_mix(counters[n]) >> uint64(12) | uint64(0x3FF0000000000000)
        centred = from_bits(bits, 0.0) - 1.5 + 2.0**-53
        values[n] = centred + offset
        spreads[n] = fma(-4.0 * centred, centred, 1.0)


@compiled
def _normals(values: Any, spreads: Any, work: Any, count: int, zero: Any) -> None:
    arrays_are_distinct()
    far, tail = False, type(zero)(_TAIL)
    for n in range(count):
        work[n] = _centred_w(spreads[n])
        far |= spreads[n] < tail
    for n in range(count):
        work[n] = values[n] * _factor(work[n])
    if far:
        for n in range(count):
            if spreads[n] < tail:
                # Halley's method on the area beyond z, from its asymptotic form.
                area = float64(spreads[n]) / (2 + 4 * abs(float64(values[n])))
                z = -2 * math.log(area)
                z = math.sqrt(z - math.log(math.tau * z))
                for _ in range(3):
                    excess = math.erfc(z * 0.5**0.5) / 2 - area
                    step = excess * math.tau**0.5 * math.exp(z * z / 2)
                    z += step / (1 - z * step / 2)
                work[n] = z if values[n] > 0 else -z


@compiled
def draw(table: Any, run: Any, zero: Any) -> None:
    """A block is several short rows, or a part of a long one."""
    keys, out, units = pointer(table[_KEYS], uint64), pointer(table[_OUT], zero), table[_UNITS]
    counters, work = pointer(table[_SCRATCH], uint64), pointer(table[_SCRATCH], zero)
    values = pointer(table[_SCRATCH] + 8 * _BLOCK, zero)
    spreads = pointer(table[_SCRATCH] + 16 * _BLOCK, zero)
    row_keys = shifted(counters, _BLOCK)  # used up before the values are written
    drawn = values if table[_UNIFORM] else work
    trials, rows = table[_TRIALS], table[_STEPS] * table[_TRIALS]
    is_contiguous = table[_TRIAL_STRIDE] == units and table[_STEP_STRIDE] == trials * units
    height, step, trial = max(1, _BLOCK // units), 0, 0
    for top in range(0, rows, height):
        count, first_step, first_trial = min(height, rows - top), step, trial
        for left in range(0, units, _BLOCK):
            width, step, trial = min(_BLOCK, units - left), first_step, first_trial
            skipped = uint64(table[_FIRST_UNIT] + left) * _GOLDEN
            done = 0
            while done < count:  # step by step
                own, now = min(count - done, trials - trial), uint64(table[_FIRST] + step + 1)
                for n in range(own):
                    row_keys[done + n] = _end_mix(_begin_mix(keys[trial + n] + now * _GOLDEN))
                step, trial = (step + 1, 0) if trial + own == trials else (step, trial + own)
                done += own
            _counters(counters, row_keys, count, width, skipped)
            _uniforms(counters, values, spreads, count * width, 0.5 * table[_UNIFORM])
            if not table[_UNIFORM]:
                _normals(values, spreads, work, count * width, zero)
            if is_contiguous:
                copy_numbers(shifted(out, top * units + left), drawn, count * width)
                continue
            step, trial = first_step, first_trial
            for row in range(count):
                start = step * table[_STEP_STRIDE] + trial * table[_TRIAL_STRIDE] + left
                copy_numbers(shifted(out, start), shifted(drawn, row * width), width)
                step, trial = (step + 1, 0) if trial + 1 == trials else (step, trial + 1)


@compiled
def draw_block(a: Any, run: Any, zero: Any) -> None:
    """For a scan: block, size, the batch's keys, whether uniform, and scratch for `draw` and for
    its table.
    """
    table, size = pointer(a[6], int64), a[2]
    first, last = share(run[ELEMENTS] // run[TILE], run)
    table[_KEYS], table[_OUT] = a[3] + 8 * run[ELEMENT], a[0] + first * run[TILE] * a[1]
    table[_STEPS], table[_TRIALS], table[_UNITS] = last - first, run[TILE], size
    table[_STEP_STRIDE], table[_TRIAL_STRIDE] = run[TILE] * size, size
    table[_SCRATCH], table[_FIRST], table[_UNIFORM] = a[5], run[STEP] + first, a[4]
    draw(table, run, zero)


@compiled
def draw_or_load(a: Any, run: Any, zero: Any) -> None:
    """For a run: as for `load`, then whether uniform, scratch as above, and a number's
    bytes. With no data, each element's row is its key.
    """
    if a[0]:
        load(a, run, zero)
        return
    table, (first, last) = pointer(a[11], int64), share(a[8], run)
    table[_KEYS], table[_OUT] = a[1], a[6] + first * a[12]
    table[_STEPS], table[_TRIALS], table[_UNITS] = 1, run[ELEMENTS], last - first
    table[_STEP_STRIDE], table[_TRIAL_STRIDE] = run[ELEMENTS] * a[8], a[8]
    table[_SCRATCH], table[_FIRST], table[_UNIFORM] = a[10], run[STEP], a[9]
    table[_FIRST_UNIT] = first
    if last > first:
        draw(table, run, zero)
