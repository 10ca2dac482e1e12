"""Sorting, order statistics and counting."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from repertory.graph.tensors import STRING
from repertory.tracer.array import TracedArray, cast, holds_traced, is_weak, traced
from repertory.tracer.control_flow import short_cut
from repertory.tracer.rules.delegated import delegate
from repertory.tracer.rules.table import (
    Like,
    axes_of,
    inexact,
    np,
    one_axis,
    op_with_sizes,
    require,
    rule,
)
from repertory.tracer.trace import active_trace

_MANY_POINTS = 2**16
_LONG_TABLE = 64
_HUGE_TABLE = 2**12
_ORDER_SAMPLES = 64


def _along(name: str, a: Like, axis: Any) -> Any:
    x = np.ravel(traced(a)) if axis is None else traced(a)
    axis = one_axis(axis or 0, x.ndim)
    if x.dtype == STRING:  # UTF-8 puts text in the order of its code points, as NumPy does.
        order = delegate("argsort", x, axis, "stable")
        return order if name == "_ArgSort" else np.take_along_axis(x, order, axis)
    return op_with_sizes(x.sizes, name, x, axis=axis)


@rule("sort")
def sort(a: Like, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _along("_Sort", a, axis)


@rule("argsort")
def argsort(a: Like, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if stable or kind in ("stable", "mergesort"):
        return _along("_ArgSort", np.atleast_1d(a) if not a.ndim else a, axis)
    return delegate("argsort", a, axis, kind)  # Only NumPy knows how it orders ties.


def _sorted_rows(x: TracedArray, axes: tuple[int, ...]) -> Any:
    """The axes to reduce, as one last axis."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    moved = np.moveaxis(x, axes, range(len(kept), x.ndim))
    return np.sort(moved.reshape(*kept, math.prod(x.shape[axis] for axis in axes)))


def _with_nans(result: Like, rows: TracedArray) -> Any:
    last = rows[..., -1]
    return np.where(np.isnan(last), last, result)[()] if rows.dtype.kind == "f" else result


def _is_plain_case(x: TracedArray) -> bool:
    return x.is_static and x.size > 0 and x.dtype.kind in "iuf"


@rule("median")
def median(a: Like, axis: Any = None, out: Like = None, *, keepdims: bool = False) -> Any:
    if not _is_plain_case(x := traced(a)):
        return delegate("median", x, axis, keepdims=keepdims)
    axes = axes_of(axis, x.ndim)
    rows = _sorted_rows(x, axes)
    count = rows.shape[-1]
    result = _with_nans(np.mean(rows[..., (count - 1) // 2 : count // 2 + 1], -1), rows)
    return np.expand_dims(result, axes) if keepdims else result


def _order_statistic(name: str, whole: int) -> None:
    @rule(name)
    def statistic(
        a: Like, q: Like, axis: Any = None, *, keepdims: bool = False, **options: Any
    ) -> Any:
        x = traced(a)
        is_fixed = not holds_traced(q) and np.ndim(q) < 2 and np.size(q) > 0
        if options not in ({}, {"method": "linear"}) or not (is_fixed and _is_plain_case(x)):
            if is_weak(q) and holds_traced(q):  # As a tensor it would not be weak.
                q = cast(q, inexact(x).dtype)
            return delegate(name, x, q, axis, keepdims=keepdims, **options)
        dtype = getattr(np, name)(np.zeros(1, x.dtype), q).dtype
        axes = axes_of(axis, x.ndim)
        rows = _sorted_rows(x, axes)
        last = rows.shape[-1] - 1
        picks = [_between(rows, last * (float(part) / whole), dtype) for part in np.ravel(q)]
        picks = [np.expand_dims(pick, axes) if keepdims else pick for pick in picks]
        return np.stack(picks) if np.ndim(q) else picks[0]


def _between(rows: TracedArray, place: float, dtype: Any) -> Any:
    below, share = int(place), place % 1
    low, high = (rows[..., min(i, rows.shape[-1] - 1)] for i in (below, below + 1))
    gap = cast(inexact(high) - inexact(low), dtype)
    result = low + gap * share if share < 0.5 else high - gap * (1 - share)
    return cast(_with_nans(result, rows), dtype)


_order_statistic("quantile", 1)
_order_statistic("percentile", 100)


@rule("bincount")
def bincount(x: Like, /, weights: Like = None, minlength: int = 0) -> Any:
    """With `minlength` the result has that size, so that the code after it can know its shape."""
    labels, size = traced(x), operator.index(minlength)
    is_known = labels.as_value().constant is not None and weights is None
    if size <= 0 or is_known or labels.ndim != 1 or labels.dtype.kind not in "biu":
        return delegate("bincount", labels, weights, size)
    labels = cast(labels, np.int64)
    labels = require(
        labels,
        (labels >= 0) & (labels < size),
        f"np.bincount is traced for values from 0 to below its minlength, {size}. Make that "
        "larger, or leave it out",
    )
    if weights is not None and traced(weights).sizes != labels.sizes:
        raise ValueError("The weights and list don't have the same length.")
    amounts = np.ones_like(labels) if weights is None else cast(weights, np.float64)
    return op_with_sizes((size,), "UnsortedSegmentSum", amounts, labels, size)


@rule("interp")
def interp(
    x: Like, xp: Like, fp: Like, left: Like = None, right: Like = None, period: Like = None
) -> Any:
    knots, values = traced(xp), traced(fp)
    is_plain_case = knots.is_static and knots.ndim == 1 and knots.sizes == values.sizes
    if period is not None or values.dtype.kind == "c" or not is_plain_case or len(knots) < 2:
        return delegate("interp", x, knots, values, left, right, period)
    x, knots, values = (cast(array, np.float64) for array in (x, knots, values))
    own = functools.partial(_interpolated, x, knots, values, left, right)
    is_large = x.ndim == 1 and x.is_static and x.size >= _MANY_POINTS
    if not is_large or len(knots) < _LONG_TABLE or active_trace().is_differentiated:
        return own()
    # NumPy walks along a table in step with points that are in order. We search for each one.
    rises = np.all(np.diff(x[:: x.size // _ORDER_SAMPLES]) >= 0)
    return short_cut(rises, lambda: delegate("interp", x, knots, values, left, right), own)


def _interpolated(x: Like, knots: Like, values: Like, left: Like, right: Like) -> Any:
    before = np.clip(np.searchsorted(knots, x, "right") - 1, 0, len(knots) - 2)
    if len(knots) > _HUGE_TABLE:  # Not by the number of points, which a batcher varies.
        line = _lines(knots[before], knots[before + 1], values[before], values[before + 1])
    else:
        line = [part[before] for part in _lines(knots[:-1], knots[1:], values[:-1], values[1:])]
    start, base, slope = line
    inside = np.where((x == start) & ~np.isfinite(slope), base, slope * (x - start) + base)
    places = [x > knots[-1], x < knots[0], x == knots[-1], x == -np.inf]
    ends = [values[-1] if right is None else right, values[0] if left is None else left]
    return np.select(places, [*ends, values[-1], values[0]], inside)[()]


def _lines(x0: Like, x1: Like, y0: Like, y1: Like) -> list[Any]:
    """A point of each segment, and its slope. Infinities come out as they do in NumPy."""
    is_level = np.isinf(y0) & (np.isfinite(y1) | (y0 == y1))
    slope = np.where(is_level, 0, (y1 - y0) / np.where(x0 == x1, 1, x1 - x0))
    is_endless = np.isinf(x0)
    return [np.where(is_endless, x1, x0), np.where(is_endless, y1, y0), slope]
