"""Polynomials and split constants, worked out in decimal arithmetic when they are first needed."""

from __future__ import annotations

import decimal
import functools
import itertools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

_CONTEXT = decimal.Context(prec=90)

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
LN2 = Fraction(_CONTEXT.ln(2))
LOG10_E = 1 / Fraction(_CONTEXT.ln(10))
ERFC_CENTRE = 2


@functools.cache
def fit(
    function: Callable[[Decimal], Decimal], low: float, high: float, terms: int, origin: float = 0
) -> tuple[float, ...]:
    """Interpolate at Chebyshev's nodes. Coefficient `i` goes with `(x - origin) ** i`."""
    angles = [math.pi * (i + 0.5) / terms for i in range(terms)]
    with decimal.localcontext(_CONTEXT):
        nodes = [Decimal((high + low) / 2 + (high - low) / 2 * math.cos(a)) for a in angles]
        differences = [function(node) for node in nodes]
        for order in range(1, terms):
            for i in reversed(range(order, terms)):
                rise = differences[i] - differences[i - 1]
                differences[i] = rise / (nodes[i] - nodes[i - order])
        coefficients: list[Decimal] = []
        for node, difference in zip(nodes[::-1], differences[::-1], strict=True):
            pairs = zip([difference, *coefficients], [*coefficients, Decimal(0)], strict=True)
            coefficients = [lower - same * (node - Decimal(origin)) for lower, same in pairs]
    return tuple(map(float, coefficients))


def split(value: Fraction, *widths: int) -> list[float]:
    """Floats of these numbers of significant bits, whose sum approaches `value`."""
    pieces = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        pieces.append(round(value / unit) * unit)
        value -= pieces[-1]
    return [float(piece) for piece in pieces]


def _series(first: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    total = term = first
    for i in itertools.count(1):
        term *= ratio(i)
        if total + term == total:
            break
        total += term
    return total


def exp_tail(r: Decimal) -> Decimal:
    """(exp(r) - 1 - r) / r**2"""
    return _series(Decimal(1) / 2, lambda i: r / (i + 2))


def exp_slope(r: Decimal) -> Decimal:
    """(exp(r) - 1) / r"""
    return 1 + r * exp_tail(r)


@functools.cache
def roots_of_two(count: int) -> list[float]:
    return [float(_CONTEXT.power(2, _CONTEXT.divide(i, count))) for i in range(count)]


def log_tail(z: Decimal) -> Decimal:
    """(2 atanh(s) - 2s) / s**3, where z is s**2"""
    return _series(Decimal(2) / 3, lambda i: z * (2 * i + 1) / (2 * i + 3))


def log_far_tail(z: Decimal) -> Decimal:
    """(2 atanh(t / 2) - t - t**3 / 12) / t**5, where z is t**2"""
    return (log_tail(z / 4) / 8 - Decimal(1) / 12) / z


def sin_tail(z: Decimal) -> Decimal:
    """(sin(r) - r) / r**3, where z is r**2"""
    return _series(Decimal(-1) / 6, lambda i: -z / ((2 * i + 2) * (2 * i + 3)))


def cos_tail(z: Decimal) -> Decimal:
    """(cos(r) - 1) / r**2, where z is r**2"""
    return _series(Decimal(-1) / 2, lambda i: -z / ((2 * i + 1) * (2 * i + 2)))


def sinh_tail(z: Decimal) -> Decimal:
    """(sinh(r) - r) / r**3, where z is r**2"""
    return -sin_tail(-z)


def asin_tail(z: Decimal) -> Decimal:
    """(asin(r) - r) / r**3, where z is r**2"""
    return _series(Decimal(1) / 6, lambda i: z * (2 * i + 1) ** 2 / ((2 * i + 2) * (2 * i + 3)))


def atan_tail(z: Decimal) -> Decimal:
    """(atan(r) - r) / r**3, where z is r**2, by Euler's series."""
    return (_series(1 / (1 + z), lambda i: 2 * i * z / ((2 * i + 1) * (1 + z))) - 1) / z


def erf_tail(z: Decimal) -> Decimal:
    """erf(x) / x - 1, where z is x**2"""
    return _series(2 / _root_pi(), lambda i: 2 * z / (2 * i + 1)) * (-z).exp() - 1


def log_erfc(x: Decimal) -> Decimal:
    return _scaled_erfc(x).ln() - x * x


def erfc_tail(t: Decimal) -> Decimal:
    """(1 + 2x) exp(x**2) erfc(x) - 1, where t is (x - ERFC_CENTRE) / (x + ERFC_CENTRE)"""
    x = ERFC_CENTRE * (1 + t) / (1 - t)
    return (1 + 2 * x) * _scaled_erfc(x) - 1


def _scaled_erfc(x: Decimal) -> Decimal:
    if x < 7:
        return (x * x).exp() * (1 - x * (erf_tail(x * x) + 1))
    fraction = x
    for depth in range(60, 0, -1):  # Laplace's continued fraction.
        fraction = x + depth / (2 * fraction)
    return 1 / (fraction * _root_pi())


def _root_pi() -> Decimal:
    return (Decimal(PI.numerator) / PI.denominator).sqrt()
