"""Hyperbolic and inverse functions, built on those of `transcendental`. Each is within 4 ULP."""

from __future__ import annotations

import math
from typing import Any

from repertory.executors.native import approximations as exact
from repertory.executors.native.approximations import fit
from repertory.executors.native.ir import Register
from repertory.executors.native.transcendental import by_width, half_exp, log1p, polynomial
from repertory.graph.tensors import FLOAT32, FLOAT64

_HUGE = 2.0**54  # Beside this, 1 is lost, though its square is still a float32.


def _size(x: Register) -> Register:
    return x.intrinsic("fabs")


def has_sign_bit(x: Register) -> Any:
    return x.like(1).intrinsic("copysign", x) < 0


def _odd_series(x: Register, coefficients: Any) -> Any:
    square = x * x
    return (x * square).multiply_add(polynomial(square, coefficients), x)


def atan2(y: Register, x: Register) -> Any:
    is_steep = _size(y) > _size(x)
    short, long = is_steep.select(_size(x), _size(y)), is_steep.select(_size(y), _size(x))
    angle = _odd_series(short / long, fit(exact.atan_tail, 0, 1, by_width(x, 9, 21)))
    angle = short.equals(long).select(long.equals(0).select(long, math.pi / 4), angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return has_sign_bit(x).select(math.pi - angle, angle).intrinsic("copysign", y)


def atan(x: Register) -> Any:
    return atan2(x, x.like(1))


def _small_arcsine(x: Register) -> tuple[Any, Any]:
    """Whether `x` is over a half in size, and asin of x if not, or else of sqrt((1 - |x|) / 2)."""
    is_large = _size(x) > 0.5
    small = is_large.select(((1 - _size(x)) * 0.5).intrinsic("sqrt"), x)
    return is_large, _odd_series(small, fit(exact.asin_tail, 0, 0.25, by_width(x, 5, 13)))


def asin(x: Register) -> Any:
    is_large, angle = _small_arcsine(x)
    return is_large.select(math.pi / 2 - 2 * angle, angle).intrinsic("copysign", x)


def acos(x: Register) -> Any:
    is_large, angle = _small_arcsine(x)
    return is_large.select((x < 0).select(math.pi - 2 * angle, 2 * angle), math.pi / 2 - angle)


def sinh(x: Register) -> Any:
    near = _odd_series(_size(x), fit(exact.sinh_tail, 0, 1, by_width(x, 3, 7)))
    half = half_exp(_size(x))
    return (_size(x) < 1).select(near, half - 0.25 / half).intrinsic("copysign", x)


def cosh(x: Register) -> Any:
    half = half_exp(_size(x))
    return half + 0.25 / half


def _log_of_double_if_huge(x: Register, less_one: Register) -> Any:
    is_huge = x > _HUGE
    return log1p(is_huge.select(x, less_one)) + is_huge.select(x.like(math.log(2)), 0)


def asinh(x: Register) -> Any:
    size = _size(x)
    beyond = size * size / (1 + size.multiply_add(size, 1).intrinsic("sqrt"))
    return _log_of_double_if_huge(size, size + beyond).intrinsic("copysign", x)


def acosh(x: Register) -> Any:
    excess = x - 1
    root = excess.multiply_add(excess, 2 * excess).intrinsic("sqrt")
    return (x < 1).select(math.nan, _log_of_double_if_huge(x, excess + root))


def atanh(x: Register) -> Any:
    size = _size(x)
    return (log1p(2 * size / (1 - size)) * 0.5).intrinsic("copysign", x)


def hypot(x: Register, y: Register) -> Any:
    is_infinite = _size(x).equals(math.inf) | _size(y).equals(math.inf)
    scale: Any = 1
    if x.dtype != FLOAT32:  # A double has room for the square of any single.
        total = _size(x) + _size(y)
        scale = (total > 2.0**500).select(
            2.0**-600, (total < 2.0**-500).select(2.0**600, x.like(1))
        )
    a, b = (side.convert(FLOAT64) * scale for side in (x, y))
    length = a.multiply_add(a, b * b).intrinsic("sqrt") / scale
    return is_infinite.select(math.inf, length.convert(x.dtype))
