"""Stand-ins for functions that NumPy's dispatch never sees: Python's, `math`'s and SciPy's.

Each is used only when it is given something traced, and may answer NotImplemented.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from repertory.tracer.array import PYTHON_NUMBERS, TracedArray, cast, is_traced, is_weak, op, traced
from repertory.tracer.routing import SCALAR_TYPES
from repertory.tracer.rules.reductions import log_sum_exp
from repertory.tracer.rules.table import Like, count_of, inexact, np, require, result_type
from repertory.tracer.rules.ufuncs import checked_cast
from repertory.tracer.trace import active_trace
from repertory.tracer.user_code import user_line

_SAME_NAME = "sqrt exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh fabs hypot copysign"
_SAME_NAME += " cbrt exp2 fmod degrees radians"
_MATH_UFUNCS = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "atan2": np.arctan2,
    "pow": np.power,
    "erf": lambda x: op("Erf", x),
    "lgamma": lambda x: op("Lgamma", x),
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


def _to_complex(real: Like, imag: Like, /) -> Any:
    return op(
        "Complex", *(cast(_number(x), float) for x in (real, imag)), Tout=np.complex128
    ).item()


def _to_scalar_type(dtype: Any) -> Callable[..., Any]:
    def convert(x: Like, /) -> Any:
        if is_traced(x) and not x.is_scalar and x.ndim and x.dtype == dtype:
            return x
        if dtype.kind in "iu" and is_weak(x):
            x = _to_int(x)
        result = np.copy(checked_cast(x, dtype))
        return result if result.ndim else result[()]

    return convert


def _whole(rounding: Any) -> Callable[..., Any]:
    def function(x: Like, /) -> Any:
        return _to_int(rounding(x) if _number(x).dtype.kind == "f" else x)

    return function


def _test(ufunc: Any) -> Callable[..., Any]:
    return lambda x, /: ufunc(_number(x)).item()


def _of_vector(reduce: Any) -> Callable[..., Any]:
    return lambda x, /: reduce(x).item() if is_traced(x) and x.ndim == 1 else NotImplemented


def _extreme(beats: Any, ignoring_nan: Any) -> Callable[..., Any]:
    """`max` or `min`: the first that none after it beats, with the type that it has."""

    def function(*given: Like) -> Any:
        numbers: Any = given[0] if len(given) == 1 else given
        if is_traced(numbers):
            if numbers.ndim != 1 or numbers.dtype.kind == "c":
                return NotImplemented
            return np.where(np.isnan(numbers[0]), numbers[0], ignoring_nan(numbers))[()]
        if (models := _models_for(numbers)) is None:
            return NotImplemented
        best, *others = (cast(x, traced(models[0]).dtype) for x in numbers)
        for other in others:
            best = np.where(beats(other, best), other, best)
        model, attempt = models[0], active_trace().attempt
        if len(models) > 1:
            attempt.open_type = attempt.open_type or user_line()
            model = models[attempt.tries_other_types]
        value = cast(best, traced(model).dtype).as_value()
        return TracedArray(value, is_scalar=True, is_weak=is_weak(model))

    return function


def _models_for(numbers: Any) -> list[Any] | None:
    """One of each type: first the one that can hold them all, then any Python number."""
    if not all(
        x.is_scalar if is_traced(x) else isinstance(x, (np.number, *PYTHON_NUMBERS))
        for x in numbers
    ):
        return None
    dtype, trace = result_type(*numbers), active_trace()
    by_type = {(is_weak(x), traced(x).dtype): x for x in numbers}
    main = by_type.pop((False, dtype), None)
    main = by_type.pop((True, dtype), None) if main is None else main
    if main is None or dtype.kind not in "biuf":
        return None
    if not by_type:
        return [main]
    values = [x.as_value() for x in numbers if is_traced(x)]
    can_be_known = all(x.constant is not None or trace.scalars_behind(x) for x in values)
    (is_python, _), other = by_type.popitem()
    fits = is_python and not by_type and dtype in (np.float32, np.float64, np.int64)
    return [main, other] if fits and not can_be_known else None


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
    "builtins.complex": _to_complex,
    "builtins.round": _whole(np.rint),
    "builtins.all": _of_vector(np.all),
    "builtins.any": _of_vector(np.any),
    "builtins.max": _extreme(operator.gt, np.nanmax),
    "builtins.min": _extreme(operator.lt, np.nanmin),
    **{f"numpy.{name}": _to_scalar_type(np.dtype(name)) for name in SCALAR_TYPES},
    **{f"math.{name}": _whole(getattr(np, name)) for name in ("ceil", "floor", "trunc")},
    **{f"math.{name}": _test(getattr(np, name)) for name in ("isfinite", "isinf", "isnan")},
    **{f"math.{name}": _from_math(name) for name in _MATH_UFUNCS},
    "scipy.special.logsumexp": _logsumexp,
    "scipy.special.softmax": _softmax,
    "scipy.special.log_softmax": _log_softmax,
    "scipy.stats.norm.cdf": _of_normal(lambda z, scale: _ndtr(z)),
    "scipy.stats.norm.sf": _of_normal(lambda z, scale: _ndtr(-z)),
    "scipy.stats.norm.pdf": _of_normal(lambda z, scale: np.exp(_log_density(z, scale))),
    "scipy.stats.norm.logpdf": _of_normal(_log_density),
}
