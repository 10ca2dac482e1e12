"""Python's operators: ufuncs on arrays, and Python's own arithmetic on Python numbers."""

from __future__ import annotations

from typing import Any

from repertory.tracer.array import TracedArray, cast, is_traced, is_weak, traced
from repertory.tracer.rules.table import Like, np, require, unsupported

_UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "divmod": np.divmod,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}


def unary(name: str, x: TracedArray) -> Any:
    return _weak(_UFUNCS[name](_as_number(x))) if x.is_weak else _UFUNCS[name](x)


def binary(name: str, a: Like, b: Like) -> Any:
    if is_weak(a) and is_weak(b):
        return _python_arithmetic(name, a, b)
    if name in ("eq", "ne") and (b is None or (type(b) is str and a.dtype.kind != "O")):
        answer = name == "ne"
        return answer if a.is_weak else traced(np.full(a.shape, answer))
    if any(getattr(type(x), "__array_ufunc__", True) is None for x in (a, b)):
        return NotImplemented
    if any(type(x) in (list, tuple) for x in (a, b)):
        number = a if is_traced(a) else b
        if number.is_weak or (name == "mul" and number.is_scalar):
            return NotImplemented  # Python would repeat the list, or raise.
    if name == "pow" and is_traced(a) and not a.is_scalar and type(b) in (int, float):
        if type(b) is int and b == 2 and a.dtype.kind != "b":
            return np.square(a)
        if b == 0.5 and a.dtype.kind in "fc":
            return np.sqrt(a)
        if a.dtype.kind == "b":
            return cast(np.power(a, b), (np.ones(1, bool) ** b).dtype)
    return _UFUNCS[name](a, b)


def in_place(name: str, a: TracedArray, b: Like) -> Any:
    if a.is_scalar:
        return binary(name, a, b)
    if name == "pow" and type(b) is float and b == 0.5 and a.dtype.kind in "fc":
        return np.sqrt(a, out=a)
    return _UFUNCS[name](a, b, out=a)


def _weak(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_weak, result))
    return TracedArray(result.as_value(), is_weak=True)


def _as_number(x: Like) -> TracedArray:
    """Python counts with booleans."""
    array = traced(x)
    return cast(array, np.int64) if array.dtype.kind == "b" else array


def _python_arithmetic(name: str, a: Like, b: Like) -> Any:
    if name in ("and", "or", "xor"):
        return _weak(_UFUNCS[name](traced(a), traced(b)))
    is_integral = all(isinstance(x, int) for x in (a, b))
    if any(type(x) is int and x.bit_length() > 63 for x in (a, b)):
        if is_integral and name != "truediv":
            raise unsupported("arithmetic on a Python int of more than 64 bits", "Use np.uint64")
        a, b = (float(x) if type(x) is int else x for x in (a, b))
    x, y = _as_number(a), _as_number(b)
    if name in ("truediv", "floordiv", "mod", "divmod"):
        y = require(y, y != 0, "ZeroDivisionError: division of Python numbers by zero")
    if name == "pow":
        x = _base_of_real_power(x, y, a)
    result = _UFUNCS[name](x, y)
    if name in ("mul", "pow", "lshift") and result.dtype.kind == "i":
        x, y = cast(x, np.float64), cast(y, np.float64)
        size = np.abs(x * np.exp2(y) if name == "lshift" else _UFUNCS[name](x, y))
        result = require(result, size < 2.0**63, "A traced Python int has to fit in 64 bits")
    return _weak(result)


def _base_of_real_power(x: TracedArray, y: TracedArray, base: Like) -> TracedArray:
    exponent = y.as_value().constant
    if x.dtype.kind == "c" or y.dtype.kind == "c" or (not is_traced(base) and base > 0):
        return x
    if exponent is not None and exponent >= 0 and exponent % 1 == 0:
        return x
    if exponent is not None and exponent < 0:
        x = cast(x, np.float64)
    is_real = (x > 0) | np.isnan(x) | np.where(x == 0, y >= 0, y % 1 == 0)
    return require(x, is_real, "This power of Python numbers is complex, or divides by zero")
