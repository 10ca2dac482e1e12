"""Ufuncs. NumPy picks the dtypes; then TensorFlow's op serves wherever it means the same."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from repertory.graph.tensors import BOOL, STRING
from repertory.kernels.numpy_calls import SMOOTH_UFUNCS, STEP_UFUNCS
from repertory.tracer.array import (
    PYTHON_NUMBERS,
    TracedArray,
    cast,
    is_traced,
    is_weak,
    op,
    traced,
    with_sizes,
)
from repertory.tracer.given_dtypes import mixes_bytes_and_text
from repertory.tracer.rules.table import (
    RULES,
    UFUNC_METHODS,
    Like,
    broadcast_sizes,
    np,
    op_with_sizes,
    renewed,
    require,
    unsupported,
    write_out,
)

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def elementwise(name: str, *inputs: TracedArray, **attrs: Any) -> Any:
    return op_with_sizes(broadcast_sizes(*(x.sizes for x in inputs)), name, *inputs, **attrs)


def _on_booleans(name: str) -> Callable[..., Any]:
    return lambda *inputs: elementwise(name, *(cast(x, BOOL) for x in inputs))


def _unless_by_zero(name: str) -> Callable[..., Any]:
    """An integer divided by zero is 0 in NumPy, and an error in TensorFlow."""

    def divide(x: TracedArray, y: TracedArray) -> Any:
        divisor = y.as_value().constant
        if x.dtype.kind == "f" or (divisor is not None and divisor.all()):
            return elementwise(name, x, y)
        return np.where(y == 0, 0, elementwise(name, x, np.where(y == 0, 1, y)))

    return divide


def _shift(name: str) -> Callable[..., Any]:
    """TensorFlow clamps the count. In NumPy, a count out of range shifts every bit out."""

    def shift(x: TracedArray, count: TracedArray) -> Any:
        in_range = (count >= 0) & (count < 8 * x.itemsize)
        shifted = elementwise(name, x, count)
        if (known := in_range.as_value().constant) is not None and known.all():
            return shifted
        keeps_sign = name == "RightShift" and x.dtype.kind == "i"
        return np.where(in_range, shifted, -cast(x < 0, x.dtype) if keeps_sign else 0)

    return shift


def _always(answer: bool) -> Callable[..., Any]:
    return lambda x: np.equal(x, x) if answer else np.not_equal(x, x)


def _absolute_complex(x: TracedArray) -> Any:
    return elementwise("ComplexAbs", x, Tout=np.finfo(x.dtype).dtype)


def _unchanged(x: TracedArray) -> TracedArray:
    return x


_SAME_FOR_INEXACT = (
    "sqrt:Sqrt exp:Exp expm1:Expm1 log:Log log1p:Log1p sin:Sin cos:Cos tan:Tan sinh:Sinh "
    "cosh:Cosh tanh:Tanh arcsin:Asin arccos:Acos arctan:Atan arcsinh:Asinh arccosh:Acosh "
    "arctanh:Atanh reciprocal:Reciprocal divide:RealDiv"
)

# For each ufunc: the kinds of dtype that an op or a function covers. NumPy itself runs the rest.
_WAYS: dict[str, dict[str, str | Callable[..., Any]]] = {
    **{name: {"fc": way} for name, way in (pair.split(":") for pair in _SAME_FOR_INEXACT.split())},
    "add": {"b": "LogicalOr", "iufc": "AddV2"},
    "subtract": {"iufc": "Sub"},
    "multiply": {"b": "LogicalAnd", "iufc": "Mul"},
    "negative": {"iufc": "Neg"},
    "positive": {"iufc": _unchanged},
    "absolute": {"bu": _unchanged, "if": "Abs", "c": _absolute_complex},
    "fabs": {"f": "Abs"},
    "sign": {"iuf": "Sign"},
    "square": {"iufc": "Square"},
    "power": {"iufc": "Pow"},
    "float_power": {"fc": "Pow"},
    "floor_divide": {"iu": _unless_by_zero("FloorDiv")},
    "remainder": {"iuf": _unless_by_zero("FloorMod")},
    "fmod": {"iuf": _unless_by_zero("TruncateMod")},
    "divmod": {"iuf": lambda x, y: (np.floor_divide(x, y), np.remainder(x, y))},
    "maximum": {"b": "LogicalOr", "iuf": "Maximum"},
    "minimum": {"b": "LogicalAnd", "iuf": "Minimum"},
    "fmax": {"biuf": lambda x, y: np.where((x >= y) | np.isnan(y), x, y)},
    "fmin": {"biuf": lambda x, y: np.where((x <= y) | np.isnan(y), x, y)},
    "floor": {"biu": _unchanged, "f": "Floor"},
    "ceil": {"biu": _unchanged, "f": "Ceil"},
    "trunc": {"biu": _unchanged, "f": lambda x: np.where(x < 0, np.ceil(x), np.floor(x))},
    "rint": {"f": "Round"},
    "arctan2": {"f": "Atan2"},
    "logaddexp": {"f": "_LogAddExp"},
    "deg2rad": {"f": lambda x: x * (math.pi / 180)},
    "radians": {"f": lambda x: x * (math.pi / 180)},
    "rad2deg": {"f": lambda x: x * (180 / math.pi)},
    "degrees": {"f": lambda x: x * (180 / math.pi)},
    "conjugate": {"iuf": _unchanged, "c": "Conj"},
    "isnan": {"biu": _always(False), "f": "IsNan"},
    "isinf": {"biu": _always(False), "f": "IsInf"},
    "isfinite": {"biu": _always(True), "f": "IsFinite"},
    "equal": {"biufcO": "Equal"},
    "not_equal": {"biufcO": "NotEqual"},
    "less": {"biuf": "Less"},
    "less_equal": {"biuf": "LessEqual"},
    "greater": {"biuf": "Greater"},
    "greater_equal": {"biuf": "GreaterEqual"},
    "logical_and": {"biufc": _on_booleans("LogicalAnd")},
    "logical_or": {"biufc": _on_booleans("LogicalOr")},
    "logical_xor": {"biufc": _on_booleans("NotEqual")},
    "logical_not": {"biufc": _on_booleans("LogicalNot")},
    "bitwise_and": {"b": "LogicalAnd", "iu": "BitwiseAnd"},
    "bitwise_or": {"b": "LogicalOr", "iu": "BitwiseOr"},
    "bitwise_xor": {"b": "NotEqual", "iu": "BitwiseXor"},
    "invert": {"b": "LogicalNot", "iu": "Invert"},
    "left_shift": {"iu": _shift("LeftShift")},
    "right_shift": {"iu": _shift("RightShift")},
}

SCIPY_WAYS: dict[str, str | Callable[..., Any]] = {
    "erf": "Erf",
    "erfc": "Erfc",
    "erfinv": "Erfinv",
    "expit": "Sigmoid",
    "gammaln": "Lgamma",
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "logit": lambda x: np.where(abs(x - 0.5) < 0.2, 2 * np.arctanh(2 * x - 1), np.log(x / (1 - x))),
    "ndtr": lambda x: elementwise("Erfc", x * -math.sqrt(0.5)) / 2,
    "ndtri": "Ndtri",
    "xlog1py": lambda x, y: np.where(np.isnan(y), y, elementwise("Xlog1py", x, y)),
    "xlogy": lambda x, y: np.where(np.isnan(y), y, elementwise("Xlogy", x, y)),
}
"""The ufuncs of `scipy.special` that have ops, for real floats. SciPy itself runs the rest."""


def numpy_ufuncs() -> list[Any]:
    """The elementwise ones, but for one that is only for dates."""
    found = {f for f in vars(np).values() if isinstance(f, np.ufunc) and f.signature is None}
    return sorted(found - {np.isnat}, key=lambda ufunc: ufunc.__name__)


def has_gradient(ufunc: Any) -> bool:
    name = ufunc.__name__
    is_exact = not any("d" in types.partition("->")[2] for types in ufunc.types)
    return is_exact or name in _WAYS or name in STEP_UFUNCS or name in SMOOTH_UFUNCS


def _is_from(module: Any, ufunc: Any) -> bool:
    return module is not None and vars(module).get(ufunc.__name__) is ufunc


def call(
    ufunc: Any,
    *inputs: Like,
    out: tuple[Any, ...] | None = None,
    where: Like = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    **others: Any,
) -> Any:
    name = ufunc.__name__
    is_scipys = not _is_from(np, ufunc) and _is_from(sys.modules.get("scipy.special"), ufunc)
    if not (is_scipys or _is_from(np, ufunc)):
        return NotImplemented
    if "raise" in np.geterr().values():
        raise unsupported("np.errstate that raises", "Write assert np.isfinite(result).all()")
    if where is not True and out is None:
        raise unsupported(f"np.{name} with where= and no out=", "Use np.where")
    if ufunc.signature is not None:
        operands = inputs if dtype is None else [cast(x, dtype) for x in inputs]
        results = [RULES[ufunc].apply(*operands, **others)]
    elif others:
        raise unsupported(f"np.{name} with {', '.join(others)}=")
    else:
        results = _apply(ufunc, _in_loop_dtypes(ufunc, inputs, dtype, casting), is_scipys)
    if out is None and len(results) == 1:
        return _new(results[0])
    written = [
        _new(result) if target is None else write_out(target, result, casting, where)
        for result, target in zip(results, out or [None] * len(results), strict=True)
    ]
    return written[0] if len(written) == 1 else tuple(written)


def _new(result: TracedArray) -> Any:
    new = renewed(result)
    new.is_scalar, new.given_dtype = not new.ndim, new.dtype
    return new


def _in_loop_dtypes(ufunc: Any, inputs: Any, dtype: Any, casting: str) -> list[TracedArray]:
    given, inputs = (
        inputs,
        [x if is_traced(x) or type(x) in PYTHON_NUMBERS else traced(x) for x in inputs],
    )
    kinds = [x.__class__ if is_weak(x) else x.dtype for x in inputs]
    kinds = [BOOL if kind is bool else kind for kind in kinds]
    signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    if any(kind is not int and kind is not float and kind == STRING for kind in kinds):
        if ufunc.__name__ not in ("equal", "not_equal") or kinds[0] != kinds[1]:
            raise unsupported(f"np.{ufunc.__name__} of strings")
        if mixes_bytes_and_text(given):
            raise unsupported("a comparison of bytes with str", "Make both the same")
        return list(inputs)
    options = {} if dtype is None else {"signature": signature}
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), casting=casting, **options)
    if ufunc.__name__.startswith("logical_"):
        return [cast(x, BOOL) for x in inputs]
    if ufunc.__name__ in _COMPARISONS and any(kind is int for kind in kinds):
        return _for_comparing_with_an_int(inputs, loop)
    return [checked_cast(x, wanted) for x, wanted in zip(inputs, loop, strict=False)]


def _for_comparing_with_an_int(inputs: Any, loop: Any) -> list[TracedArray]:
    """Integers compare with any Python int, even one that they could not hold."""
    if loop[0].kind not in "iuO":
        return [cast(x, loop[0]) for x in inputs]
    if any(is_traced(x) and x.is_weak for x in inputs):
        return [cast(x, np.uint64 if traced(x).dtype == np.uint64 else np.int64) for x in inputs]
    limits = np.iinfo(loop[0])
    for number in inputs:
        if type(number) is int and not limits.min <= number <= limits.max:
            beyond = math.inf if number > 0 else -math.inf
            return [cast(beyond if x is number else x, np.float64) for x in inputs]
    return [cast(x, loop[0]) for x in inputs]


def checked_cast(value: Like, dtype: Any) -> TracedArray:
    """`cast`, except that a Python int has to fit."""
    result = cast(value, dtype)
    is_int = is_traced(value) and value.is_weak and value.dtype.kind == "i"
    if is_int and dtype.kind in "iu" and dtype != np.int64:
        fits = (traced(value) >= np.iinfo(dtype).min) & (traced(value) <= np.iinfo(dtype).max)
        return require(result, fits, f"Python integer out of bounds for {dtype}")
    return result


def _apply(ufunc: Any, inputs: list[TracedArray], is_scipys: bool) -> list[Any]:
    name, dtype = ufunc.__name__, inputs[0].dtype
    way: Any = None
    if is_scipys:
        way = SCIPY_WAYS.get(name) if dtype.kind == "f" else None
    elif all(x.dtype == dtype for x in inputs):
        way = next((w for kinds, w in _WAYS.get(name, {}).items() if dtype.kind in kinds), None)
    if way is None:
        return _run_as_it_is(ufunc, inputs, "scipy.special" if is_scipys else "numpy")
    result = elementwise(way, *inputs) if type(way) is str else way(*inputs)
    return list(result) if type(result) is tuple else [result]


def _run_as_it_is(ufunc: Any, inputs: list[TracedArray], module: str) -> list[Any]:
    name = ufunc.__name__
    sizes = broadcast_sizes(*(x.sizes for x in inputs))
    dtypes = ufunc.resolve_dtypes((*(x.dtype for x in inputs), *[None] * ufunc.nout))[ufunc.nin :]
    kind = "_SmoothUfunc" if name in SMOOTH_UFUNCS else "_Ufunc"
    results = op(kind, inputs, module=module, function=name, Tout=dtypes)
    results = [with_sizes(x, sizes) for x in results]
    return [elementwise("StopGradient", x) for x in results] if name in STEP_UFUNCS else results


def outer(ufunc: Any, a: Like, b: Like, **options: Any) -> Any:
    a, b = traced(a), traced(b)
    return ufunc(np.reshape(a, a.shape + (1,) * b.ndim), b, **options)


UFUNC_METHODS.update(__call__=call, outer=outer)
