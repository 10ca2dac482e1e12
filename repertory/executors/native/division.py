"""Quotients and remainders that are exactly NumPy's, and that never trap."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.executors.native.ir import Register, Variable
from repertory.executors.native.transcendental import from_c_library
from repertory.graph.tensors import FLOAT32, FLOAT64


def _safe_divisor(y: Register) -> Any:
    """Dividing by 0 traps, and so does dividing the least integer by -1."""
    if y.known not in (None, 0, -1):
        return y
    traps = y.equals(0) | y.equals(-1) if y.dtype.kind == "i" else y.equals(0)
    return traps.select(1, y)


def _divide_integers(x: Register, y: Register) -> Any:
    """Processors divide only floats in vectors. That is exact while the integers fit a float."""
    is_long = x.dtype.itemsize == 8
    is_by_multiplying = y.known is not None and (not is_long or abs(y.known).bit_count() == 1)
    if x.lanes == 1 or is_by_multiplying or (is_long and x.code.target.vector_bytes < 64):
        return x / y
    wide = FLOAT32 if x.dtype.itemsize < 4 else FLOAT64
    dividend = x.convert(wide)
    quotient = Variable((dividend / y.convert(wide)).convert(x.dtype))
    if is_long:
        with x.code.when((dividend.intrinsic("fabs") >= 2.0**52).any(), rarely=True):
            quotient.set(x / y)
    return quotient.get()


def quotient(x: Register, y: Register) -> Any:
    if x.dtype.kind == "f":
        return (x / y).intrinsic("trunc")
    result = _divide_integers(x, _safe_divisor(y))
    return y.equals(-1).select(-x, result) if y.dtype.kind == "i" else result


def remainder(x: Register, y: Register) -> Any:
    if x.dtype.kind != "f":
        return x - quotient(x, y) * y
    if not x.code.target.has_fma:
        return from_c_library("fmod", x, y)
    size, divisor = x.intrinsic("fabs"), y.intrinsic("fabs")
    times = quotient(size, divisor)  # One too many, if the division rounded up.
    rest = times.multiply_add(-divisor, size)
    result = Variable((rest < 0).select(rest + divisor, rest).intrinsic("copysign", x))
    is_exact = (times < 2.0 ** np.finfo(x.dtype).nmant) & (divisor < math.inf)
    with x.code.when((~is_exact).any(), rarely=True):
        result.set(from_c_library("fmod", x, y))
    return result.get()


def _has_other_sign(rest: Register, y: Register) -> Any:
    return rest.differs(0) & ((rest < 0) ^ (y < 0))


def floor_quotient(x: Register, y: Register) -> Any:
    if x.dtype.kind == "f":
        return (x / y).intrinsic("floor")
    truncated = quotient(x, y)
    return truncated - _has_other_sign(x - truncated * y, y).convert(x.dtype)


def floor_remainder(x: Register, y: Register) -> Any:
    rest = remainder(x, y)
    moved = _has_other_sign(rest, y).select(rest + y, rest)
    if x.dtype.kind != "f":
        return moved
    return rest.equals(0).select(x.like(0).intrinsic("copysign", y), moved)


def python_quotient(x: Register, y: Register) -> Any:
    """`//` on floats, which agrees with `%` where the floor of a rounded quotient would not."""
    rest = remainder(x, y)
    nearly = (x - rest) / y - _has_other_sign(rest, y).convert(x.dtype)
    floor = nearly.intrinsic("floor")
    whole = (nearly - floor > 0.5).select(floor + 1, floor)
    whole = nearly.equals(0).select(x.like(0).intrinsic("copysign", x / y), whole)
    return y.equals(0).select(x / y, whole)
