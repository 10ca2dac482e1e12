"""A second attempt at code that NumPy's dispatch cannot follow.

NumPy tells a traced array nothing about `np.asarray(x)`, `np.array([a, b])`, `table[i]` or
`out[i] = x`, where `table` and `out` are plain. So the function runs as a copy in whose globals and
closure `np` makes traced arrays, plain arrays are traced constants, and helpers are copies likewise.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.tracer.array import TracedArray, fresh, holds_traced, read_only, traced
from repertory.tracer.bytecode import rebinds_outer_names
from repertory.tracer.trace import active_trace, current_trace, recording
from repertory.tracer.user_code import is_library

_CONVERTERS = "array asarray asanyarray ascontiguousarray asfortranarray".split()
_CREATORS = (
    "zeros ones empty full eye identity arange linspace tri diag "
    "zeros_like ones_like empty_like full_like"
).split()
_CAPTURED = (
    "writing to an array from outside the function would not happen when the trace runs. Write to "
    "a .copy() and return that, or keep it in an rp.Variable"
)


def widened(function: Callable[..., Any]) -> Any:
    """`function` itself, unless this is the second attempt."""
    trace = active_trace()
    if not trace.attempt.widened:
        return function
    if not isinstance(function, type | types.FunctionType | types.MethodType):
        call = getattr(type(function), "__call__", None)  # noqa: B004
        if type(call) is types.FunctionType and not is_library(call.__globals__):
            function = types.MethodType(call, function)
    return _Widener().widen(function)


class _Widener:
    def __init__(self) -> None:
        self._trace = active_trace()
        self._copies: dict[int, tuple[Any, Any]] = {}  # With the original, so that its id lasts.

    def widen(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        kind = type(value)
        if value is np:
            return _NUMPY
        if kind is np.ndarray and value.dtype.kind in "biufc":
            with recording(self._trace):
                return self._remember(value, read_only(fresh(traced(value)), _CAPTURED))
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return types.MethodType(self.widen(value.__func__), value.__self__)
        if kind is functools.partial:
            return functools.partial(self.widen(value.func), *value.args, **value.keywords)
        if callable(value) and value is vars(np).get(getattr(value, "__name__", "")):
            return getattr(_NUMPY, value.__name__)
        return value

    def _remember(self, original: Any, copy: Any) -> Any:
        self._copies[id(original)] = (original, copy)
        return copy

    def _function(self, function: types.FunctionType) -> Any:
        is_users = not is_library(function.__globals__)
        if (
            type(function.__globals__) is _Globals
            or not (is_users or function.__closure__)
            or rebinds_outer_names(function.__code__)  # A copy would lose the assignment.
        ):
            return function
        originals = function.__closure__ or ()
        cells = tuple(types.CellType() if _is_widened(c, is_users) else c for c in originals)
        namespace = _Globals(function.__globals__, self) if is_users else function.__globals__
        copy = types.FunctionType(
            function.__code__, namespace, function.__name__, function.__defaults__, cells
        )
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        self._remember(function, copy)
        for cell, original in zip(cells, originals, strict=True):
            if cell is not original:
                cell.cell_contents = self.widen(original.cell_contents)
        return copy


def _is_widened(cell: types.CellType, is_users: bool) -> bool:
    if cell == types.CellType():
        return False
    content = cell.cell_contents
    return callable(content) or (is_users and (content is np or type(content) is np.ndarray))


class _Globals(dict[str, Any]):
    """A live view of a module's globals."""

    def __init__(self, real: dict[str, Any], widener: _Widener) -> None:
        super().__init__({name: real[name] for name in list(real) if name.startswith("__")})
        self._real = real
        self._widener = widener

    def __missing__(self, name: str) -> Any:
        value = self._real[name]
        return value if current_trace() is None else self._widener.widen(value)


def _tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__
    eager = getattr(np, name.replace("empty", "zeros"))  # Two traces have to agree.

    @functools.wraps(function)
    def create(*args: Any, **kwargs: Any) -> Any:
        from repertory.tracer.rules.table import call_function

        if holds_traced([args, list(kwargs.values())]):
            kwargs.pop("like", None)
            return call_function(function, args, kwargs)
        result = eager(*args, **kwargs)
        is_new = type(result) is np.ndarray and result.base is None
        if current_trace() is None or not is_new or result.dtype.kind not in "biufc":
            return result
        array: TracedArray = fresh(traced(result), in_c_order=result.flags.c_contiguous)
        return read_only(array, _CAPTURED) if any(result is arg for arg in args) else array

    return create


class _NumPy(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        member = getattr(np, name)
        return _tracing(member) if name in _CONVERTERS or name in _CREATORS else member


_NUMPY = _NumPy("numpy")
