"""Functions that show the same elements in another shape. Most of them give views."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from repertory.tracer.array import (
    TracedArray,
    cast,
    fresh,
    is_open,
    op,
    perhaps_view_of,
    traced,
    view_of,
)
from repertory.tracer.given_dtypes import possible_dtypes, seen_dtype
from repertory.tracer.rules.table import (
    Like,
    axes_of,
    count_of,
    integers,
    np,
    one_axis,
    op_with_sizes,
    rule,
    unsupported,
    vector,
)


def placeholder(array: TracedArray) -> Any:
    """A plain array of this shape that takes no memory, to have NumPy check arguments on."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def reshaped(x: TracedArray, shape: Sequence[int]) -> TracedArray:
    return x if x.sizes == tuple(shape) else traced(op("Reshape", x, vector(shape)))


def open_shape(shape: Any) -> tuple[list[int | None], TracedArray] | None:
    """If a size in it depends on values: what is known of the sizes, and the shape as a vector."""
    sizes = list(shape) if type(shape) in (tuple, list) else [shape]
    if not any(is_open(size) and not size.ndim for size in sizes):
        return None
    known = [None if is_open(size) or size < 0 else operator.index(size) for size in sizes]
    return known, np.stack([traced(size) for size in sizes], dtype=np.int64)


def _reshaped_view(x: TracedArray, shape: Sequence[int]) -> TracedArray:
    return view_of(
        x, lambda whole: reshaped(whole, shape), lambda whole, part: reshaped(part, whole.shape)
    )


def _is_in_c_order(x: TracedArray) -> bool:
    return not x.is_view and (x.memory.in_c_order or x.ndim < 2)


@rule("reshape", keeps_aliases=True)
def reshape(
    a: Like, /, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: Any = None
) -> Any:
    x, shape = traced(a), newshape if shape is None else shape
    if order in ("C", None) and (given := open_shape(shape)):
        return perhaps_view_of(x, op_with_sizes(given[0], "Reshape", x, given[1]))
    wanted = integers(shape)
    if order == "F":
        result = reshaped(x.T, np.reshape(placeholder(x), wanted).shape[::-1]).T
        return fresh(result) if copy else perhaps_view_of(x, result)
    if order not in ("C", None):
        raise unsupported(
            f"order={order!r}, which depends on the layout in memory,", "Use 'C' or 'F'"
        )
    if not x.is_static:
        known = [None if size < 0 else size for size in wanted]
        return perhaps_view_of(x, op_with_sizes(known, "Reshape", x, vector(wanted)))
    sizes = np.reshape(placeholder(x), wanted).shape
    if copy:
        return fresh(reshaped(x, sizes), in_c_order=True)
    if x.is_scalar and not sizes:
        return x
    moves_only_ones = [n for n in sizes if n != 1] == [n for n in x.shape if n != 1]
    if moves_only_ones or x.ndim == 1 or _is_in_c_order(x):
        return _reshaped_view(x, sizes)
    return perhaps_view_of(x, reshaped(x, sizes))


@rule("ravel", keeps_aliases=True)
def ravel(a: Like, order: Any = "C") -> Any:
    x = traced(a)
    flat = reshape(x, -1, order)
    return flat if _is_in_c_order(x) else perhaps_view_of(x, flat)


@rule("squeeze", keeps_aliases=True)
def squeeze(a: Like, axis: Any = None) -> Any:
    return reshape(a, np.squeeze(placeholder(traced(a)), axis).shape)


@rule("expand_dims", keeps_aliases=True)
def expand_dims(a: Like, axis: Any) -> Any:
    return _with_more_axes(traced(a), lambda x: np.expand_dims(x, axis))


def _with_more_axes(x: TracedArray, function: Callable[..., Any]) -> Any:
    if x.is_static:
        return _reshaped_view(x, function(placeholder(x)).shape)
    sizes = function(np.empty((0,) * x.ndim)).shape
    return x[tuple(None if size else slice(None) for size in sizes)]


def _at_least(function: Callable[..., Any]) -> None:
    @rule(function.__name__, keeps_aliases=True)
    def at_least(*arrays: Like) -> Any:
        results = [_with_more_axes(traced(x), function) for x in arrays]
        return results[0] if len(results) == 1 else tuple(results)


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _at_least(_function)


def _permuted(x: TracedArray, order: Sequence[int]) -> TracedArray:
    if list(order) == sorted(order):
        return x
    return traced(op_with_sizes([x.sizes[axis] for axis in order], "Transpose", x, vector(order)))


@rule("transpose permute_dims", keeps_aliases=True)
def transpose(a: Like, axes: Any = None) -> Any:
    x = traced(a)
    order = tuple(reversed(range(x.ndim))) if axes is None else axes_of(integers(axes), x.ndim)
    if len(order) != x.ndim:
        raise ValueError("axes don't match array")
    if x.is_scalar:
        return x
    back = [order.index(axis) for axis in range(x.ndim)]
    return view_of(
        x, lambda whole: _permuted(whole, order), lambda whole, part: _permuted(part, back)
    )


@rule("swapaxes", keeps_aliases=True)
def swapaxes(a: Like, axis1: int, axis2: int) -> Any:
    order = list(range(traced(a).ndim))
    first, second = one_axis(axis1, len(order)), one_axis(axis2, len(order))
    order[first], order[second] = second, first
    return transpose(a, order)


@rule("matrix_transpose linalg.matrix_transpose", keeps_aliases=True)
def matrix_transpose(x: Like, /) -> Any:
    return swapaxes(x, -1, -2)


