"""What libraries' functions become when code is widened: they look for traced arrays anywhere."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from repertory.tracer.array import fresh, holds_traced, is_traced, traced
from repertory.tracer.trace import current_trace

CAPTURED = (
    "writing to an array from outside the function would not happen when the trace runs. Write to "
    "a .copy() and return that, or keep it in an rp.Variable"
)
_ARRAY_NAMES = ("a", "x", "m", "arr", "ary", "val")  # What rules call a lone array.
_MAX_STORED_BYTES = 2**20  # Larger arrays of zeros or ones are made on each run.
_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "math", "scipy", "scipy.special", "scipy.stats")

SCALAR_TYPES = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
)
CALLEES = frozenset(
    {"all", "any", "bool", "complex", "float", "int", "len", "max", "min", "round"}
).union(SCALAR_TYPES, ("bool_", "double", "int_", "intp", "single"))
"""The built-in functions and the types that are routed only where they are called."""


def for_calling(callee: Any) -> Any:
    routed = Routed(callee, f"{callee.__module__}.{callee.__name__}")
    if callee not in (max, min):
        return routed
    # What a generator will give cannot be seen.
    return lambda *args, **options: routed(
        *[list(x) if len(args) == 1 and isinstance(x, Iterator) else x for x in args], **options
    )


def _find(path: str) -> Any:
    """A module that is imported already, or something in one."""
    if (module := sys.modules.get(path)) is not None or "." not in path:
        return module
    owner, _, name = path.rpartition(".")
    return getattr(_find(owner), name, None)


def has_routes(value: Any) -> bool:
    if type(value) is types.ModuleType:
        return value.__name__ in _MODULES
    return type(value).__name__ == "norm_gen" and value is _find("scipy.stats.norm")


def routed(value: Any) -> Any:
    from repertory.tracer.rules.borrowed import STAND_INS

    if value is np.r_ or value is np.c_:
        return _Joiner(value)
    if not (inspect.isroutine(value) or type(value) in (np.ufunc, type(np.sum))):
        return value
    name = getattr(value, "__name__", "")
    for path in STAND_INS:
        if path.endswith(f".{name}") and not path.startswith("builtins") and _find(path) == value:
            return Routed(value, path)
    is_numpys = any(vars(module).get(name) is value for module in (np, np.linalg, np.fft))
    return Routed(value) if is_numpys or type(value) is np.ufunc else value


class _Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        from repertory.tracer.rules.table import promoted

        parts = key if type(key) is tuple else (key,)
        if not holds_traced(parts) or str in map(type, parts):
            return _as_new(self._real[key])
        arrays: Any = promoted(*(np.r_[part] if type(part) is slice else part for part in parts))
        if self._real is np.r_:
            return np.concatenate([np.atleast_1d(x) for x in arrays])
        return np.concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in arrays], -1)


class Routed:
    def __init__(self, function: Any, stand_in: str = "") -> None:
        self._function = function
        self._stand_in = stand_in

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._function, name)
        if name not in ("accumulate", "outer", "reduce"):
            return member
        return lambda x, *args, **options: member(
            traced(x) if type(x) in (list, tuple) and holds_traced(x) else x, *args, **options
        )

    def __eq__(self, other: object) -> bool:
        return bool(self._function == (other._function if type(other) is Routed else other))

    def __hash__(self) -> int:
        return hash(self._function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        from repertory.tracer.rules.borrowed import STAND_INS
        from repertory.tracer.rules.table import RULES, call_function

        function = self._function
        if current_trace() is None:
            return function(*args, **kwargs)
        if not holds_traced([args, list(kwargs.values())]):
            return self._on_plain_values(args, kwargs)
        if self._stand_in:
            is_known = all(is_traced(x) and x.as_value().constant is not None for x in args)
            result = NotImplemented
            if not (is_known and not kwargs) and _fits(STAND_INS[self._stand_in], args, kwargs):
                result = STAND_INS[self._stand_in](*args, **kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result
        if type(function) is np.ufunc:
            inputs = [traced(x) if type(x) in (list, tuple) else x for x in args]
            return function(*inputs, **kwargs)
        if function not in RULES:
            return function(*args, **kwargs)
        kwargs.pop("like", None)
        return call_function(function, _with_first_as_array(function, args), kwargs)

    def _on_plain_values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A new array is a traced one, so that traced values can be written into it."""
        function = self._function
        if function in (np.empty, np.empty_like):  # Two traces have to agree.
            function = np.zeros if function is np.empty else np.zeros_like
        result = function(*args, **kwargs)
        is_uniform = function in (np.zeros, np.ones) and result.dtype.kind in "biufc"
        if is_uniform and result.nbytes > _MAX_STORED_BYTES:
            filled = np.broadcast_to(traced(result.flat[0]), result.shape)
            return fresh(filled, in_c_order=result.flags.c_contiguous)  # type: ignore[arg-type]
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, np.ndarray)]
        return _as_new(result, given)


def _as_new(result: Any, given: Sequence[Any] = ()) -> Any:
    if type(result) is not np.ndarray or result.dtype.kind not in "biufc":
        return result
    if current_trace() is None or any(np.may_share_memory(result, x) for x in given):
        return result
    return fresh(traced(result), in_c_order=result.flags.c_contiguous)


def _fits(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _with_first_as_array(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A rule may take it for granted that a lone array is one, as NumPy's dispatch ensures."""
    from repertory.tracer.rules.table import RULES

    first = RULES[function].apply.__code__.co_varnames[:1]
    is_list = args and type(args[0]) in (list, tuple) and holds_traced(args[0])
    return (traced(args[0]), *args[1:]) if is_list and first[0] in _ARRAY_NAMES else args
