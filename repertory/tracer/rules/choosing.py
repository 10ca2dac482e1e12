"""Functions that pick elements, write to picked ones, or call back for each part of an array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from repertory.tracer.array import TracedArray, cast, fresh, is_weak, traced
from repertory.tracer.rules.indexing import fitted, gather
from repertory.tracer.rules.shapes import placeholder
from repertory.tracer.rules.table import (
    Like,
    count_of,
    np,
    one_axis,
    op_with_sizes,
    promoted,
    require,
    rule,
    writable,
    write_out,
)
from repertory.tracer.widening import widened


@rule("nonzero")
def nonzero(a: Like) -> tuple[TracedArray, ...]:
    points = argwhere(a)
    if not points.sizes[1]:
        raise ValueError("Calling nonzero on 0d arrays is not allowed")
    return tuple(points[:, axis] for axis in range(points.sizes[1]))


@rule("argwhere")
def argwhere(a: Like) -> TracedArray:
    mask = cast(a, bool)
    return traced(op_with_sizes((None, mask.ndim), "Where", mask))


@rule("flatnonzero")
def flatnonzero(a: Like) -> TracedArray:
    return nonzero(np.ravel(a))[0]


@rule("take")
def take(a: Like, indices: Like, axis: Any = None, out: Like = None, mode: str = "raise") -> Any:
    a = traced(a)
    a, axis = (np.ravel(a), 0) if axis is None else (a, one_axis(axis, a.ndim))
    indices = traced(indices)
    if indices.dtype.kind == "b" or 0 in indices.sizes:
        indices = cast(indices, np.int64)
    if mode != "raise":
        size, wide = count_of(a, axis), cast(indices, np.int64)
        indices = {"wrap": np.remainder(wide, size), "clip": np.clip(wide, 0, size - 1)}[mode]
    return a[(*[slice(None)] * axis, indices)]


def _along_axis(shape: tuple[int, ...], indices: Like, axis: Any) -> tuple[Any, ...]:
    indices, axis = traced(indices), one_axis(axis, len(shape))
    if indices.ndim != len(shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    grids = np.ix_(*(range(1 if i == axis else size) for i, size in enumerate(shape)))
    return (*grids[:axis], indices, *grids[axis + 1 :])


@rule("take_along_axis")
def take_along_axis(arr: Like, indices: Like, axis: Any = -1) -> Any:
    arr, axis = (np.ravel(traced(arr)), 0) if axis is None else (traced(arr), axis)
    return arr[_along_axis(arr.shape, indices, axis)]


@rule("put_along_axis")
def put_along_axis(arr: Like, indices: Like, values: Like, axis: int) -> None:
    writable(arr)[_along_axis(arr.shape, indices, axis)] = values


@rule("compress")
def compress(condition: Like, a: Like, axis: Any = None, out: Like = None) -> Any:
    a = traced(a)
    a, axis = (np.ravel(a), 0) if axis is None else (a, one_axis(axis, a.ndim))
    return gather(a, traced(np.nonzero(condition)[0]), axis)


@rule("copyto")
def copyto(dst: Like, src: Like, casting: str = "same_kind", where: Like = True) -> None:
    source = cast(src, np.result_type(src, writable(dst))) if is_weak(src) else traced(src)
    write_out(dst, fitted(source, dst.shape), casting, where)


@rule("fill_diagonal")
def fill_diagonal(a: Like, val: Like) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError("array must be at least 2-d, with equal sizes if it has more")
    places = np.arange(min(a.shape))
    writable(a)[(places,) * a.ndim] = np.resize(traced(val), len(places)) if np.ndim(val) else val


@rule("choose")
def choose(a: Like, choices: Any, out: Like = None, mode: str = "raise") -> Any:
    which, options = cast(a, np.int64), promoted(*choices)
    if mode == "raise":
        which = require(which, (which >= 0) & (which < len(options)), "invalid entry in choices")
    which = which % len(options) if mode == "wrap" else np.clip(which, 0, len(options) - 1)
    return np.select([which == i for i in range(len(options))], options, options[0])[()]


@rule("extract")
def extract(condition: Like, arr: Like) -> Any:
    return np.compress(np.ravel(traced(condition)), arr)


@rule("piecewise")
def piecewise(x: Like, condlist: Any, funclist: Any, *args: Any, **kwargs: Any) -> Any:
    """As in NumPy, each function sees only the elements that are its own."""
    x = traced(x)
    is_single = not isinstance(condlist, list | tuple) and np.ndim(condlist) == x.ndim
    conditions = [cast(c, bool) for c in ([condlist] if is_single else condlist)]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.any(np.stack(conditions), 0))
    result = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        result[condition] = (
            widened(piece)(x[condition], *args, **kwargs) if callable(piece) else piece
        )
    return result


@rule("putmask")
def putmask(a: Like, /, mask: Like, values: Like) -> None:
    repeated = np.resize(cast(values, writable(a).dtype), a.shape)
    a[...] = np.where(np.reshape(mask, a.shape), repeated, a)


@rule("put")
def put(a: Like, ind: Like, v: Like) -> None:
    places, flat = np.ravel(traced(ind)), writable(a).flatten()
    flat[places] = np.resize(cast(v, a.dtype), places.shape)
    a[...] = flat.reshape(a.shape)


@rule("apply_along_axis")
def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Like, *args: Any, **kwargs: Any
) -> Any:
    axis = one_axis(axis, arr.ndim)
    rows = np.moveaxis(arr, axis, -1)
    places = np.ndindex(rows.shape[:-1])
    parts = [traced(widened(func1d)(rows[place], *args, **kwargs)) for place in places]
    if not parts:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    first = parts[0]
    joined = np.stack(parts, dtype=first.dtype, casting="unsafe")
    own = range(rows.ndim - 1, rows.ndim - 1 + first.ndim)
    shaped = joined.reshape(rows.shape[:-1] + first.shape)
    return fresh(np.moveaxis(shaped, own, range(axis, axis + first.ndim)))


@rule("ix_", keeps_aliases=True)
def ix_(*args: Like) -> Any:
    lines = [traced(line) for line in args]
    if any(line.ndim != 1 for line in lines):
        raise ValueError("Cross index must be 1 dimensional")
    lines = [np.nonzero(line)[0] if line.dtype.kind == "b" else line for line in lines]
    return tuple(
        line[tuple(slice(None) if axis == own else None for axis in range(len(lines)))]
        for own, line in enumerate(lines)
    )


def _by_shape_alone(name: str) -> None:
    @rule(name)
    def indices(arr: Like, *args: Any, **kwargs: Any) -> Any:
        return getattr(np, name)(placeholder(arr), *args, **kwargs)


for _name in ("diag_indices_from", "tril_indices_from", "triu_indices_from"):
    _by_shape_alone(_name)
