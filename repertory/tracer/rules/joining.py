"""Joining and splitting."""

from __future__ import annotations

import itertools
from typing import Any

from repertory.tracer.array import (
    TracedArray,
    cast,
    op,
    traced,
    with_sizes,
)
from repertory.tracer.rules.shapes import placeholder, reshaped
from repertory.tracer.rules.table import (
    Like,
    integers,
    np,
    one_axis,
    rule,
)


def _in_one_dtype(arrays: Any, dtype: Any, casting: str) -> list[TracedArray]:
    arrays = [traced(x) for x in arrays]
    if not arrays:
        raise ValueError("need at least one array to join")
    dtypes = {x.dtype for x in arrays}
    dtype = np.result_type(*dtypes) if dtype is None else np.dtype(dtype)
    for source in dtypes:
        if not np.can_cast(source, dtype, casting):
            raise TypeError(f"Cannot cast from {source!r} to {dtype!r} by the rule {casting!r}")
    return [cast(x, dtype) for x in arrays]


def slice_along(x: Like, axis: int, start: Any = None, stop: Any = None, step: Any = None) -> Any:
    return x[(*[slice(None)] * one_axis(axis, x.ndim), slice(start, stop, step))]


@rule("concatenate concat")
def concatenate(
    arrays: Any,
    /,
    axis: Any = 0,
    out: Like = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> TracedArray:
    parts = _in_one_dtype(arrays, dtype, casting)
    if axis is None:
        parts, axis = [np.ravel(x) for x in parts], 0
    if any(x.ndim != parts[0].ndim or not x.ndim for x in parts):
        raise ValueError("the arrays to concatenate must have the same number of axes, not zero")
    axis = one_axis(axis, parts[0].ndim)
    joined = parts[0] if len(parts) == 1 else op("ConcatV2", parts, axis)
    lengths = [x.sizes[axis] for x in parts]
    total = None if None in lengths else sum(lengths)
    return with_sizes(joined, (*parts[0].sizes[:axis], total, *parts[0].sizes[axis + 1 :]))


@rule("stack")
def stack(
    arrays: Any, axis: int = 0, out: Like = None, *, dtype: Any = None, casting: str = "same_kind"
) -> TracedArray:
    parts = _in_one_dtype(arrays, dtype, casting)
    if any(x.sizes != parts[0].sizes for x in parts):
        raise ValueError("all input arrays must have the same shape")
    sizes, axis = parts[0].sizes, one_axis(axis, parts[0].ndim + 1)
    return with_sizes(op("Pack", parts, axis=axis), (*sizes[:axis], len(parts), *sizes[axis:]))


@rule("vstack")
def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> TracedArray:
    return concatenate([np.atleast_2d(traced(x)) for x in tup], 0, dtype=dtype, casting=casting)


@rule("hstack")
def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> TracedArray:
    parts = [np.atleast_1d(traced(x)) for x in tup]
    return concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype, casting=casting)


@rule("dstack")
def dstack(tup: Any) -> TracedArray:
    return concatenate([np.atleast_3d(traced(x)) for x in tup], 2)


@rule("column_stack")
def column_stack(tup: Any) -> TracedArray:
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(traced, tup)], 1)


@rule("append")
def append(arr: Like, values: Like, axis: Any = None) -> TracedArray:
    return concatenate([arr, values], axis)


@rule("block")
def block(arrays: Any) -> TracedArray:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if type(item) is list else 0

    def rank(item: Any) -> int:
        return max(map(rank, item)) if type(item) is list else traced(item).ndim

    def join(item: Any, axis: int) -> TracedArray:
        if depth(item) != -axis:
            raise ValueError("List depths are mismatched")
        if type(item) is list:
            return concatenate([join(part, axis + 1) for part in item], axis)
        return reshaped(traced(item), (1,) * (ndim - traced(item).ndim) + traced(item).shape)

    ndim = max(depth(arrays), rank(arrays))
    return join(arrays, -depth(arrays))


@rule("array_split", keeps_aliases=True)
def array_split(ary: Like, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    x = traced(ary)
    if np.iterable(indices_or_sections):
        cuts = [0, *integers(indices_or_sections), x.shape[axis]]
    else:
        pieces = np.array_split(placeholder(x), int(indices_or_sections), axis)
        cuts = [0, *itertools.accumulate(piece.shape[axis] for piece in pieces)]
    return [slice_along(x, axis, *bounds) for bounds in itertools.pairwise(cuts)]


@rule("split", keeps_aliases=True)
def split(ary: Like, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if not np.iterable(indices_or_sections) and ary.shape[axis] % int(indices_or_sections):
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, indices_or_sections, axis)


@rule("hsplit", keeps_aliases=True)
def hsplit(ary: Like, indices_or_sections: Any) -> list[Any]:
    return split(ary, indices_or_sections, min(ary.ndim - 1, 1))


@rule("vsplit", keeps_aliases=True)
def vsplit(ary: Like, indices_or_sections: Any) -> list[Any]:
    one_axis(1, ary.ndim)
    return split(ary, indices_or_sections, 0)


@rule("dsplit", keeps_aliases=True)
def dsplit(ary: Like, indices_or_sections: Any) -> list[Any]:
    return split(ary, indices_or_sections, 2)


@rule("unstack", keeps_aliases=True)
def unstack(x: Like, /, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))