@rule("moveaxis", keeps_aliases=True)
def moveaxis(a: Like, source: Any, destination: Any) -> Any:
    ndim = traced(a).ndim
    sources, destinations = axes_of(source, ndim), axes_of(destination, ndim)
    order = [axis for axis in range(ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return transpose(a, order)


@rule("rollaxis", keeps_aliases=True)
def rollaxis(a: Like, axis: int, start: int = 0) -> Any:
    return transpose(a, np.rollaxis(np.empty(range(traced(a).ndim)), axis, start).shape)


@rule("broadcast_to", keeps_aliases=True)
def broadcast_to(array: Like, shape: Any, subok: bool = False) -> Any:
    x = traced(array)
    sizes = np.broadcast_to(placeholder(x), integers(shape)).shape
    return view_of(x, lambda whole: spread(whole, sizes), None)


def spread(x: TracedArray, shape: Sequence[int]) -> TracedArray:
    return x if x.shape == tuple(shape) else traced(op("BroadcastTo", x, vector(shape)))


@rule("broadcast_arrays", keeps_aliases=True)
def broadcast_arrays(*args: Like, subok: bool = False) -> Any:
    arrays = [traced(x) for x in args]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in arrays)


@rule("flip", keeps_aliases=True)
def flip(m: Like, axis: Any = None) -> Any:
    x = traced(m)
    axes = axes_of(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else None) for i in range(x.ndim))]


@rule("flipud", keeps_aliases=True)
def flipud(m: Like) -> Any:
    return flip(m, 0)


@rule("fliplr", keeps_aliases=True)
def fliplr(m: Like) -> Any:
    return flip(m, 1)


@rule("rot90", keeps_aliases=True)
def rot90(m: Like, k: int = 1, axes: Any = (0, 1)) -> Any:
    x = traced(m)
    first, second = axes_of(tuple(axes), x.ndim)
    for _ in range(operator.index(k) % 4):
        x = swapaxes(flip(x, second), first, second)
    return x[...]


@rule("diagonal", keeps_aliases=True)
def diagonal(a: Like, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x, offset = traced(a), operator.index(offset)
    places = np.arange(np.diagonal(placeholder(x), offset, axis1, axis2).shape[-1])
    key = (..., places + max(-offset, 0), places + max(offset, 0))
    return view_of(x, lambda whole: moveaxis(whole, (axis1, axis2), (-2, -1))[key], None)


@rule("linalg.diagonal", keeps_aliases=True)
def last_diagonal(x: Like, /, *, offset: int = 0) -> Any:
    return diagonal(x, offset, -2, -1)


@rule("real", keeps_aliases=True)
def real(val: Like) -> Any:
    return _part(val, "Real") if traced(val).dtype.kind == "c" else val


@rule("imag", keeps_aliases=True)
def imag(val: Like) -> Any:
    if traced(val).dtype.kind == "c":
        return _part(val, "Imag")
    zeros = np.zeros_like(val)
    return _like(val, zeros) if val.is_scalar else broadcast_to(zeros, zeros.shape)


def _part(z: TracedArray, name: str) -> Any:
    def take(whole: TracedArray, part: str = name) -> Any:
        return op_with_sizes(whole.sizes, part, whole, Tout=np.finfo(whole.dtype).dtype)

    def put(whole: TracedArray, new: TracedArray) -> Any:
        parts = (new, take(whole, "Imag")) if name == "Real" else (take(whole, "Real"), new)
        return op("Complex", *parts, Tout=whole.dtype)

    return _like(z, take(z)) if z.is_scalar else view_of(z, take, put)


def _like(scalar: TracedArray, value: TracedArray) -> TracedArray:
    return TracedArray(value.as_value(), is_scalar=True, is_weak=scalar.is_weak)


@rule("astype", keeps_aliases=True)
def astype(x: Like, dtype: Any, /, *, copy: bool = True) -> Any:
    result = cast(x, dtype)
    if x.is_scalar:
        return TracedArray(result.as_value(), is_scalar=True)
    if not copy and result is x and possible_dtypes(x) == {np.dtype(dtype)}:
        return x
    result = fresh(result) if copy or result is not x else perhaps_view_of(x, x)
    result.given_dtype = np.dtype(dtype)
    return result


@rule("shape")
def shape(a: Like) -> tuple[int, ...]:
    x = traced(a)
    return tuple(count_of(x, axis) for axis in range(x.ndim))


@rule("ndim")
def ndim(a: Like) -> int:
    return traced(a).ndim


@rule("size")
def size(a: Like, axis: Any = None) -> Any:
    return count_of(traced(a), axis)


@rule("iscomplexobj")
def iscomplexobj(x: Like) -> bool:
    return traced(x).dtype.kind == "c"


@rule("isrealobj")
def isrealobj(x: Like) -> bool:
    return not iscomplexobj(x)


@rule("can_cast")
def can_cast(from_: Like, to: Any, casting: str = "safe") -> Any:
    return np.can_cast(seen_dtype(traced(from_)), to, casting)


@rule("lib.stride_tricks.sliding_window_view", keeps_aliases=True)
def sliding_window_view(x: Like, window_shape: Any, axis: Any = None) -> Any:
    x, windows = traced(x), integers(window_shape)
    np.lib.stride_tricks.sliding_window_view(placeholder(x), windows, axis)
    axes = range(x.ndim) if axis is None else [one_axis(i, x.ndim) for i in integers(axis)]

    def take(whole: TracedArray) -> TracedArray:
        for along, window in zip(axes, windows, strict=True):
            whole = traced(op("_SlidingWindows", whole, axis=along, size=window))
        return whole

    return view_of(x, take, None)
