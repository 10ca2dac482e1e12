"""Reductions over the rows that share a segment id."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    FLOATING,
    INEXACT,
    INT64,
    INTEGER,
    NUMERIC,
    REAL,
    Array,
    ArrayNamespace,
)
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import accumulator_dtype
from repertory.kernels.gathering import combine_rows
from repertory.kernels.layout import (
    Sizes,
    check_indices,
    index_types,
    read_scalar,
    shape_of,
    size_along,
)
from repertory.kernels.reductions import extremes_of
from repertory.kernels.slicing import strided_slice

_UFUNCS = {"Prod": np.multiply, "Max": np.maximum, "Min": np.minimum}
_PLAIN = "data: T, segment_ids: Tindices -> output: T"
_COUNTED = "data: T, segment_ids: Tindices, num_segments: Tnumsegments -> output: T"
_COUNT = index_types("Tnumsegments")


class _Reducing(Op):
    @functools.cached_property
    def reduction(self) -> str:
        """The op's name says which it is."""
        return str(re.findall("Sum|Prod|Max|Min|Mean|SqrtN", self.definition.name)[0])

    def weighted(self, rows: Value, counts: Value) -> Any:
        """Divide rows as a mean, or a SqrtN, does."""
        return rows / (counts if self.reduction == "Mean" else ops.Sqrt(counts))


class _Segments(_Reducing):
    portable = False
    fresh = True

    def start(self, dtype: Any) -> Any:
        least, greatest = extremes_of(dtype)
        return {"Prod": 1, "Max": least, "Min": greatest}.get(self.reduction, 0)

    def reduce(self, data: Array, ids: Array, shape: Sizes) -> Array:
        totals = np.full(shape, self.start(data.dtype), accumulator_dtype(data.dtype))
        ufunc = _UFUNCS.get(self.reduction, np.add)
        combine_rows(ufunc, totals, ids, data.astype(totals.dtype, copy=False))
        return totals

    def read_count(self, count: Array) -> int:
        if (number := read_scalar(count, "num_segments")) < 0:
            raise InvalidArgumentError(f"num_segments must not be negative, but is {number}")
        return int(number)

    def gradient(self, dy: Value, y: Value, data: Value, ids: Value, *count: Value) -> Any:
        def spread(rows: Value) -> Any:
            """Each row of data's own segment, or zeros if it is in none."""
            return ops.GatherNd(rows, ops.ExpandDims(ids, -1), bad_indices_policy="IGNORE")

        def tally(flags: Value) -> Any:
            ones = ops.Cast(flags, DstT=INT64)
            return ops.Cast(spread(ops.UnsortedSegmentSum(ones, ids, size)), DstT=data.dtype)

        size, share = size_along(y, 0), spread(dy)
        if self.reduction == "Sum":
            return (share,)
        if self.reduction in ("Mean", "SqrtN"):
            return (self.weighted(share, tally(ops.Fill(shape_of(data), True))),)
        if self.reduction in ("Max", "Min"):  # Those that tie share the gradient.
            wins = ops.Equal(data, spread(y))
            return (ops.SelectV2(wins, share / ops.Maximum(tally(wins), 1), 0),)
        is_zero = ops.Equal(data, 0)
        nonzero = ops.SelectV2(is_zero, 1, data)
        of_nonzero = spread(ops.UnsortedSegmentProd(nonzero, ids, size))
        at_zero = ops.SelectV2(ops.Equal(tally(is_zero), 1), of_nonzero, 0)
        return (share * ops.SelectV2(is_zero, at_zero, spread(y) / nonzero),)


@register("SegmentSum SegmentProd SegmentMean", _PLAIN, T=NUMERIC, Tindices=INTEGER)
@register("SegmentMax SegmentMin", _PLAIN, T=REAL, Tindices=INTEGER)
@register("_SegmentSqrtN", _PLAIN, T=INEXACT, Tindices=INTEGER)
class Segment(_Segments):
    """The ids are sorted. A segment with no rows gives 0, or 1 for a product."""

    data_dependent = True

    def kernel(self, xp: ArrayNamespace, data: Array, ids: Array, *count: Array) -> Array:
        if ids.ndim != 1 or data.shape[:1] != ids.shape:
            raise InvalidArgumentError(
                f"segment_ids {list(ids.shape)} must be a vector with one id for each row of data "
                f"{list(data.shape)}"
            )
        if (ids[1:] < ids[:-1]).any():
            raise InvalidArgumentError("segment_ids must be sorted")
        size = self.read_count(count[0]) if count else int(ids.max(initial=-1)) + 1
        check_indices(ids, size, "segment_ids")
        totals = self.reduce(data, ids, (size, *data.shape[1:]))
        if self.reduction not in ("Sum", "Prod"):
            counts = np.bincount(ids, minlength=size)
            if self.reduction in ("Mean", "SqrtN"):
                return self.average(totals, np.maximum(counts, 1)).astype(data.dtype, copy=False)
            if not count:
                totals[counts == 0] = 0
        return totals.astype(data.dtype, copy=False)

    def average(self, totals: Array, counts: Array) -> Array:
        counts = counts.reshape((-1,) + (1,) * (totals.ndim - 1)).astype(totals.dtype)
        if totals.dtype in INTEGER:
            return (totals - np.fmod(totals, counts)) // counts
        return totals / (counts if self.reduction == "Mean" else np.sqrt(counts))


