"""Arithmetic and reductions on sparse tensors, in which absent elements take no part."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOATING, INDEX, INT64, NUMERIC, REAL, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.casts import real_dtype
from repertory.kernels.elementwise import cast
from repertory.kernels.layout import shape_of, size_along, wrap_axis
from repertory.kernels.ragged import IrregularOp, by_part
from repertory.kernels.shape_patterns import expect_shapes, match_shapes
from repertory.kernels.sparse import check_bounds, distinct_rows

_ONE = "sp_indices: int64, sp_values: T, sp_shape: int64"
_TWO = (
    "a_indices: int64, a_values: T, a_shape: int64, b_indices: int64, b_values: T, b_shape: int64"
)
_REDUCED = "input_indices: int64, input_values: T, input_shape: int64, reduction_axes: int32"


@register(
    "_SparseGroups",
    "indices: int64, shape: int64, axes: int32 -> groups: int64, ids: int64, reduced: int64",
)
class Groups(IrregularOp):
    """The indices that are left by reducing these axes, and which of them each element joins."""

    keep_dims: bool = False

    def kernel(self, xp: ArrayNamespace, indices: Array, shape: Array, axes: Array) -> list[Array]:
        match_shapes("A sparse reduction", "nr,r", indices, shape)
        check_bounds(indices, shape)
        is_kept = np.ones(len(shape), bool)
        is_kept[[wrap_axis(axis, len(shape)) for axis in axes.ravel().tolist()]] = False
        if self.keep_dims:
            return [*distinct_rows(indices * is_kept), np.where(is_kept, shape, 1)]
        return [*distinct_rows(indices[:, is_kept]), shape[is_kept]]


@register("SparseReduceSum", f"{_REDUCED} -> output: T", T=NUMERIC)
@register("SparseReduceMax", f"{_REDUCED} -> output: T", T=REAL)
@register(
    "SparseReduceSumSparse SparseReduceMaxSparse",
    f"{_REDUCED} -> output_indices: int64, output_values: T, output_shape: int64",
    T=NUMERIC,
)
class Reduce(Op):
    keep_dims: bool = False

    def expand(self, indices: Value, values: Value, shape: Value, axes: Value) -> Any:
        groups, ids, reduced = ops._SparseGroups(indices, shape, axes, keep_dims=self.keep_dims)
        values, count = expect_shapes(self, "n,n", values, ids), size_along(groups, 0)
        if "Sum" in self.definition.name:
            totals = ops.UnsortedSegmentSum(values, ids, count)
        else:  # UnsortedSegmentMax would turn -inf into the least finite number.
            order = ops._ArgSort(ids, axis=0)
            totals = ops.SegmentMaxV2(*[ops.GatherV2(x, order, 0) for x in (values, ids)], count)
        if self.definition.has_bare_output:
            return ops.SparseToDense(groups, reduced, totals, 0)
        return [groups, totals, reduced]


@register("SparseSoftmax", f"{_ONE} -> output: T", T=FLOATING)
class Softmax(Op):
    """The results are in row-major order."""

    def expand(self, indices: Value, values: Value, shape: Value) -> Any:
        indices, values = ops.SparseReorder(indices, values, shape)
        groups, ids, _ = ops._SparseGroups(indices, shape, [-1])
        count = size_along(groups, 0)
        largest = ops.UnsortedSegmentMax(ops.StopGradient(values), ids, count)
        weights = ops.Exp(values - ops.GatherV2(largest, ids, 0))
        return weights / ops.GatherV2(ops.UnsortedSegmentSum(weights, ids, count), ids, 0)


@register("_SparseShape", "shape: int64, other: int64 -> checked: int64")
class CheckedShape(Op):
    """`other`, with ones before it to make up the rank, provided that it suits `shape`."""

    broadcasts: bool = False
    portable = False

    def infer(self, shape: Value, other: Value) -> Any:
        return shape.shape

    def _fits(self, sizes: Array, shape: Array) -> Array:
        return (sizes == shape) | ((sizes == 1) & self.broadcasts)

    def kernel(self, xp: ArrayNamespace, shape: Array, other: Array) -> Array:
        match_shapes("A sparse op", "r,s", shape, other)
        missing = max(len(shape) - len(other), 0) if self.broadcasts else 0
        padded = np.concatenate([np.ones(missing, INT64), other])
        if len(padded) != len(shape) or not self._fits(padded, shape).all():
            raise InvalidArgumentError(
                f"Shape {other.tolist()} does not suit a sparse tensor of shape {shape.tolist()}"
            )
        return padded


@register(
    "SparseDenseCwiseAdd SparseDenseCwiseMul SparseDenseCwiseDiv",
    f"{_ONE}, dense: T -> output: T",
    T=NUMERIC,
)
class WithDense(Op):
    def expand(self, indices: Value, values: Value, shape: Value, dense: Value) -> Any:
        values = expect_shapes(self, "n,nr,r", values, indices, shape)
        sizes = ops._SparseShape(shape, shape_of(dense), broadcasts=True)
        places = ops.SelectV2(ops.Equal(sizes, shape), indices, 0)
        found = ops.GatherNd(ops.Reshape(dense, sizes), places)
        return values.builder.add(self.definition.name[-3:], values, found)


@register(
    "SparseTensorDenseAdd",
    "a_indices: Tindices, a_values: T, a_shape: Tindices, b: T -> output: T",
    T=NUMERIC,
    Tindices=INDEX,
)
class AddToDense(Op):
    def expand(self, indices: Value, values: Value, shape: Value, dense: Value) -> Any:
        values = expect_shapes(self, "n,nr,r", values, indices, shape)
        dense = ops.Reshape(dense, ops._SparseShape(cast(shape, INT64), shape_of(dense)))
        return ops.TensorScatterAdd(dense, indices, values)


class _OfTwo(Op):
    def aligned(self, *inputs: Value) -> tuple[Value, list[Value], list[Value]]:
        """The indices that either tensor has, each one's values there, and whether it has them."""
        first, second = inputs[:3], inputs[3:]
        shape = ops._SparseShape(first[2], second[2])
        joined = ops.ConcatV2([first[0], second[0]], 0)
        groups, ids, _ = ops._SparseGroups(joined, shape, np.empty(0, np.int32))
        counts = ops.Pack([size_along(indices, 0) for indices, _, _ in (first, second)])
        values, present = [], []
        for own, (_, given, _) in zip(
            ops.SplitV(ids, counts, 0, num_split=2), (first, second), strict=True
        ):
            given = expect_shapes(self, "n,n", given, own)
            values.append(ops.UnsortedSegmentSum(given, own, size_along(groups, 0)))
            present.append(ops.UnsortedSegmentSum(ops.OnesLike(own), own, size_along(groups, 0)))
        return groups, values, present


