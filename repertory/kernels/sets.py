"""Ops that find things: distinct values, missing values, and the places of elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import BOOL, INT64, NUMERIC, STRING, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.layout import (
    Sizes,
    check_indices,
    check_rank,
    index_types,
    read_axis,
    read_sizes,
    size_along,
)

_SORTING_PAYS_FROM = 256
_OUT = index_types("out_idx")
_AXIS = index_types("Taxis", default=INT64)


class _Search(Op):
    data_dependent = True
    portable = False
    fresh = True


def _check_vector(x: Array, name: str) -> None:
    if x.ndim != 1:
        raise InvalidArgumentError(f"{name} must be a vector, but has shape {list(x.shape)}")


def _first_places(x: Array) -> Array:
    """For each row, where it first occurs. NaN equals nothing."""
    if x.ndim == 1 and x.dtype != STRING and len(x) >= _SORTING_PAYS_FROM:
        _, first, inverse = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
        return first[inverse]
    rows: Any = x.tolist()
    if x.ndim > 1:
        rows = map(tuple, x.reshape(len(x), math.prod(x.shape[1:])).tolist())
    seen: dict[Any, int] = {}
    return np.array([seen.setdefault(row, place) for place, row in enumerate(rows)], np.intp)


@register("Unique", "x: T -> y: T, idx: out_idx", **_OUT)
@register("UniqueV2", "x: T, axis: Taxis -> y: T, idx: out_idx", **_OUT, **_AXIS)
@register("UniqueWithCounts", "x: T -> y: T, idx: out_idx, count: out_idx", **_OUT)
@register(
    "UniqueWithCountsV2", "x: T, axis: Taxis -> y: T, idx: out_idx, count: out_idx", **_OUT, **_AXIS
)
class Unique(_Search):
    """Values come in the order of their first occurrence."""

    def kernel(self, xp: ArrayNamespace, x: Array, *axes: Array) -> list[Array]:
        if axes:
            _check_vector(axes[0], "axis")
        if axes and axes[0].size:
            axis = read_axis(axes[0], x.ndim)
        else:
            axis = 0
            _check_vector(x, "x")
        first = _first_places(x.swapaxes(0, axis))
        is_first = first == np.arange(len(first))
        index = (is_first.cumsum() - 1)[first].astype(self.output_dtypes[1])
        results = [x.compress(is_first, axis), index]
        if len(self.output_dtypes) == 3:
            results.append(np.bincount(index).astype(index.dtype))
        return results

    def gradient(self, dys: list[Value], ys: list[Value], x: Value, *axes: Value) -> tuple[Value]:
        index = ys[1]
        axis = ops.Sum(axes[0], 0) if axes else 0  # It holds one axis, or none.
        places = ops.Range(np.int64(0), size_along(index, 0), 1)
        first = ops.UnsortedSegmentMin(places, index, size_along(ys[0], axis))
        return (ops._GatherGrad(dys[0], first, axis, ops.Shape(x, out_type=INT64)),)


@register("ListDiff", "x: T, y: T -> out: T, idx: out_idx", **_OUT)
class ListDiff(_Search):
    def kernel(self, xp: ArrayNamespace, x: Array, y: Array) -> tuple[Array, Array]:
        _check_vector(x, "x")
        _check_vector(y, "y")
        unwanted = set(y.tolist())
        kept = [place for place, value in enumerate(x.tolist()) if value not in unwanted]
        index = np.array(kept, self.output_dtypes[1])
        return x[index], index

    def gradient(self, dys: list[Value], ys: list[Value], x: Value, y: Value) -> tuple[Value]:
        return (ops.UnsortedSegmentSum(dys[0], ys[1], ops.Size(x)),)


@register("Where", "input: T -> index: int64", T=AttrDef("T", "type", BOOL, NUMERIC | {BOOL}))
class Where(_Search):
    differentiable = False
    infers_partially = True

    def infer(self, x: Value) -> Any:
        return None, None if x.shape is None else len(x.shape)

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        check_rank(x.shape, 1, "input")
        places = np.flatnonzero(x)[:, None] if x.ndim == 1 else np.argwhere(x)
        return places.astype(INT64, copy=False)


@register("UnravelIndex", "indices: Tidx, dims: Tidx -> output: Tidx", **index_types("Tidx"))
class UnravelIndex(Op):
    differentiable = False
    portable = False

    def infer(self, indices: Value, dims: Value) -> Sizes:
        return (*dims.shape, *indices.shape)

    def kernel(self, xp: ArrayNamespace, indices: Array, dims: Array) -> Array:
        sizes = read_sizes(dims, "dims")
        if indices.ndim > 1 or 0 in sizes:
            raise InvalidArgumentError("UnravelIndex takes a scalar or a vector, and positive dims")
        check_indices(indices, math.prod(sizes))
        return np.array(np.unravel_index(indices, sizes), indices.dtype)
