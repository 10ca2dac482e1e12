"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import math
import operator
from typing import Any

from repertory.tracer.array import cast, fresh, is_traced, op, traced
from repertory.tracer.rules.table import Like, inexact, np, promoted, rule, unsupported
from repertory.tracer.rules.ufuncs import elementwise


@rule("where")
def where(condition: Like, x: Like = None, y: Like = None, /) -> Any:
    if x is None and y is None:
        return np.nonzero(condition)
    return fresh(elementwise("SelectV2", cast(condition, bool), *promoted(x, y)))


@rule("select")
def select(condlist: Any, choicelist: Any, default: Like = 0) -> Any:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = where(condition, choice, result)
    return result


@rule("clip")
def clip(
    a: Like,
    a_min: Like = None,
    a_max: Like = None,
    out: Like = None,
    *,
    min: Like = None,
    max: Like = None,
) -> Any:
    x = traced(a)
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    if x.dtype.kind in "iu":  # A bound that the dtype cannot reach is no bound.
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    x = cast(x, np.result_type(x, *(bound for bound in (low, high) if bound is not None)))
    x = np.positive(x) if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@rule("round around")
def round_(a: Like, decimals: int = 0, out: Like = None) -> Any:
    x, decimals = traced(a), operator.index(decimals)
    if x.dtype.kind == "c":
        return op("Complex", round_(x.real, decimals), round_(x.imag, decimals), Tout=x.dtype)
    if x.dtype.kind in "iu":
        return x if decimals >= 0 else cast(round_(inexact(x), decimals), x.dtype)
    if not decimals:
        return np.rint(x)
    scale = 10.0 ** abs(decimals)
    return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


@rule("fix")
def fix(x: Like, out: Like = None) -> Any:
    return np.trunc(x)


@rule("nan_to_num", keeps_aliases=True)
def nan_to_num(
    x: Like, copy: bool = True, nan: Like = 0.0, posinf: Like = None, neginf: Like = None
) -> Any:
    array = traced(x)
    if array.dtype.kind == "c":
        parts = (nan_to_num(part, True, nan, posinf, neginf) for part in (array.real, array.imag))
        result = op("Complex", *parts, Tout=array.dtype)
    elif array.dtype.kind == "f":
        limits = np.finfo(array.dtype)
        high = cast(limits.max if posinf is None else posinf, array.dtype)
        low = cast(limits.min if neginf is None else neginf, array.dtype)
        choices = [cast(nan, array.dtype), high, low]
        result = select([np.isnan(array), array == np.inf, array == -np.inf], choices, array)
    else:
        result = array
    if copy or array.is_scalar:
        array = fresh(result)
    else:
        array[...] = result
    return array if array.ndim else array[()]


@rule("isposinf")
def isposinf(x: Like, out: Like = None) -> Any:
    return np.isinf(x) & (x > 0)


@rule("isneginf")
def isneginf(x: Like, out: Like = None) -> Any:
    return np.isinf(x) & (x < 0)


@rule("isreal")
def isreal(x: Like) -> Any:
    return np.equal(np.imag(x), 0)


@rule("iscomplex")
def iscomplex(x: Like) -> Any:
    return np.not_equal(np.imag(x), 0)


@rule("isclose")
def isclose(a: Like, b: Like, rtol: Like = 1e-5, atol: Like = 1e-8, equal_nan: bool = False) -> Any:
    x, y = (value if is_traced(value) or np.isscalar(value) else traced(value) for value in (a, b))
    y = y * 1.0
    close = (np.less_equal(abs(x - y), atol + rtol * abs(y)) & np.isfinite(y)) | np.equal(x, y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


def _as_python_bool(x: Like) -> Any:
    return np.all(x).item()


@rule("allclose", keeps_aliases=True)
def allclose(
    a: Like, b: Like, rtol: Like = 1e-5, atol: Like = 1e-8, equal_nan: bool = False
) -> Any:
    return _as_python_bool(isclose(a, b, rtol, atol, equal_nan))


@rule("array_equal", keeps_aliases=True)
def array_equal(a1: Like, a2: Like, equal_nan: bool = False) -> Any:
    x, y = traced(a1), traced(a2)
    if x.shape != y.shape:
        return False
    return _as_python_bool((x == y) | (np.isnan(x) & np.isnan(y)) if equal_nan else x == y)


@rule("angle")
def angle(z: Like, deg: bool = False) -> Any:
    z = traced(z)
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


@rule("sinc")
def sinc(x: Like) -> Any:
    scaled = math.pi * traced(x)
    safe = np.where(scaled == 0, 1, scaled)
    return np.where(scaled == 0, 1, np.sin(safe) / safe)[()]


@rule("polyval")
def polyval(p: Any, x: Like) -> Any:
    if isinstance(p, np.poly1d):
        p = p.coeffs
    x, result = traced(x), np.zeros_like(traced(x))
    for coefficient in traced(p):
        result = result * x + coefficient
    return result


@rule("vander")
def vander(x: Like, N: Any = None, increasing: bool = False) -> Any:
    if x.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    count, x = len(x) if N is None else operator.index(N), cast(x, np.promote_types(x.dtype, int))
    factors = np.where(np.arange(count) == 0, 1, x[:, None])
    powers = np.cumprod(factors, 1)
    return powers if increasing else powers[:, ::-1]


@rule("unwrap")
def unwrap(p: Like, discont: Like = None, axis: int = -1, *, period: Like = 2 * math.pi) -> Any:
    x = cast(p, np.result_type(p, period))
    if x.dtype.kind != "f":
        raise unsupported(f"np.unwrap of {x.dtype}", "Convert to floats")
    steps, half = np.diff(x, axis=axis), period / 2
    folded = np.mod(steps + half, period) - half
    folded = np.where((folded == -half) & (steps > 0), half, folded)
    jumps = np.where(abs(steps) < (half if discont is None else discont), 0, folded - steps)
    widths = [(int(i == axis % x.ndim and x.shape[i] > 0), 0) for i in range(x.ndim)]
    return x + np.pad(np.cumsum(jumps, axis), widths)
