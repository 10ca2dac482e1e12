"""The error function, the gamma function and their relatives, none of which NumPy has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from repertory.graph.attrs import AttrDef
from repertory.graph.op import register
from repertory.graph.tensors import FLOAT32, FLOAT64, FLOATING, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import UNARY, Elementwise
from repertory.kernels.transcendental import Analytic

_KNOTS_PER_UNIT = 256
_ERF_SATURATES = 6  # Beyond this, erf rounds to one.
_ERFC_UNDERFLOWS = {FLOAT32: 11, FLOAT64: 28}
_ELEMENTS_IN_CACHE = 8192
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4...
_TERMS_BEFORE_ASYMPTOTIC = 12


@functools.cache
def _taylor_table(is_complement: bool, dtype: DType) -> Array:
    """Row n has the nth Taylor coefficient of erf or erfc at each knot, in units of the spacing.

    The degrees keep the truncation error below half a unit in the last place.
    """
    if is_complement:
        function, end, degree = math.erfc, _ERFC_UNDERFLOWS[dtype], 4 if dtype == FLOAT32 else 10
    else:
        function, end, degree = math.erf, _ERF_SATURATES, 3 if dtype == FLOAT32 else 6
    steps = np.arange(-_ERF_SATURATES * _KNOTS_PER_UNIT, end * _KNOTS_PER_UNIT + 1)
    knots = steps / _KNOTS_PER_UNIT
    rows = [_each(function, knots)]
    with np.errstate(under="ignore"):
        # Each derivative is the first one times a Hermite polynomial.
        earlier, derivative = 0, _ERF_SLOPE * np.exp(-knots * knots) * (-1) ** is_complement
        for order in range(1, degree + 1):
            rows.append(derivative / (math.factorial(order) * float(_KNOTS_PER_UNIT) ** order))
            earlier, derivative = derivative, -2 * (knots * derivative + (order - 1) * earlier)
        return np.array(rows, dtype)


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, np.ravel(x).tolist()), FLOAT64, x.size).reshape(x.shape)


def _error_function(xp: ArrayNamespace, x: Array, is_complement: bool) -> Array:
    """Sum the Taylor series about the nearest knot."""
    table = _taylor_table(is_complement, x.dtype)
    origin = _ERF_SATURATES * _KNOTS_PER_UNIT
    scaled = xp.minimum(xp.maximum(x * _KNOTS_PER_UNIT, -origin), table.shape[1] - origin - 1)
    nearest = xp.rint(scaled)
    offset = scaled - nearest
    knots = (nearest + origin).astype(np.intp)
    total, *rest = xp.asarray(table).take(knots, axis=1, mode="clip")[::-1]
    for coefficient in rest:
        total = total * offset + coefficient
    return total if is_complement else xp.copysign(total, x)


@register("Erf", UNARY, T=FLOATING)
class Erf(Analytic):
    is_complement: ClassVar[bool] = False

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        wide = x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32, copy=False)
        if xp is not np or x.size <= _ELEMENTS_IN_CACHE:
            return _error_function(xp, wide, self.is_complement).astype(x.dtype, copy=False)
        flat, result = wide.reshape(-1), np.empty(x.size, x.dtype)
        for start in range(0, x.size, _ELEMENTS_IN_CACHE):
            part = slice(start, start + _ELEMENTS_IN_CACHE)
            result[part] = _error_function(np, flat[part], self.is_complement)
        return result.reshape(x.shape)

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Exp(-(x * x)) * (-_ERF_SLOPE if self.is_complement else _ERF_SLOPE)


@register("Erfc", UNARY, T=FLOATING)
class Erfc(Erf):
    is_complement = True


class InDoublePrecision(Elementwise):
    portable = False

    def evaluate(self, *inputs: Array) -> Array:
        raise NotImplementedError

    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> Array:
        result = self.evaluate(*[np.asarray(x, FLOAT64) for x in inputs])
        return result.astype(self.output_dtypes[0], copy=False)


def _normal_quantile(p: Array) -> Array:
    import statistics  # It is slow to import, and rarely needed.

    is_inside = (p > 0) & (p < 1)
    quantiles = _each(statistics.NormalDist().inv_cdf, np.where(is_inside, p, 0.5))
    return np.select([is_inside, p == 0, p == 1], [quantiles, -np.inf, np.inf], np.nan)


@register("Ndtri", UNARY, T=FLOATING)
class Ndtri(InDoublePrecision, Analytic):
    def evaluate(self, p: Array) -> Array:
        return _normal_quantile(p)

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Exp(y * y * 0.5) * math.sqrt(2 * math.pi)


@register("Erfinv", UNARY, T=FLOATING)
class Erfinv(InDoublePrecision, Analytic):
    def evaluate(self, x: Array) -> Array:
        rough = np.copysign(_normal_quantile((1 - np.abs(x)) / 2) / math.sqrt(2), x)
        # 1 - x has lost the digits of a small x. One step of Newton's method restores them.
        step = (_error_function(np, rough, False) - x) * np.exp(rough * rough) / _ERF_SLOPE
        return np.where(np.abs(x) < 0.5, rough - step, rough)

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Exp(y * y) / _ERF_SLOPE


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == np.floor(x))


def log_gamma(x: Array) -> Array:
    is_infinite = _is_pole(x) | (x > 2.55e305)  # There, math.lgamma raises.
    return np.where(is_infinite, np.inf, _each(math.lgamma, np.where(is_infinite, 1, x)))


@register("Lgamma", UNARY, T=FLOATING)
class Lgamma(InDoublePrecision, Analytic):
    def evaluate(self, x: Array) -> Array:
        return log_gamma(x)

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Digamma(x)


def _digamma(x: Array) -> Array:
    positive = np.where(x < 0, 1 - x, x)
    far = positive + _TERMS_BEFORE_ASYMPTOTIC
    total = np.log(far) - 0.5 / far
    for n, bernoulli in enumerate(_BERNOULLI, 1):
        total -= bernoulli / (2 * n) * far ** (-2 * n)
    for step in reversed(range(_TERMS_BEFORE_ASYMPTOTIC)):
        total -= 1 / (positive + step)
    reflected = total - math.pi / np.tan(math.pi * (x - np.rint(x)))
    return np.select([x == 0, _is_pole(x), x < 0], [-np.inf, np.nan, reflected], total)


def _zeta_of_positive(s: Array, q: Array) -> Array:
    """The sum of (q + k) ** -s over k, by the Euler-Maclaurin formula."""
    far = q + _TERMS_BEFORE_ASYMPTOTIC
    total = far ** (1 - s) / (s - 1) + far**-s / 2
    term = s * far ** (-s - 1) / 2
    for n, bernoulli in enumerate(_BERNOULLI, 1):
        total += bernoulli * term
        term = term * (s + 2 * n - 1) * (s + 2 * n) / ((2 * n + 1) * (2 * n + 2) * far * far)
    for step in reversed(range(_TERMS_BEFORE_ASYMPTOTIC)):
        total += (q + step) ** -s
    return total


def _zeta(s: Array, q: Array) -> Array:
    total = _zeta_of_positive(s, np.where(q < 0, q % 1, q))
    if (q < 0).any():  # The terms below zero are the difference of two sums above it.
        below = _zeta_of_positive(s, -q % 1) - _zeta_of_positive(s, 1 - q)
        total += np.where(q < 0, (-1.0) ** s * below, 0)
    at_pole = np.where(s % 2 == 0, np.inf, np.nan)
    return np.select([s == 1, s < 1, _is_pole(q)], [np.inf, np.nan, at_pole], total)


@register("Digamma", UNARY, T=FLOATING)
class Digamma(InDoublePrecision, Analytic):
    def evaluate(self, x: Array) -> Array:
        return _digamma(x)

    def slope(self, x: Value, y: Value) -> Any:
        return ops.Zeta(2, x)


@register("Zeta", "x: T, q: T -> z: T", T=FLOATING)
class Zeta(InDoublePrecision):
    """Hurwitz's function. As in TensorFlow, only `q` has a gradient."""

    def evaluate(self, s: Array, q: Array) -> Array:
        return _zeta(s, q)

    def gradient(self, dz: Value, z: Value, s: Value, q: Value) -> tuple[None, Value]:
        return None, unbroadcast(dz * -s * ops.Zeta(s + 1, q), q)


@register("Polygamma", "a: T, x: T -> z: T", T=FLOATING)
class Polygamma(InDoublePrecision):
    def evaluate(self, order: Array, x: Array) -> Array:
        is_valid = _is_pole(-order) & (order <= 170)  # The next factorial overflows.
        factorial = _each(math.gamma, np.where(is_valid, order + 1, np.nan))
        derivative = (-1.0) ** (order + 1) * factorial * _zeta(order + 1, x)
        return np.where(order == 0, _digamma(x), derivative)

    def gradient(self, dz: Value, z: Value, order: Value, x: Value) -> tuple[None, Value]:
        return None, unbroadcast(dz * ops.Polygamma(order + 1, x), x)


@register("NextAfter", "x1: T, x2: T -> output: T", T=AttrDef("T", "type", FLOAT32, FLOATING))
class NextAfter(Elementwise):
    ufunc = "nextafter"

    def gradient(self, dz: Value, z: Value, x: Value, towards: Value) -> tuple[Value]:
        return (unbroadcast(dz, x),)
