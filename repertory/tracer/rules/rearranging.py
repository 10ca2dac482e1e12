"""Repeating, removing, inserting, rolling and padding; triangles and diagonal matrices."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from repertory.graph import trees
from repertory.tracer.array import (
    TracedArray,
    cast,
    fresh,
    holds_traced,
    is_open,
    op,
    traced,
    with_sizes,
)
from repertory.tracer.rules.delegated import delegate
from repertory.tracer.rules.indexing import assignable, fitted, wrapped
from repertory.tracer.rules.joining import array_split, concatenate, slice_along
from repertory.tracer.rules.shapes import reshaped, spread
from repertory.tracer.rules.table import (
    Like,
    count_of,
    integers,
    np,
    one_axis,
    require,
    rule,
    unsupported,
    vector,
)

# A few long runs are quicker to copy than to gather. The length is their mean.
_MAX_RUNS = 16
_SHORTEST_RUN = 8


@rule("tile")
def tile(A: Like, reps: Any) -> TracedArray:
    x, counts = traced(A), integers(reps)
    x = reshaped(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return fresh(op("Tile", x, vector((1,) * (x.ndim - len(counts)) + counts)))


def _with_axis(a: Like, axis: Any) -> tuple[TracedArray, int]:
    x = traced(a)
    return (np.ravel(x), 0) if axis is None else (x, one_axis(axis, x.ndim))


def _rearranged(a: Like, axis: Any, arrange: Callable[[Any], Any]) -> Any:
    """Have NumPy rearrange the positions along an axis, and move the elements likewise."""
    x, axis = _with_axis(a, axis)
    return _picked(x, axis, arrange(np.arange(x.shape[axis])))


def _picked(x: TracedArray, axis: int, places: Any) -> Any:
    if places.ndim == 1 and places.size >= _SHORTEST_RUN:
        breaks = np.flatnonzero(np.diff(places) != 1) + 1
        if len(breaks) < min(_MAX_RUNS, places.size // _SHORTEST_RUN):
            runs = np.split(places, breaks)
            return concatenate([slice_along(x, axis, run[0], run[-1] + 1) for run in runs], axis)
    return np.take(x, places, axis)


@rule("repeat")
def repeat(a: Like, repeats: Any, axis: Any = None) -> Any:
    x, axis = (np.ravel(traced(a)), 0) if axis is None else (np.atleast_1d(traced(a)), axis)
    if is_open(repeats):
        return np.take(x, delegate("repeat", np.arange(x.shape[axis]), repeats), axis)
    counts = np.asarray(repeats)
    if counts.ndim or counts < 0:
        return _rearranged(x, axis, lambda places: np.repeat(places, counts))
    axis = one_axis(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = spread(np.expand_dims(x, axis + 1), (*before, size, int(counts), *after))
    return reshaped(copies, (*before, size * int(counts), *after))


@rule("delete")
def delete(arr: Like, obj: Any, axis: Any = None) -> Any:
    x, axis = _with_axis(arr, axis)
    obj = traced(obj) if holds_traced(obj) else obj
    if is_open(obj) and obj.ndim:
        is_kept = np.ones(x.shape[axis], bool, like=x)
        is_kept[obj] = False
        return x[(*[slice(None)] * axis, is_kept)]
    if is_open(obj):
        kept = np.arange(x.shape[axis] - 1)
        return np.take(x, kept + (kept >= _place(obj, x.shape[axis], x.shape[axis])), axis)
    gone = _places(obj, x.shape[axis], x.shape[axis])
    if len(gone) >= _MAX_RUNS:
        return _rearranged(x, axis, lambda places: np.delete(places, gone))
    cuts = itertools.pairwise([-1, *np.unique(gone), x.shape[axis]])
    return concatenate([slice_along(x, axis, last + 1, stop) for last, stop in cuts], axis)


@rule("insert")
def insert(arr: Like, obj: Any, values: Like, axis: Any = None) -> Any:
    x, axis = _with_axis(arr, axis)
    size, new = x.shape[axis], assignable(values, x.dtype)
    if is_open(obj) and not obj.ndim:
        joined, place = insert(x, size, new, axis), _place(obj, size, size + 1)
        slots, count = np.arange(joined.shape[axis]), joined.shape[axis] - size
        later = np.where(slots < place + count, slots - place + size, slots - count)
        return np.take(joined, np.where(slots < place, slots, later), axis)
    if any(map(is_open, trees.flatten(obj)[0])):
        raise unsupported("np.insert at several traced places", "Insert at one at a time")
    if np.ndim(obj) > 1:
        raise ValueError("the positions for np.insert have to be a vector or a scalar")
    places = _places(obj, size, size + 1)
    count = len(places)
    if count == 1:  # All the values go there.
        new = reshaped(new, (1,) * (x.ndim - new.ndim) + new.shape)
        new = new if type(obj) is slice or np.ndim(obj) else np.moveaxis(new, 0, axis)
        count = new.shape[axis]
    new = fitted(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if len(places) >= _MAX_RUNS:
        order = np.insert(np.arange(size), places, size + np.arange(count))
        return np.take(concatenate([x, new], axis), order, axis)
    order = np.argsort(places, stable=True)
    parts = array_split(x, places[order], axis)
    added = [new] if len(order) == 1 else [slice_along(new, axis, i, i + 1) for i in order]
    return concatenate([*itertools.chain(*zip(parts, added, strict=False)), parts[-1]], axis)


def _place(index: TracedArray, size: int, limit: int) -> TracedArray:
    if traced(index).dtype.kind == "b":
        raise ValueError(f"a boolean argument has to be a vector for the {size} places")
    place = wrapped(traced(index).astype(np.int64, casting="same_kind"), size)
    return require(place, (place >= 0) & (place < limit), f"index out of bounds for size {size}")


def _places(obj: Any, size: int, limit: int) -> Any:
    """The positions that `np.insert` or `np.delete` is given, as a vector with none negative."""
    places = np.arange(*obj.indices(size)) if type(obj) is slice else np.asarray(obj)
    if places.dtype.kind == "b":
        if places.ndim != 1 or (len(places) != size and size == limit):
            raise ValueError(f"a boolean argument has to be a vector for the {size} places")
        places = np.flatnonzero(places)
    if places.size and places.dtype.kind not in "iu":
        raise IndexError("the positions have to be integers or booleans")
    places = places.astype(np.int64).ravel()
    if (outside := (places < -size) | (places >= limit)).any():
        raise IndexError(f"index {places[outside][0]} is out of bounds for size {size}")
    return np.where(places < 0, places + size, places)


@rule("resize")
def resize(a: Like, new_shape: Any) -> Any:
    if not traced(a).size:
        return np.zeros_like(a, shape=new_shape)
    flat, shape = np.ravel(traced(a)), np.broadcast_to(False, integers(new_shape)).shape
    copies, rest = divmod(math.prod(shape), flat.size)
    whole = reshaped(spread(flat, (copies, flat.size)), (copies * flat.size,))
    return fresh(reshaped(concatenate([whole, flat[:rest]]), shape))


@rule("roll")
def roll(a: Like, shift: Any, axis: Any = None) -> Any:
    x = traced(a)
    if axis is None:
        return fresh(reshaped(roll(np.ravel(x), shift, 0), x.shape))
    shifts = list(shift) if np.iterable(shift) else [shift]
    for which, along in np.broadcast(np.arange(len(shifts)), axis):
        size, distance = x.shape[one_axis(along, x.ndim)], shifts[which]
        if size and holds_traced(distance):
            x = np.take(x, (np.arange(size) - distance) % size, along)
        elif size and (cut := -int(distance) % size):
            x = concatenate([slice_along(x, along, cut), slice_along(x, along, 0, cut)], along)
    return x


@rule("pad")
def pad(array: Like, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    x = traced(array)
    if isinstance(pad_width, dict):
        by_axis = {one_axis(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(x.ndim)]
    widths = np.broadcast_to(np.asarray(pad_width), (x.ndim, 2))
    if widths.dtype.kind != "i" or (widths < 0).any():
        raise ValueError("`pad_width` must be of integers that are not negative")
    if mode == "constant" and options.keys() <= {"constant_values"}:
        return fresh(_pad_with(x, widths, cast(options.get("constant_values", 0), x.dtype)))
    only_copies = mode in ("edge", "wrap", "reflect", "symmetric")
    if not (only_copies and x.is_static) or options not in ({}, {"reflect_type": "even"}):
        if callable(mode) or mode == "empty":
            raise unsupported(f"np.pad in mode {mode!r}")
        return delegate("pad", x, widths.tolist(), mode, **options)
    return fresh(_extended(x, widths.tolist(), mode))


def _extended(x: TracedArray, widths: list[list[int]], mode: str) -> Any:
    """Each part is padded along the later axes first, so that it can be built in its place."""
    if not widths:
        return x
    axis, (before, after) = x.ndim - len(widths), widths[0]
    size, reach = x.shape[axis], max(before, after) + 1
    near = np.r_[:reach, size - reach : size] if size > 2 * reach else np.arange(size)
    places = np.pad(near, (before, after), mode)
    head = [_picked(x, axis, places[:before])] if before else []
    tail = [_picked(x, axis, places[-after:])] if after else []
    return concatenate([_extended(part, widths[1:], mode) for part in (*head, x, *tail)], axis)


def _pad_with(x: TracedArray, widths: Any, values: TracedArray) -> TracedArray:
    if not values.ndim:
        sizes = [
            None if n is None else n + int(w.sum()) for n, w in zip(x.sizes, widths, strict=True)
        ]
        return with_sizes(op("PadV2", x, vector(widths), values), sizes)
    values = np.broadcast_to(values, widths.shape)
    for axis, side in np.ndindex(widths.shape):
        one_side = np.zeros_like(widths)
        one_side[axis, side] = widths[axis, side]
        x = _pad_with(x, one_side, values[axis, side])
    return x


@rule("tril")
def tril(m: Like, k: int = 0) -> Any:
    return np.where(
        np.tri(*m.shape[-2:], k=operator.index(k), dtype=bool), m, np.zeros((), m.dtype)
    )


@rule("triu")
def triu(m: Like, k: int = 0) -> Any:
    below = np.tri(*m.shape[-2:], k=operator.index(k) - 1, dtype=bool)
    return np.where(below, np.zeros((), m.dtype), m)


@rule("diag", keeps_aliases=True)
def diag(v: Like, k: int = 0) -> Any:
    x, k = traced(v), operator.index(k)
    if x.ndim == 2:
        return np.diagonal(x, k)
    if x.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    square = np.where(np.eye(count_of(x, 0), dtype=bool, like=x), x, np.zeros((), x.dtype))
    return np.pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])


@rule("diagflat")
def diagflat(v: Like, k: int = 0) -> Any:
    return diag(np.ravel(v), k)
