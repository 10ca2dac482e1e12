"""Arithmetic on vectors of complex numbers. It takes NumPy's steps, and so has its roundings."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.executors.native import transcendental
from repertory.executors.native.ir import Register


def real(z: Register) -> Register:
    return z.flat.shuffle(range(0, 2 * z.lanes, 2))


def imaginary(z: Register) -> Register:
    return z.flat.shuffle(range(1, 2 * z.lanes, 2))


def join(x: Register, y: Register) -> Register:
    picks = [lane + part for lane in range(x.lanes) for part in (0, x.lanes)]
    return x.shuffle(picks, y).paired(np.result_type(x.dtype, np.complex64))


def conjugate(z: Register) -> Register:
    return join(real(z), -imaginary(z))


def multiply(z: Register, w: Register) -> Register:
    a, b, c, d = real(z), imaginary(z), real(w), imaginary(w)
    return join(a.multiply_add(c, -(b * d)), a.multiply_add(d, b * c))


def divide(z: Register, w: Register) -> Register:
    """Smith's method, which does not overflow on the way."""
    a, b, c, d = real(z), imaginary(z), real(w), imaginary(w)
    is_wide, is_zero = abs(c) >= abs(d), c.equals(0) & d.equals(0)
    long, short = is_wide.select(c, d), is_wide.select(d, c)
    ratio = is_zero.select(0, short / long)
    scale = is_zero.select(math.inf, 1 / (long + short * ratio))
    x = is_wide.select(a + b * ratio, a * ratio + b)
    y = is_wide.select(b - a * ratio, b * ratio - a)
    return join(is_zero.select(a, x) * scale, is_zero.select(b, y) * scale)


def size(z: Register) -> Any:
    x, y = abs(real(z)), abs(imaginary(z))
    long, short = (x > y).select(x, y), (x > y).select(y, x)
    ratio = short.equals(0).select(0, short / long)
    length = ratio.multiply_add(ratio, 1).intrinsic("sqrt") * long
    return (x.equals(math.inf) | y.equals(math.inf)).select(math.inf, length)


def equal(z: Register, w: Register) -> Any:
    return real(z).equals(real(w)) & imaginary(z).equals(imaginary(w))


def exp(z: Register) -> Register:
    length, angle = transcendental.exp(real(z)), imaginary(z)
    return join(length * transcendental.cos(angle), length * transcendental.sin(angle))


def is_beyond_exp(z: Register) -> Any:
    """C's special cases, which `exp` leaves to NumPy."""
    limit = math.log(np.finfo(z.dtype).max)
    return ~((real(z) < limit) & (abs(imaginary(z)) < math.inf))
