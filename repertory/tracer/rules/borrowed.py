"""Stand-ins for functions that NumPy's dispatch never sees: Python's, `math`'s and SciPy's.

Each is used only when it is given something traced.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from repertory.tracer.array import TracedArray, cast, is_traced, op, traced
from repertory.tracer.rules.reductions import log_sum_exp
from repertory.tracer.rules.table import Like, count_of, inexact, np, require

_SAME_NAME = "sqrt exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs hypot copysign"
_MATH_UFUNCS = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "pow": np.power,
    "erf": lambda x: op("Erf", x),
    "erfc": lambda x: op("Erfc", x),
}


def _number(x: Like) -> TracedArray:
    array = traced(x)
    if array.ndim or array.dtype.kind not in "biuf":
        raise TypeError(f"only a real scalar can be converted to a Python number, not {x!r}")
    return array


def _to_float(x: Like, /) -> Any:
    return cast(_number(x), np.float64).item()


def _to_int(x: Like, /) -> Any:
    number = _number(x)
    if number.dtype.kind == "f" or number.dtype == np.uint64:
        fits = np.abs(cast(number, np.float64)) < 2.0**63
        number = require(number, fits, "a traced int() takes a finite number that fits 64 bits")
    return cast(number, np.int64).item()


def _to_bool(x: Like, /) -> Any:
    return cast(x, bool).item() if is_traced(x) else bool(x)


def _length(x: Like, /) -> Any:
    return count_of(x, 0) if is_traced(x) and x.ndim else len(x)


def _from_math(name: str) -> Callable[..., Any]:
    def function(*numbers: Like) -> Any:
        if name == "log" and len(numbers) == 2:
            return function(numbers[0]) / function(numbers[1])
        if len(numbers) != getattr(_MATH_UFUNCS[name], "nin", 1):
            return getattr(math, name)(*numbers)
        inputs = [cast(_number(x), np.float64) for x in numbers]
        result, joined = _MATH_UFUNCS[name](*inputs), np.stack(inputs)
        is_excused = np.where(np.isnan(result), np.isnan(joined), ~np.isfinite(joined)).any()
        message = f"math.{name}: math domain or range error. np.{name} gives NaN or infinity"
        return require(result, np.isfinite(result) | is_excused, message).item()

    return function


def _logsumexp(a: Like, axis: Any = None, *, keepdims: bool = False) -> Any:
    return log_sum_exp(np.atleast_1d(inexact(a)), axis, keepdims)[()]


def _softmax(x: Like, axis: Any = None) -> Any:
    powers = np.exp(x - np.max(x, axis, keepdims=True))
    return powers / np.sum(powers, axis, keepdims=True)


def _log_softmax(x: Like, axis: Any = None) -> Any:
    top = np.max(x, axis, keepdims=True)
    shifted = x - np.where(np.isfinite(top), top, 0)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def _of_normal(formula: Callable[..., Any]) -> Callable[..., Any]:
    def method(x: Like, loc: Like = 0, scale: Like = 1) -> Any:
        x, loc, scale = traced(x), traced(loc), traced(scale)
        z = cast((x - loc) / scale, np.float64)
        return np.where(scale > 0, formula(z, cast(scale, np.float64)), np.nan)[()]

    return method


def _ndtr(z: Like) -> Any:
    return sys.modules["scipy.special"].ndtr(z)


def _log_density(z: Like, scale: Like) -> Any:
    return -z * z / 2 - np.log(scale * math.sqrt(2 * math.pi))


STAND_INS: dict[str, Callable[..., Any]] = {
    "builtins.float": _to_float,
    "builtins.bool": _to_bool,
    "builtins.len": _length,
    "builtins.int": _to_int,
    **{f"math.{name}": _from_math(name) for name in _MATH_UFUNCS},
    "scipy.special.logsumexp": _logsumexp,
    "scipy.special.softmax": _softmax,
    "scipy.special.log_softmax": _log_softmax,
    "scipy.stats.norm.cdf": _of_normal(lambda z, scale: _ndtr(z)),
    "scipy.stats.norm.sf": _of_normal(lambda z, scale: _ndtr(-z)),
    "scipy.stats.norm.pdf": _of_normal(lambda z, scale: np.exp(_log_density(z, scale))),
    "scipy.stats.norm.logpdf": _of_normal(_log_density),
}
