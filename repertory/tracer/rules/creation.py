"""New arrays. The functions that take no array arrive here when they are given `like=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from repertory.tracer.array import (
    TracedArray,
    cast,
    fresh,
    holds_traced,
    is_open,
    is_traced,
    perhaps_view_of,
    read_only,
    traced,
)
from repertory.tracer.rules.indexing import assignable
from repertory.tracer.rules.shapes import open_shape, reshaped, spread
from repertory.tracer.rules.table import (
    Like,
    integers,
    np,
    op_with_sizes,
    require,
    rule,
    unsupported,
)

_SHARED = "it writes to a plain array through a traced one. Write to a .copy()"


@rule("array", keeps_aliases=True)
def array(
    object: Like,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> TracedArray:
    x = traced(
        object
        if holds_traced(object) or isinstance(object, np.ndarray)
        else np.array(object, dtype),
        dtype,
    )
    shaped = reshaped(x, (1,) * (ndmin - x.ndim) + x.shape) if ndmin > x.ndim else x
    if not copy and isinstance(object, np.ndarray) and object.dtype == x.dtype:
        if not is_traced(object):
            return read_only(fresh(shaped), _SHARED)
        return x if shaped is x and order in ("K", None) else perhaps_view_of(x, shaped)
    return fresh(shaped, in_c_order=order == "C")


@rule("asarray asanyarray", keeps_aliases=True)
def asarray(a: Like, dtype: Any = None, order: Any = None, *, copy: Any = None) -> TracedArray:
    return array(a, dtype, copy=copy, order=order)


@rule("ascontiguousarray", keeps_aliases=True)
def ascontiguousarray(a: Like, dtype: Any = None) -> TracedArray:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@rule("asfortranarray", keeps_aliases=True)
def asfortranarray(a: Like, dtype: Any = None) -> TracedArray:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@rule("copy", keeps_aliases=True)
def copy(a: Like, order: Any = "K", subok: bool = False) -> TracedArray:
    return array(a, order=order)


@rule("full", keeps_aliases=True)
def full(shape: Any, fill_value: Like, dtype: Any = None, order: Any = "C") -> TracedArray:
    value = traced(fill_value) if dtype is None else assignable(fill_value, np.dtype(dtype))
    if given := open_shape(shape):
        return fresh(op_with_sizes(given[0], "BroadcastTo", value, given[1]))
    sizes = np.broadcast_to(np.zeros(value.shape, bool), integers(shape)).shape
    return fresh(spread(value, sizes), in_c_order=order == "C")


@rule("zeros empty", keeps_aliases=True)
def zeros(shape: Any, dtype: Any = None, order: Any = "C") -> TracedArray:
    return full(shape, 0, np.dtype(dtype), order)


@rule("ones", keeps_aliases=True)
def ones(shape: Any, dtype: Any = None, order: Any = "C") -> TracedArray:
    return full(shape, 1, np.dtype(dtype), order)


@rule("full_like", keeps_aliases=True)
def full_like(
    a: Like,
    fill_value: Like,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
) -> TracedArray:
    x = traced(a)
    dtype = x.dtype if dtype is None else dtype
    if shape is None and not x.is_static:
        value = cast(fill_value, dtype)
        return fresh(np.where(x == x, value, value))
    return full(x.shape if shape is None else shape, fill_value, dtype, order)


def _filled_like(names: str, number: int) -> None:
    @rule(names, keeps_aliases=True)
    def filled_like(
        a: Like, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None
    ) -> TracedArray:
        return full_like(a, number, dtype, order, subok, shape)


_filled_like("zeros_like empty_like", 0)
_filled_like("ones_like", 1)


def _made_by_numpy(function: Callable[..., Any], *args: Any, **kwargs: Any) -> TracedArray:
    needs = (
        f"the size of np.{function.__name__} would depend on traced values. Pass Python numbers, "
        "scale a result of a fixed size, or move this code into an @rp.kernel"
    )
    known = [arg.known(needs) if is_traced(arg) else arg for arg in args]
    return fresh(traced(function(*known, **kwargs)))


@rule("arange", keeps_aliases=True)
def arange(*bounds: Like, dtype: Any = None, **named: Any) -> TracedArray:
    is_plain_case = not named and len(bounds) < 4 and any(map(is_open, bounds))
    if not (is_plain_case and all(traced(bound).dtype.kind == "i" for bound in bounds)):
        return _made_by_numpy(np.arange, *bounds, dtype=dtype, **named)
    all_three = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    start, stop, step = (cast(bound, np.int64) for bound in all_three)
    stop = np.where(step > 0, np.maximum(start, stop), np.minimum(start, stop))
    return fresh(traced(op_with_sizes((None,), "Range", start, stop, step), dtype))


@rule("tri", keeps_aliases=True)
def tri(*args: Any, **kwargs: Any) -> TracedArray:
    return _made_by_numpy(np.tri, *args, **kwargs)


@rule("eye", keeps_aliases=True)
def eye(N: Like, M: Like = None, k: Like = 0, dtype: Any = float, order: Any = "C") -> TracedArray:
    if not any(map(is_open, (N, M, k))):
        return _made_by_numpy(np.eye, N, M, k, dtype, order)
    return fresh(cast(_places(N)[:, None] + k == _places(N if M is None else M), dtype))


def _places(count: Like) -> Any:
    """Unlike `np.arange`, it takes nothing but an integer that is not negative."""
    if not is_open(count):
        return arange(len(np.broadcast_to(0, count)))
    size = traced(count).astype(np.int64, casting="same_kind")
    return arange(require(size, size >= 0, "a size or a number of samples cannot be negative"))


@rule("identity", keeps_aliases=True)
def identity(n: Like, dtype: Any = None) -> TracedArray:
    return eye(n, dtype=dtype)


@rule("linspace")
def linspace(
    start: Like,
    stop: Like,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    count = num if is_open(num) else len(np.broadcast_to(0, num))
    start, stop = (cast(x, np.result_type(start, stop, 1.0)) for x in (start, stop))
    span, divisions = stop - start, count - 1 if endpoint else count
    step = span / cast(np.maximum(divisions, 1), span.dtype)
    places = _places(count)[(..., *[None] * span.ndim)]
    points = cast(places, span.dtype) * step + start
    if endpoint:
        points = np.where(places == np.maximum(divisions, 1), stop, points)
    if dtype is not None:
        points = cast(np.floor(points) if np.dtype(dtype).kind in "iu" else points, dtype)
    points = np.moveaxis(points, 0, axis)
    return (points, step if divisions > 0 else np.nan) if retstep else points


@rule("logspace")
def logspace(
    start: Like, stop: Like, num: int = 50, endpoint: bool = True, base: float = 10.0
) -> Any:
    return np.power(float(base), linspace(start, stop, num, endpoint))


@rule("geomspace")
def geomspace(start: Like, stop: Like, num: int = 50, endpoint: bool = True) -> Any:
    dtype = np.result_type(traced(start), traced(stop), 1.0, np.float64)
    if dtype.kind == "c":
        raise unsupported("np.geomspace of complex numbers", "Use np.logspace")
    first, last = cast(start, dtype), cast(stop, dtype)
    first = require(first, (first != 0) & (last != 0), "Geometric sequence cannot include zero")
    sign = np.sign(first)
    points = sign * logspace(np.log10(first * sign), np.log10(last * sign), num, endpoint)
    places = _places(num)[(..., *[None] * (points.ndim - 1))]
    if endpoint:  # Both ends are exact.
        points = np.where(places == num - 1, last, points)
    return np.where(places == 0, first, points)


@rule("meshgrid", keeps_aliases=True)
def meshgrid(*xi: Like, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    lines = [np.ravel(traced(x)) for x in xi]
    grids = np.meshgrid(*(np.empty(x.size, bool) for x in lines), sparse=True, indexing=indexing)
    shaped = [reshaped(x, grid.shape) for x, grid in zip(lines, grids, strict=True)]
    pairs = zip(lines, shaped if sparse else np.broadcast_arrays(*shaped), strict=True)
    return type(grids)(fresh(grid) if copy else perhaps_view_of(x, grid) for x, grid in pairs)