@register("SegmentSumV2 SegmentProdV2", _COUNTED, T=NUMERIC, Tindices=INTEGER, **_COUNT)
@register("SegmentMaxV2 SegmentMinV2", _COUNTED, T=REAL, Tindices=INTEGER, **_COUNT)
@register("_SegmentMeanV2 _SegmentSqrtNV2", _COUNTED, T=INEXACT, Tindices=INTEGER, **_COUNT)
class CountedSegment(Segment):
    static = ("num_segments",)
    data_dependent = False

    def infer(self, data: Value, ids: Value, count: Value) -> Sizes:
        return (self.read_count(count.constant), *data.shape[1:])


@register("UnsortedSegmentSum UnsortedSegmentProd", _COUNTED, T=NUMERIC, Tindices=INTEGER, **_COUNT)
@register("UnsortedSegmentMax UnsortedSegmentMin", _COUNTED, T=REAL, Tindices=INTEGER, **_COUNT)
class UnsortedSegment(_Segments):
    """Rows with a negative id are left out. Extremes start from the finite limits of the dtype."""

    static = ("num_segments",)

    def start(self, dtype: Any) -> Any:
        start = super().start(dtype)
        return np.nan_to_num(np.array(start, dtype)) if dtype in FLOATING else start

    def result_shape(self, data: Sizes, ids: Sizes, count: Array) -> Sizes:
        if data[: len(ids)] != ids:
            raise InvalidArgumentError(
                f"The shape of data {list(data)} must start with that of segment_ids {list(ids)}"
            )
        return (self.read_count(count), *data[len(ids) :])

    def infer(self, data: Value, ids: Value, count: Value) -> Sizes:
        return self.result_shape(data.shape, ids.shape, count.constant)

    def kernel(self, xp: ArrayNamespace, data: Array, ids: Array, count: Array) -> Array:
        shape = self.result_shape(data.shape, ids.shape, count)
        if ids.min(initial=0) < 0:
            data, ids = data[ids >= 0], ids[ids >= 0]
        check_indices(ids, shape[0], "segment_ids")
        return self.reduce(data, ids, shape).astype(data.dtype, copy=False)


def _names(suffix: str) -> str:
    return " ".join(f"SparseSegment{reduction}{suffix}" for reduction in ("Sum", "Mean", "SqrtN"))


_SPARSE = "indices: Tidx, segment_ids: Tsegmentids"
_SPARSE_TYPES = index_types("Tidx", "Tsegmentids")


@register(_names(""), f"data: T, {_SPARSE} -> output: T", T=REAL, **_SPARSE_TYPES)
@register(
    _names("WithNumSegments"),
    f"data: T, {_SPARSE}, num_segments: Tnumsegments -> output: T",
    T=REAL,
    **_SPARSE_TYPES,
    **_COUNT,
)
class SparseSegment(_Reducing):
    def expand(self, data: Value, indices: Value, ids: Value, *count: Value) -> Any:
        name = f"Segment{self.reduction}{'V2' if count else ''}"
        is_ours = self.reduction == "SqrtN" or name == "SegmentMeanV2"
        rows = ops.GatherV2(data, ops.EnsureShape(indices, shape=(None,)), 0)
        return data.builder.add(f"_{name}" if is_ours else name, rows, ids, *count)


@register(
    _names("Grad"),
    f"grad: T, {_SPARSE}, output_dim0: int32 -> output: T",
    T=FLOATING,
    **_SPARSE_TYPES,
)
@register(
    _names("GradV2"),
    f"grad: T, {_SPARSE}, dense_output_dim0: int32 -> output: T, sorted_unique_indices: Tidx",
    T=FLOATING,
    **_SPARSE_TYPES,
)
class SparseSegmentGrad(_Reducing):
    """The second version gives only the rows that were used."""

    def expand(self, dy: Value, indices: Value, ids: Value, size: Value) -> Any:
        rows = ops.GatherV2(dy, ids, 0)
        if self.reduction != "Sum":
            counts = ops.UnsortedSegmentSum(ops.OnesLike(rows), ids, size_along(dy, 0))
            rows = self.weighted(rows, ops.GatherV2(counts, ids, 0))
        if self.definition.has_bare_output:
            row_shape = strided_slice(shape_of(dy), [slice(1, None)])
            shape = ops.ConcatV2([ops.Pack([ops.Cast(size, DstT=INT64)]), row_shape], 0)
            return ops._GatherGrad(rows, indices, 0, shape)
        used, places = ops.Unique(indices)
        order = ops._ArgSort(used, axis=0)
        sums = ops.UnsortedSegmentSum(rows, places, ops.Size(used))
        return ops.GatherV2(sums, order, 0), ops.GatherV2(used, order, 0)