@register(
    "SparseSparseMaximum SparseSparseMinimum",
    f"{_TWO} -> output_indices: int64, output_values: T",
    T=REAL,
)
class Extreme(_OfTwo):
    def expand(self, *inputs: Value) -> list[Value]:
        indices, values, _ = self.aligned(*inputs)
        name = self.definition.name.removeprefix("SparseSparse")
        return [indices, indices.builder.add(name, *values)]


@register(
    "SparseAdd",
    f"{_TWO}, thresh: Treal -> sum_indices: int64, sum_values: T, sum_shape: int64",
    T=NUMERIC,
    Treal=REAL,
)
class Add(_OfTwo):
    """Where both have an element, a sum of less magnitude than `thresh` is left out."""

    def expand(self, *inputs: Value) -> list[Value]:
        indices, (first, second), present = self.aligned(*inputs[:6])
        total, threshold = first + second, expect_shapes(self, "", inputs[6])
        absolute = ops.ComplexAbs if total.dtype.kind == "c" else ops.Abs
        magnitude = absolute(total, Tout=real_dtype(total.dtype))
        is_large = ops.GreaterEqual(magnitude, cast(threshold, magnitude.dtype))
        is_kept = ops.LogicalOr(is_large, ops.Equal(present[0] * present[1], 0))
        kept = ops.Reshape(ops.Where(is_kept), [-1])
        return [ops.GatherV2(indices, kept, 0), ops.GatherV2(total, kept, 0), inputs[2]]


@register(
    "SparseSplit",
    "split_dim: int64, indices: int64, values: T, shape: int64 -> "
    "output_indices: num_split * int64, output_values: num_split * T, "
    "output_shape: num_split * int64",
    num_split=AttrDef("num_split", "int", minimum=1),
)
class Split(IrregularOp):
    """The first pieces share out the remainder."""

    num_split: int

    def kernel(self, xp: ArrayNamespace, dim: Array, *sparse: Array) -> list[Array]:
        match_shapes("SparseSplit", ",nr,n,r", dim, *sparse)
        indices, values, shape = sparse
        axis = wrap_axis(int(dim), len(shape))
        size, extra = divmod(shape[axis], self.num_split)
        if size < 1:
            raise InvalidArgumentError(
                f"Cannot split a size of {shape[axis]} {self.num_split} ways"
            )
        check_bounds(indices, shape)
        along, pieces = np.arange(len(shape)) == axis, []
        for piece in range(self.num_split):
            start, length = piece * size + min(piece, extra), size + (piece < extra)
            kept = (indices[:, axis] >= start) & (indices[:, axis] < start + length)
            pieces.append(
                (indices[kept] - along * start, values[kept], np.where(along, length, shape))
            )
        return by_part(pieces)
