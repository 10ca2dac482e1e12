"""Transcendental functions on vectors of float32 or float64, each within 4 ULP.

They do not depend on fused multiply-adds, though they are quicker with them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from repertory.executors.native import approximations as exact
from repertory.executors.native.approximations import fit, split
from repertory.executors.native.ir import Operand, Register, Variable
from repertory.executors.native.tiles import concatenate
from repertory.graph.tensors import FLOAT32, FLOAT64, INT32, INT64, DType

Pair = tuple[Any, Any]  # A rounded value, and what the rounding left out.


class _Format(NamedTuple):
    integer: DType
    digits: int  # Significant bits.
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this leaves a small number rounded to an integer, in the low bits."""
        return 1.5 * 2.0 ** (self.digits - 1)

    @property
    def overflow(self) -> float:
        return (self.bias + 1.25) * math.log(2)

    @property
    def underflow(self) -> float:
        return -(self.bias + self.digits) * math.log(2)


_FORMATS = {FLOAT32: _Format(INT32, 24, 127), FLOAT64: _Format(INT64, 53, 1023)}
_HALF_LN2 = 0.3467
_LOG_RANGE = 0.02944  # The largest s**2, where s = (m - 1) / (m + 1) and m is within sqrt(2) of 1.


def by_width(x: Register, single: Any, double: Any) -> Any:
    return single if x.dtype == FLOAT32 else double


def polynomial(x: Register, coefficients: Sequence[float]) -> Any:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.multiply_add(x, coefficient)
    return total


