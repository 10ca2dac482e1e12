"""Differences between neighbours, and the trapezoidal rule."""

from __future__ import annotations

import operator
from typing import Any

from repertory.tracer.array import TracedArray, cast, is_weak, traced
from repertory.tracer.rules.joining import slice_along
from repertory.tracer.rules.table import Like, axes_of, inexact, np, one_axis, rule


@rule("diff", keeps_aliases=True)
def diff(a: Like, n: int = 1, axis: int = -1, prepend: Like = None, append: Like = None) -> Any:
    if (order := operator.index(n)) == 0:
        return a
    x = traced(a)
    if order < 0 or not x.ndim:
        raise ValueError("np.diff takes an array with an axis, and an order that is not negative")
    axis = one_axis(axis, x.ndim)
    one_thick = [1 if i == axis else size for i, size in enumerate(x.sizes)]
    parts = [traced(part) for part in (prepend, x, append) if part is not None]
    x = np.concatenate([p if p.ndim else np.broadcast_to(p, one_thick) for p in parts], axis)
    subtract = np.not_equal if x.dtype.kind == "b" else np.subtract
    for _ in range(order):
        x = subtract(slice_along(x, axis, 1), slice_along(x, axis, None, -1))
    return x


@rule("ediff1d")
def ediff1d(ary: Like, to_end: Like = None, to_begin: Like = None) -> Any:
    x = np.ravel(traced(ary))
    parts = [part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    return np.concatenate([np.ravel(traced(part)) for part in parts], dtype=x.dtype)


@rule("trapezoid trapz")
def trapezoid(y: Like, x: Like = None, dx: Like = 1.0, axis: int = -1) -> Any:
    y = traced(y)
    axis = one_axis(axis, y.ndim)
    if x is not None and traced(x).ndim == 1:
        dx = np.diff(traced(x))[(..., *[None] * (y.ndim - axis - 1))]
    elif x is not None:
        dx = np.diff(traced(x), axis=axis - y.ndim)
    return np.sum(dx * (slice_along(y, axis, 1) + slice_along(y, axis, None, -1)) / 2.0, axis)


@rule("gradient")
def gradient(f: Like, *spacings: Like, axis: Any = None, edge_order: int = 1) -> Any:
    y = inexact(f)
    axes = axes_of(axis, y.ndim)
    if not spacings or (len(spacings) == 1 and not np.ndim(spacings[0])):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order not in (1, 2) or any(y.shape[i] <= edge_order for i in axes):
        raise ValueError("np.gradient needs an edge_order of 1 or 2, and more elements than that")
    slopes = [
        cast(_slopes(y, i, spacing, edge_order), y.dtype)
        for i, spacing in zip(axes, spacings, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(y: Any, axis: int, spacing: Like, edge_order: int) -> Any:
    """The slopes of the parabolas through each three neighbours."""

    def part(x: Like, start: Any, stop: Any) -> Any:
        return slice_along(x, axis, start, stop)

    if np.ndim(spacing):
        if np.shape(spacing) != (y.shape[axis],):
            raise ValueError("when 1d, distances must match the length of the dimension")
        steps = np.diff(inexact(spacing))[
            tuple(slice(None) if i == axis else None for i in range(y.ndim))
        ]
        chords = np.diff(y, axis=axis) / steps
        before, after = part(steps, 0, -1), part(steps, 1, None)
        middle = (part(chords, 0, -1) * after + part(chords, 1, None) * before) / (before + after)
        first, last = part(chords, 0, 1), part(chords, -1, None)
    else:
        step: TracedArray = spacing if is_weak(spacing) else traced(spacing)
        middle = (part(y, 2, None) - part(y, 0, -2)) / (2.0 * step)
        first, last = (np.diff(part(y, *ends), axis=axis) / step for ends in ((0, 2), (-2, None)))
    if edge_order == 2:  # A chord's slope is the mean of a parabola's at its ends.
        first, last = 2 * first - part(middle, 0, 1), 2 * last - part(middle, -1, None)
    return np.concatenate([first, middle, last], axis)
