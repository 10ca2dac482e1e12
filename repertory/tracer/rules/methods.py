"""The methods and attributes of an array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from repertory.tracer.array import TracedArray, fresh, op, perhaps_view_of, traced
from repertory.tracer.given_dtypes import USE_NATIVE_ORDER, possible_dtypes
from repertory.tracer.rules.table import (
    Like,
    call_function,
    np,
    op_with_sizes,
    unsupported,
    writable,
)
from repertory.tracer.trace import active_trace, refuse

_SAME_AS_FUNCTION = (
    "all any argmax argmin argpartition argsort choose clip cumprod cumsum diagonal dot max mean "
    "min nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)
_MAX_LISTED = 1000  # Each element becomes several nodes.
_NEEDS_VALUES = (
    "needs values, which a traced array has only when it runs. Keep it an array and return that, "
    "or move this code into an @rp.kernel"
)


def _astype(
    x: TracedArray,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Any:
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(
            f"Cannot cast from {x.dtype!r} to {np.dtype(dtype)!r} by the rule {casting!r}"
        )
    return np.astype(x, dtype, copy=copy)


def _conjugate(x: TracedArray) -> Any:
    if x.dtype.kind != "c":
        return x
    return TracedArray(np.conjugate(x).as_value(), is_scalar=x.is_scalar, is_weak=x.is_weak)


def _item(x: TracedArray, *position: Any) -> Any:
    """A Python number stands in a trace as a weak scalar."""
    if not position and x.size != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    if len(position) == 1 and type(position[0]) is tuple:
        (position,) = position
    element = x[position] if len(position) > 1 else np.ravel(x)[position[0] if position else 0]
    active_trace().attempt.has_python_bool |= x.dtype.kind == "b" and x.as_value().constant is None
    widest = {"b": bool, "i": np.int64, "f": np.float64, "c": np.complex128}
    if x.dtype == np.uint64 or x.dtype.kind == "O":
        return element.known(f".item() {_NEEDS_VALUES}").item()
    return TracedArray(element.astype(widest.get(x.dtype.kind, np.int64)).as_value(), is_weak=True)


def _fill(x: TracedArray, value: Like) -> None:
    x[...] = value


def _sort(x: TracedArray, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    writable(x).write(np.sort(x, axis).as_value())


def _view(x: TracedArray, dtype: Any = None) -> Any:
    if dtype is None or {np.dtype(dtype)} == possible_dtypes(x):
        return x[...]
    if not all(each.isnative for each in (np.dtype(dtype), *possible_dtypes(x))):
        raise refuse(USE_NATIVE_ORDER)
    dtype = np.dtype(dtype)
    if dtype.kind not in "iufc" or x.dtype.kind == "O":
        raise unsupported(f"a view of {x.dtype} as {dtype}", "Use .astype()")
    if dtype.itemsize == x.itemsize:
        return perhaps_view_of(x, op_with_sizes(x.sizes, "Bitcast", x, type=dtype))
    shape = np.empty((0, *x.shape[-1:]), x.dtype).view(dtype).shape[1:] if x.ndim else (-1,)
    parts = x.reshape(-1, dtype.itemsize // x.itemsize) if dtype.itemsize > x.itemsize else x
    return perhaps_view_of(x, _reinterpreted(parts, dtype).reshape(x.shape[:-1] + shape))


def _reinterpreted(parts: TracedArray, dtype: Any) -> Any:
    """Between complex numbers and their two parts, values are kept, and so is the gradient."""
    if parts.dtype.kind == "c" and dtype == np.finfo(parts.dtype).dtype:
        return np.stack([parts.real, parts.imag], -1)
    if dtype.kind == "c" and parts.dtype == np.finfo(dtype).dtype:
        return op("Complex", parts[:, 0], parts[:, 1], Tout=dtype)
    return op("Bitcast", parts, type=dtype)


def _to_list(x: TracedArray) -> Any:
    if x.as_value().constant is not None or x.size > _MAX_LISTED:
        return x.known(f".tolist() of a large array {_NEEDS_VALUES}").tolist()
    return [_to_list(row) for row in x] if x.ndim else _item(x)


def _one_or_many(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: call_function(function, args, kwargs)


class _Flat:
    """`x.flat`, to index, to assign to and to iterate over."""

    def __init__(self, x: TracedArray) -> None:
        self._x = x

    def __len__(self) -> int:
        return self._x.size

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise unsupported("x.flat as an array", "Use x.ravel()")

    def __getitem__(self, key: Any) -> Any:
        return self._x.flatten()[key].copy()

    def __setitem__(self, key: Any, value: Like) -> None:
        flat = self._x.flatten()
        flat[key] = np.resize(traced(value), flat[key].shape) if np.ndim(value) else value
        self._x[...] = flat.reshape(self._x.shape)

    def __eq__(self, other: object) -> Any:
        return self._x.flatten() == other

    def __ne__(self, other: object) -> Any:
        return self._x.flatten() != other


METHODS: dict[str, Callable[..., Any]] = {
    **{name: _as_method(getattr(np, name)) for name in _SAME_AS_FUNCTION.split()},
    "astype": _astype,
    "compress": lambda x, condition, axis=None: np.compress(condition, x, axis),
    "conj": _conjugate,
    "conjugate": _conjugate,
    "copy": lambda x, order="C": x if x.is_scalar else np.copy(x, order),
    "fill": _fill,
    "flatten": lambda x, order="C": fresh(np.ravel(x, order)),
    "item": _item,
    "reshape": lambda x, *shape, **options: np.reshape(x, _one_or_many(shape), **options),
    "sort": _sort,
    "tolist": _to_list,
    "transpose": lambda x, *axes: np.transpose(x, _one_or_many(axes) if axes else None),
    "view": _view,
}
PROPERTIES: dict[str, Callable[..., Any]] = {
    "T": np.transpose,
    "flat": _Flat,
    "mT": np.matrix_transpose,
    "real": np.real,
    "imag": np.imag,
}


def attribute(x: TracedArray, name: str) -> Any:
    if not hasattr(x.__class__, name):
        raise AttributeError(f"{x.__class__.__name__!r} object has no attribute {name!r}")
    if name in PROPERTIES:
        return PROPERTIES[name](x)
    if name in METHODS:
        return functools.partial(METHODS[name], x)
    if x.is_weak or name == "tobytes":
        return getattr(x.known(f".{name}() {_NEEDS_VALUES}"), name)
    hint = "Use np.lib.stride_tricks.sliding_window_view" if name == "strides" else ""
    raise unsupported(f"an array's .{name}", hint)
