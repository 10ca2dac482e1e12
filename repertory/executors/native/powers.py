"""Powers. A constant exponent that is whole, or half of a whole number, needs no logarithm."""

from __future__ import annotations

import math
from typing import Any

from repertory.executors.native import transcendental
from repertory.executors.native.ir import Register, Variable
from repertory.executors.native.transcendental import Pair

_MAX_MULTIPLIED = 32


def of_integers(x: Register, y: Register) -> Any:
    if y.known is not None and y.known >= 0:
        return _repeated_product(x, int(y.known))
    result, base, exponent = Variable(x.like(1)), Variable(x), Variable(y.at_least(0))
    with x.code.repeat() as done:
        x.code.jump_if(~exponent.get().differs(0).any(), done)
        result.set(result.get() * (exponent.get() & 1).differs(0).select(base.get(), 1))
        base.set(base.get() * base.get())
        exponent.set(exponent.get() >> 1)
    return result.get()


def _repeated_product(x: Register, count: int) -> Any:
    if count < 2:
        return x if count else x.like(1)
    root = _repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


def of_floats(x: Register, y: Register) -> Any:
    if y.known in (0, 1, 2, 3, 4):
        return _repeated_product(x, int(y.known))
    if y.known == 0.5:  # NumPy takes this short cut too, which differs at -0 and -inf.
        return x.intrinsic("sqrt")
    is_small = y.known is not None and abs(y.known) <= _MAX_MULTIPLIED
    if y.known != -1 and not (is_small and y.known % 0.5 == 0 and x.code.target.has_fma):
        return transcendental.power(x, y)
    if y.known % 1 == 0:
        return _whole_power(x, int(y.known))
    x = x.equals(-math.inf).select(math.inf, x + 0.0)  # Their powers are those of inf and 0.
    whole, root = _whole_power(x, int(y.known)), x.intrinsic("sqrt")
    return whole * root if y.known > 0 else whole / root


def _whole_power(x: Register, count: int) -> Any:
    """Rounded about once, as each product carries its error along."""
    if -1 <= count <= 2:
        return 1 / x if count < 0 else _repeated_product(x, count)
    base: Pair = x, x.like(0)
    if count < 0:
        inverse = 1 / x
        base = inverse, inverse.multiply_add(-x, 1) * inverse
    total = base
    for bit in f"{abs(count):b}"[1:]:
        total = _times(total, total)
        total = _times(total, base) if bit == "1" else total
    rounded, error = total
    return ((abs(error) > 0) & (abs(error) < math.inf)).select(rounded + error, rounded)


def _times(first: Pair, second: Pair) -> Pair:
    (a, a_error), (b, b_error) = first, second
    rounded = a * b
    return rounded, a.multiply_add(b_error, b.multiply_add(a_error, a.multiply_add(b, -rounded)))
