"""Sums, extremes, means and their running forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from repertory.kernels.numpy_calls import NUMPY_FUNCTIONS
from repertory.tracer.array import TracedArray, cast, op, traced
from repertory.tracer.rules.delegated import delegate
from repertory.tracer.rules.joining import slice_along
from repertory.tracer.rules.table import (
    UFUNC_METHODS,
    Like,
    axes_of,
    call_function,
    count_of,
    inexact,
    np,
    one_axis,
    op_with_sizes,
    reduction_axes,
    require,
    rule,
    spread_over,
    unsupported,
    vector,
    write_out,
)
from repertory.tracer.trace import active_trace


def _reduce(name: str, x: TracedArray, axis: Any, keepdims: Any) -> TracedArray:
    axes = reduction_axes(x, axis)
    sizes = [1 if i in axes else n for i, n in enumerate(x.sizes) if keepdims or i not in axes]
    return traced(op_with_sizes(sizes, name, x, vector(axes), keep_dims=bool(keepdims)))


def _accumulating(a: Like, dtype: Any) -> TracedArray:
    """Small integers are summed as wide ones."""
    x = traced(a)
    if dtype is None:
        dtype = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    return cast(x, dtype)


def _masked(x: TracedArray, where: Like, filler: Like) -> TracedArray:
    if where is True:
        return x
    return traced(np.where(spread_over(where, x), x, cast(filler, x.dtype)))


def _total(names: str, name: str, for_booleans: str, combine: Any) -> Callable[..., Any]:
    @rule(names)
    def total(
        a: Like,
        axis: Any = None,
        dtype: Any = None,
        out: Like = None,
        keepdims: Any = False,
        initial: Like = None,
        where: Like = True,
    ) -> Any:
        x = _accumulating(a, getattr(out, "dtype", None) if dtype is None else dtype)
        x = _masked(x, where, combine.identity)
        result = _reduce(for_booleans if x.dtype.kind == "b" else name, x, axis, keepdims)
        return result if initial is None else combine(result, cast(initial, x.dtype))

    return total


def _extreme(names: str, name: str, for_booleans: str, combine: Any) -> Callable[..., Any]:
    @rule(names)
    def extreme(
        a: Like,
        axis: Any = None,
        out: Like = None,
        keepdims: Any = False,
        initial: Like = None,
        where: Like = True,
    ) -> Any:
        x = traced(a)
        if x.dtype.kind == "c":
            raise unsupported(f"np.{names.split()[0]} of complex numbers", "Take np.abs or .real")
        if initial is None:
            if where is not True:
                raise ValueError("to use a where mask one has to specify 'initial'")
            x = _not_empty(
                x, axis, f"reduction operation {combine.__name__}, which has no identity"
            )
        x = _masked(x, where, initial)
        result = _reduce(for_booleans if x.dtype.kind == "b" else name, x, axis, keepdims)
        return result if initial is None else combine(result, cast(initial, x.dtype))

    return extreme


def _not_empty(x: TracedArray, axis: Any, what: str) -> TracedArray:
    count = count_of(x, axis)
    if type(count) is not int:
        return require(x, count > 0, f"zero-size array to {what}")
    if not count:
        raise ValueError(f"zero-size array to {what}")
    return x


def _logical(names: str, name: str, filler: bool) -> Callable[..., Any]:
    @rule(names)
    def logical(
        a: Like, axis: Any = None, out: Like = None, keepdims: Any = False, *, where: Like = True
    ) -> Any:
        return _reduce(name, _masked(cast(a, bool), where, filler), axis, keepdims)

    return logical


def _position_of_extreme(names: str, name: str) -> None:
    @rule(names)
    def position(a: Like, axis: Any = None, out: Like = None, *, keepdims: Any = False) -> Any:
        x = traced(a)
        if x.dtype.kind == "c":
            raise unsupported(f"np.{names} of complex numbers", "Take np.abs or .real")
        flat, along = (
            (np.ravel(x), 0) if axis is None or not x.ndim else (x, one_axis(axis, x.ndim))
        )
        flat = _not_empty(cast(flat, np.uint8) if x.dtype.kind == "b" else flat, along, names)
        sizes = flat.sizes[:along] + flat.sizes[along + 1 :]
        result = op_with_sizes(sizes, name, flat, along, output_type=np.int64)
        if not keepdims or not x.ndim:
            return result
        return result[
            tuple(None if axis is None or i == along else slice(None) for i in range(x.ndim))
        ]


def _running(names: str, name: str, combine: Any) -> Callable[..., Any]:
    @rule(names)
    def running(a: Like, axis: Any = None, dtype: Any = None, out: Like = None) -> Any:
        x = _accumulating(a, getattr(out, "dtype", None) if dtype is None else dtype)
        if x.dtype.kind == "b":
            return accumulate(combine, x, axis)
        x, axis = (np.ravel(x), 0) if axis is None or not x.ndim else (x, one_axis(axis, x.ndim))
        return op_with_sizes(x.sizes, name, x, axis)

    return running


def _cumulative(names: str, running: Callable[..., Any], identity: int) -> None:
    @rule(names)
    def cumulative(
        x: Like,
        /,
        *,
        axis: Any = None,
        dtype: Any = None,
        out: Like = None,
        include_initial: bool = False,
    ) -> Any:
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension, axis is required")
        result = running(x, axis, dtype)
        widths = [
            (int(include_initial and i == one_axis(axis or 0, result.ndim)), 0)
            for i in range(result.ndim)
        ]
        return np.pad(result, widths, constant_values=identity)


_total("sum", "Sum", "Any", np.add)
_total("prod", "Prod", "All", np.multiply)
_extreme("max amax", "Max", "Any", np.maximum)
_extreme("min amin", "Min", "All", np.minimum)
_logical("any", "Any", False)
_logical("all", "All", True)
_position_of_extreme("argmax", "_ArgMax")
_position_of_extreme("argmin", "_ArgMin")
_cumulative("cumulative_sum", _running("cumsum", "Cumsum", np.logical_or), 0)
_cumulative("cumulative_prod", _running("cumprod", "Cumprod", np.logical_and), 1)


@rule("mean")
def mean(
    a: Like,
    axis: Any = None,
    dtype: Any = None,
    out: Like = None,
    keepdims: Any = False,
    *,
    where: Like = True,
) -> Any:
    x = inexact(a) if dtype is None else cast(a, dtype)
    if where is True and x.dtype.kind in "fc":
        return _reduce("Mean", x, axes_of(axis, x.ndim), keepdims)
    count = np.sum(spread_over(where, x), axis, keepdims=keepdims)
    return cast(np.sum(x, axis, x.dtype, keepdims=keepdims, where=where) / count, x.dtype)


@rule("count_nonzero", keeps_aliases=True)
def count_nonzero(a: Like, axis: Any = None, *, keepdims: Any = False) -> Any:
    count = np.sum(cast(a, bool), axis, keepdims=keepdims)
    is_python_int = axis is None and not keepdims and type(np.count_nonzero(0)) is int
    return count.item() if is_python_int else count  # It is one before NumPy 2.3.


@rule("ptp")
def ptp(a: Like, axis: Any = None, out: Like = None, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def log_sum_exp(a: Like, axis: Any, keepdims: Any = False) -> Any:
    x = np.logaddexp(a, -np.inf)
    top = np.max(x, axis, keepdims=True, initial=-np.inf)
    top = op("StopGradient", np.where(np.isfinite(top), top, 0))
    result = np.log(np.sum(np.exp(x - top), axis, keepdims=True)) + top
    return result if keepdims else np.squeeze(result, reduction_axes(x, axis))


REDUCERS = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
ACCUMULATORS = (
    *REDUCERS,
    np.logaddexp,
    np.logical_xor,
    np.bitwise_and,
    np.bitwise_or,
    np.bitwise_xor,
)
"""These are associative."""


def reduce(
    ufunc: Any, a: Like, axis: Any = 0, dtype: Any = None, out: Any = None, **options: Any
) -> Any:
    options |= {} if dtype is None else {"dtype": dtype}
    options |= {} if out is None else {"out": out[0]}
    if ufunc in REDUCERS:
        return call_function(REDUCERS[ufunc], (a, axis), options)
    if options.keys() - {"keepdims"} or ufunc not in ACCUMULATORS:
        return NotImplemented
    if ufunc is np.logaddexp:
        return log_sum_exp(a, axis, **options)
    x, axes = traced(a), reduction_axes(traced(a), axis)
    return delegate(f"{ufunc.__name__}.reduce", x, axes, **options)


_AS_EXTREME = {np.logical_or: np.maximum, np.logical_and: np.minimum}


def accumulate(ufunc: Any, a: Like, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    if ufunc in (np.add, np.multiply):
        running = np.cumsum if ufunc is np.add else np.cumprod
        return call_function(running, (a, one_axis(axis, a.ndim), dtype, out and out[0]), {})
    if ufunc not in ACCUMULATORS:
        return NotImplemented
    if out is not None:
        result = accumulate(ufunc, a, axis, out[0].dtype if dtype is None else dtype)
        return write_out(out[0], result, "unsafe", may_broadcast=False)
    x, axis = (np.ravel(a), 0) if axis is None else (traced(a), one_axis(axis, a.ndim))
    x = cast(x, ufunc.resolve_dtypes((x.dtype, x.dtype, None))[2] if dtype is None else dtype)
    if x.dtype.kind == "b" and ufunc in _AS_EXTREME:
        return cast(accumulate(_AS_EXTREME[ufunc], cast(x, np.dtype(np.uint8)), axis), x.dtype)
    if ufunc in (np.maximum, np.minimum) and x.dtype.kind in "iuf":
        return op_with_sizes(x.sizes, "_Cummax" if ufunc is np.maximum else "_Cummin", x, axis)
    needs_gradient = x.dtype.kind == "f" and active_trace().is_differentiated
    if (name := f"{ufunc.__name__}.accumulate") in NUMPY_FUNCTIONS and not needs_gradient:
        return delegate(name, x, axis)
    reach = 1
    while reach < x.shape[axis]:  # Each round doubles how far back an element has looked.
        later = ufunc(slice_along(x, axis, 0, -reach), slice_along(x, axis, reach))
        x = np.concatenate([slice_along(x, axis, 0, reach), later], axis)
        reach *= 2
    return np.copy(x)


UFUNC_METHODS.update(reduce=reduce, accumulate=accumulate)