def _product(a: Register, b: Register) -> Pair:
    rounded = a * b
    if a.code.target.has_fma:
        return rounded, a.multiply_add(b, -rounded)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return rounded, a_high * b_high - rounded + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Register) -> Pair:
    scaled = x * (2.0 ** ((_FORMATS[x.dtype].digits + 1) // 2) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _sum(larger: Register, smaller: Register) -> Pair:
    rounded = larger + smaller
    return rounded, larger - rounded + smaller


def _ln2(x: Register) -> list[float]:
    """The first piece is short enough to be multiplied by any exponent exactly."""
    return split(exact.LN2, *by_width(x, (15, 24), (41, 53)))


def _reduce_by_ln2(x: Register) -> tuple[Any, Any, Any]:
    """x = n ln(2) + r + n * low. Gives n as a float, n in the low bits of an integer, and r."""
    form = _FORMATS[x.dtype]
    shifted = x.multiply_add(1 / math.log(2), form.rounder + form.bias)
    n = shifted - (form.rounder + form.bias)
    return n, shifted.reinterpret(form.integer), n.multiply_add(-_ln2(x)[0], x)


def _exp_tail(r: Register) -> Any:
    return polynomial(r, fit(exact.exp_tail, -_HALF_LN2, _HALF_LN2, by_width(r, 5, 11)))


def _power_of_two(biased: Register, dtype: DType) -> Any:
    return (biased << (_FORMATS[dtype].digits - 1)).reinterpret(dtype)


def _scale(x: Register, biased: Register, n: Register | None = None) -> Any:
    """x * 2**n. It may take two steps, as 2**n itself may be out of range."""
    if n is not None and _has_avx512(x) and x.lanes > 1:
        return _by_registers(_scale_register, x, n)
    bias = _FORMATS[x.dtype].bias
    both = biased + bias
    half = both.convert(np.dtype(f"u{x.dtype.itemsize}")) >> 1
    return x * _power_of_two(half, x.dtype) * _power_of_two(both - half, x.dtype)


def _exp_parts(x: Register) -> Pair:
    """exp(x) = (1 + p) * 2**n. Gives p and the biased n."""
    n, biased, r = _reduce_by_ln2(x)
    r = n.multiply_add(-_ln2(x)[1], r)
    return (r * r).multiply_add(_exp_tail(r), r), biased


def _exp_near_zero(r: Register) -> Any:
    return r.multiply_add(r.multiply_add(_exp_tail(r), 1), 1)


def _has_avx512(x: Register) -> bool:
    return x.code.target.vector_bytes == 64


def _by_registers(instruction: Callable[..., Register], *operands: Register) -> Register:
    """Apply what takes whole registers of AVX-512 to vectors of any length."""
    count, lanes = operands[0].lanes, 64 // operands[0].dtype.itemsize
    parts = []
    for start in range(0, count, lanes):
        picks = [lane if lane < count else start for lane in range(start, start + lanes)]
        parts.append(instruction(*(operand.shuffle(picks) for operand in operands)))
    return concatenate(parts).shuffle(range(count))


def _scale_register(x: Register, n: Register) -> Any:
    """x * 2**floor(n)"""
    code, name = x.code, f"llvm.x86.avx512.mask.scalef.{by_width(x, 'ps', 'pd')}.512"
    options = [code.constant(-1, np.dtype(f"i{x.lanes // 8}")), code.constant(4, INT32)]
    return code.call(name, [x, n, x.like(0), *options], x.dtype, x.lanes)


def _look_up_root(x: Register) -> Any:
    """2**(i / count), where i is in the low bits, and two registers hold `count` numbers."""
    code, roots = x.code, exact.roots_of_two(2 * x.lanes)
    low, high = code.vector(roots[: x.lanes], x.dtype), code.vector(roots[x.lanes :], x.dtype)
    # LLVM miscompiles its own intrinsic for this when only two lanes of the result are used.
    text = f'asm "vpermi2{by_width(x, "ps", "pd")} $3, $2, $0", "=v,0,v,v"({x}, {low}, {high})'
    return code.assign(f"call {x.type} {text} nounwind memory(none)", x.dtype, x.lanes)


def _exp_by_table(x: Register) -> Register:
    """Here n is a multiple of 1 / count, which leaves so little that a few terms are enough."""
    form, count = _FORMATS[x.dtype], 128 // x.dtype.itemsize
    shifted = x.multiply_add(1 / math.log(2), form.rounder / count)
    n, r = shifted - form.rounder / count, x
    for piece in split(exact.LN2, form.digits, form.digits):
        r = n.multiply_add(-piece, r)
    root, reach = _by_registers(_look_up_root, shifted), _HALF_LN2 / count
    slope = polynomial(r, fit(exact.exp_slope, -reach, reach, by_width(x, 3, 6)))
    return _by_registers(_scale_register, (root * r).multiply_add(slope, root), n)


def _exp_up_to_overflow(x: Register) -> Any:
    vanishes = x < _FORMATS[x.dtype].underflow  # Underflowing is very slow on some processors.
    if _has_avx512(x):
        return vanishes.select(0, _exp_by_table(x))
    n, biased, r = _reduce_by_ln2(x)
    near_one = _exp_near_zero(n.multiply_add(-_ln2(x)[1], r))
    return _scale(vanishes.select(0, near_one), vanishes.select(0, biased))


def exp(x: Register) -> Any:
    return _exp_up_to_overflow(x.at_most(_FORMATS[x.dtype].overflow))


def half_exp(x: Register) -> Any:
    """Of a size. It overflows only where the result does."""
    p, biased = _exp_parts(x.at_most(_FORMATS[x.dtype].overflow + 1))
    return _scale(p + 1, biased - 1)


def exp2(x: Register) -> Any:
    form = _FORMATS[x.dtype]
    x = x.at_most(form.bias + 2).at_least(-(form.bias + form.digits + 1))
    shifted = x + (form.rounder + form.bias)
    r = (x - (shifted - (form.rounder + form.bias))) * math.log(2)
    return _scale(_exp_near_zero(r), shifted.reinterpret(form.integer))


def expm1(x: Register) -> Any:
    p, biased = _exp_parts(x.at_most(_FORMATS[x.dtype].overflow).at_least(-50))
    half = _power_of_two(biased - 1, x.dtype)
    return (x.intrinsic("fabs") < 2.0**-60).select(x, half.multiply_add(p, half - 0.5) * 2)


def tanh(x: Register) -> Any:
    size = x.intrinsic("fabs").at_most(20)
    p, biased = _exp_parts(size + size)
    power = _power_of_two(biased, x.dtype)
    grown = power.multiply_add(p, power - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sigmoid(x: Register) -> Any:
    small = _exp_up_to_overflow(-x.intrinsic("fabs"))
    return (x < 0).select(small, 1) / (small + 1)


def _log_parts(x: Register) -> Pair:
    """A positive x = (1 + f) * 2**n, with 1 + f within a factor of sqrt(2) of 1. Gives f and n."""
    form = _FORMATS[x.dtype]
    shift = form.digits - 1
    is_denormal = x < 2.0 ** (1 - form.bias)
    bits = is_denormal.select(x * 2.0**form.digits, x).reinterpret(form.integer)
    root_half = int((form.bias - 2 + math.sqrt(2)) * 2**shift)
    moved = bits + ((form.bias << shift) - root_half)
    f = ((moved & (2**shift - 1)) + root_half).reinterpret(x.dtype) - 1
    # The exponent becomes the low bits of a float, as few processors convert int64 vectors.
    exponent = ((moved >> shift) | ((form.bias + shift) << shift)).reinterpret(x.dtype)
    base = 2.0**shift + form.bias
    return f, exponent - is_denormal.select(x.like(base + form.digits), base)


def _log_near_one(f: Register, small: Operand) -> Any:
    """log(1 + f) + small"""
    s = f / (f + 2)
    z = s * s
    tail = polynomial(z, fit(exact.log_tail, 0, _LOG_RANGE, by_width(f, 3, 7)))
    return s.multiply_add(z.multiply_add(tail, -f), small) + f


def _finite_log(x: Register, correction: Operand = None) -> Any:
    (f, n), (high, low) = _log_parts(x), _ln2(x)
    small = n * low if correction is None else n.multiply_add(low, correction)
    return n.multiply_add(high, _log_near_one(f, small))


def _with_log_limits(x: Register, finite: Register) -> Any:
    limit = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(finite, limit)


def log(x: Register) -> Any:
    return _with_log_limits(x, _finite_log(x))


def log2(x: Register) -> Any:
    f, n = _log_parts(x)
    return _with_log_limits(x, _log_near_one(f, 0).multiply_add(1 / math.log(2), n))


def log10(x: Register) -> Any:
    """It has bits to spare, so that a power of ten gives an integer."""
    high, low = split(exact.LOG10_E, *[_FORMATS[x.dtype].digits] * 2)
    logarithm, log_error = _precise_log(x)
    rounded, error = _product(logarithm, x.like(high))
    return _with_log_limits(x, rounded + (error + (logarithm * low + log_error * high)))


def log1p(x: Register) -> Any:
    rounded = x + 1
    finite = _finite_log(rounded, (x - (rounded - 1)) / rounded)
    return x.equals(0).select(x, _with_log_limits(rounded, finite))


def erf(x: Register) -> Any:
    saturated = by_width(x, 4.0, 6.0)
    size = x.intrinsic("fabs").at_most(saturated)
    tail = polynomial(size * size, fit(exact.erf_tail, 0, 1, by_width(x, 7, 13)))
    logarithm = polynomial(size - 1, fit(exact.log_erfc, 1, saturated, by_width(x, 8, 24), 1))
    p, biased = _exp_parts(logarithm)
    far = (p + 1).multiply_add(-_power_of_two(biased, x.dtype), 1)
    return (size < 1).select(size.multiply_add(tail, size), far).intrinsic("copysign", x)


def erfc(x: Register) -> Any:
    largest, centre = by_width(x, 10.25, 27.5), exact.ERFC_CENTRE
    size = x.intrinsic("fabs").at_most(largest)
    t = (size * 2) / (size + centre) - 1
    high = (largest - centre) / (largest + centre)
    tail = polynomial(t, fit(exact.erfc_tail, -1, high, by_width(x, 11, 26)))
    square, square_error = _product(size, size)
    p, biased = _exp_parts(-square)
    divisor = size.multiply_add(2, 1)
    divisor_error = size.multiply_add(2, 1 - divisor)
    # Every small term is added before the one rounding near 1.
    inverse = 1 / divisor
    excess = p.multiply_add(tail, tail) + p
    excess = (excess + 1).multiply_add(-divisor_error.multiply_add(inverse, square_error), excess)
    positive = _scale(inverse.multiply_add(excess, inverse), biased)
    return x.equals(0).select(1, (x < 0).select(2 - positive, positive))


def sin(x: Register) -> Any:
    return x.equals(0).select(x, _circular("sin", x, functools.partial(_sine, 0)))


def cos(x: Register) -> Any:
    return _circular("cos", x, functools.partial(_sine, 1))


def tan(x: Register) -> Any:
    return x.equals(0).select(x, _circular("tan", x, _tangent))


def _sine(quarter_turns: int, sine: Register, cosine: Register, quadrant: Register) -> Any:
    quadrant += quarter_turns
    value = (quadrant & 1).equals(0).select(sine, cosine).reinterpret(quadrant.dtype)
    return (value ^ (quadrant & 2) << (8 * sine.dtype.itemsize - 2)).reinterpret(sine.dtype)


def _tangent(sine: Register, cosine: Register, quadrant: Register) -> Any:
    is_even = (quadrant & 1).equals(0)
    return is_even.select(sine, -cosine) / is_even.select(cosine, sine)


def _circular(name: str, x: Register, combine: Callable[..., Any]) -> Any:
    """`combine` gets the sine and cosine of what is left after whole quarter turns, and those."""
    form = _FORMATS[x.dtype]
    if x.code.target.has_fma:
        limit, widths = by_width(x, 2.0**17, 2.0**40), [form.digits] * 3
    else:  # Short pieces have exact products.
        limit, widths = by_width(x, (2.0**12, [12, 12, 12, 24]), (2.0**23, [30, 30, 30, 53]))
    shifted = x.multiply_add(2 / math.pi, form.rounder)
    n, r = shifted - form.rounder, x
    for piece in split(exact.PI / 2, *widths):
        r = n.multiply_add(-piece, r)
    z = r * r
    sine = (r * z).multiply_add(polynomial(z, fit(exact.sin_tail, 0, 0.64, by_width(x, 3, 7))), r)
    cosine = z.multiply_add(polynomial(z, fit(exact.cos_tail, 0, 0.64, by_width(x, 4, 7))), 1)
    result = Variable(combine(sine, cosine, shifted.reinterpret(form.integer)))
    is_large = x.intrinsic("fabs") > limit
    with x.code.when(is_large.any(), rarely=True):
        result.set(is_large.select(from_c_library(name, x), result.get()))
    return result.get()


def from_c_library(name: str, *operands: Register) -> Any:
    """Call a function of doubles for each lane."""
    code, lanes = operands[0].code, operands[0].lanes
    slots = [code.allocate(f"[{lanes} x double]") for _ in operands]
    for operand, slot in zip(operands, slots, strict=True):
        code.store(operand.convert(FLOAT64), slot)
    with code.loop(0, lanes) as lane:
        given = [code.load(slot, FLOAT64, lane) for slot in slots]
        code.store(code.call(name, given, FLOAT64), slots[0], lane)
    return code.load(slots[0], FLOAT64, lanes=lanes).convert(operands[0].dtype)


def _precise_log(x: Register) -> Pair:
    f, n = _log_parts(x)
    digits, inverse = _FORMATS[x.dtype].digits, 2 / (f + 2)
    t = f * inverse  # The logarithm of 1 + f is t + t**3 / 12 + ...
    back, back_error = _product(t, f * 0.5)
    t_error = (f - t - back - back_error) * inverse
    z, z_error = _product(t, t)
    cube, cube_error = _product(z, t)
    twelfth, twelfth_error = split(Fraction(1, 12), digits, digits)
    tail, tail_error = _product(cube, f.like(twelfth))
    far = polynomial(z, fit(exact.log_far_tail, 0, 4 * _LOG_RANGE, by_width(x, 3, 8)))
    small = cube.multiply_add(z.multiply_add(far, twelfth_error), tail_error)
    small = z_error.multiply_add(t, cube_error).multiply_add(twelfth, small)
    small = polynomial(z, [1, 1 / 4, 1 / 16]).multiply_add(t_error, small)
    high, low = _ln2(x)
    head, head_error = _sum(n * high, t)
    total, total_error = _sum(head, tail)
    return _sum(total, n.multiply_add(low, small) + (total_error + head_error))


def _positive_power(x: Register, y: Register) -> Any:
    """For a finite x. The logarithm needs about ten more bits than the result has."""
    form = _FORMATS[x.dtype]
    y = y.at_most(2.0**70).at_least(-(2.0**70))
    logarithm, log_error = _precise_log(x)
    exponent, error = _product(logarithm, y)
    clamped = exponent.at_most(form.overflow).at_least(form.underflow)
    n, biased, r = _reduce_by_ln2(clamped)
    error = clamped.equals(exponent).select(log_error.multiply_add(y, error), 0)
    r, r_error = _sum(r, n.multiply_add(-_ln2(x)[1], error))
    head, head_error = _sum(r.like(1), r)
    small = (r * r).multiply_add(_exp_tail(r), r_error.multiply_add(head, head_error))
    return _scale(head + small, biased, n)


def power(x: Register, y: Register) -> Any:
    """With C's special cases."""
    size = x.intrinsic("fabs")
    limit = (size.equals(0) ^ (y < 0)).select(0, x.like(math.inf))
    result = (size.equals(0) | size.equals(math.inf)).select(limit, _positive_power(size, y))
    is_integer = y.intrinsic("trunc").equals(y)
    is_odd = is_integer & (y * 0.5).intrinsic("trunc").differs(y * 0.5)
    result = size.equals(1).select(1, result)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    is_undefined = x.differs(x) | y.differs(y) | ((x < 0) & (x > -math.inf) & ~is_integer)
    return (x.equals(1) | y.equals(0)).select(1, is_undefined.select(math.nan, result))
