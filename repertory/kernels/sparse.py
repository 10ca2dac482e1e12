"""Sparse tensors: a matrix of indices, a vector of values and a dense shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import INDEX, INT64, NUMERIC, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import accumulator_dtype, conj
from repertory.kernels.gathering import batches_of_rows, combine_rows
from repertory.kernels.ragged import IrregularOp, check_splits, positions_in_rows
from repertory.kernels.shape_patterns import match_shapes

_OUTPUTS = "output_indices: int64, output_values: T, output_shape: int64"


def check_bounds(indices: Array, shape: Array) -> None:
    outside = ((indices < 0) | (indices >= shape)).any(axis=1)
    if outside.any() or (shape < 0).any():
        raise InvalidArgumentError(
            f"Indices {indices[outside][:3].tolist()} are out of bounds for shape {shape.tolist()}"
        )


def _row_major_order(indices: Array) -> Array:
    return np.lexsort(indices.T[::-1]) if indices.size else np.arange(len(indices))


def distinct_rows(indices: Array) -> tuple[Array, Array]:
    """The distinct rows in order, and which of them each row is."""
    order = _row_major_order(indices)
    ordered, is_new = indices[order], np.ones(len(indices), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    ids = np.empty(len(indices), INT64)
    ids[order] = is_new.cumsum() - 1
    return ordered[is_new], ids


def _numbers(values: Value) -> Any:
    """Passed through an op in place of the values, these show where each one goes."""
    return ops.Range(0, ops.Size(values), 1)


@register(
    "SparseToDense",
    "sparse_indices: Tindices, output_shape: Tindices, sparse_values: T, default_value: T -> "
    "dense: T",
    Tindices=INDEX,
)
class SparseToDense(IrregularOp):
    validate_indices: bool = True
    static = ("output_shape",)
    data_dependent = False
    fresh = True

    def infer(self, indices: Value, shape: Value, *values: Value) -> Any:
        return tuple(shape.constant.ravel().tolist())

    def kernel(
        self, xp: ArrayNamespace, indices: Array, shape: Array, values: Array, default: Array
    ) -> Array:
        indices = indices.reshape(-1, 1) if indices.ndim < 2 else indices
        patterns = "nr,r,n," if values.ndim else "nr,r,,"
        match_shapes("SparseToDense", patterns, indices, shape, values, default)
        check_bounds(indices, shape)
        dense = np.full(shape.tolist(), default, values.dtype)
        flat = indices @ (np.array(dense.strides, INT64) // dense.itemsize)
        if self.validate_indices and (flat[1:] <= flat[:-1]).any():
            raise InvalidArgumentError(
                "Sparse indices are repeated or out of order; sort them with SparseReorder"
            )
        dense.reshape(-1)[flat] = values
        return dense

    def gradient(
        self, dy: Value, y: Value, indices: Value, shape: Value, values: Value, default: Value
    ) -> Any:
        rows = ops.Reshape(indices, ops.Pack([-1, ops.Size(shape)]))
        placed = ops.GatherNd(ops.ExpandDims(dy, 0), ops.Pad(rows, [[0, 0], [1, 0]]))  # Any rank.
        by_default = unbroadcast(dy, default) - unbroadcast(placed, default)
        return None, None, unbroadcast(placed, values), by_default


@register(
    "SparseReshape",
    "input_indices: int64, input_shape: int64, new_shape: int64 -> "
    "output_indices: int64, output_shape: int64",
)
class SparseReshape(IrregularOp):
    def infer(self, indices: Any, shape: Any, wanted: Any) -> Any:
        match_shapes("SparseReshape", "nr,r,s", indices, shape, wanted)
        return [(indices.shape[0], wanted.shape[0]), wanted.shape]

    def kernel(self, xp: ArrayNamespace, indices: Array, shape: Array, wanted: Array) -> Any:
        self.infer(indices, shape, wanted)
        total, sizes = math.prod(shape.tolist()), wanted.tolist()
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = total // known
        if min(sizes, default=0) < 0 or math.prod(sizes) != total or total >= 2**63:
            raise InvalidArgumentError(f"Cannot reshape {shape.tolist()} to {wanted.tolist()}")
        if sizes == shape.tolist():
            return [indices, shape]
        check_bounds(indices, shape)
        flat = indices @ _strides(shape.tolist())
        return [flat[:, None] // _strides(sizes) % np.array(sizes, INT64), np.array(sizes, INT64)]


def _strides(sizes: list[int]) -> Array:
    return np.array([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))], INT64)


@register(
    "SparseReorder",
    "input_indices: int64, input_values: T, input_shape: int64 -> "
    "output_indices: int64, output_values: T",
)
class SparseReorder(IrregularOp):
    def infer(self, indices: Any, values: Any, shape: Any) -> Any:
        match_shapes("SparseReorder", "nr,n,r", indices, values, shape)
        return [indices.shape, values.shape]

    def kernel(self, xp: ArrayNamespace, indices: Array, values: Array, shape: Array) -> Any:
        self.infer(indices, values, shape)
        order = _row_major_order(indices)
        return [indices[order], values[order]]

    def gradient(self, dys: Any, ys: Any, indices: Value, values: Value, shape: Value) -> Any:
        order = ops.SparseReorder(indices, _numbers(values), shape)[1]
        return None, ops.UnsortedSegmentSum(dys[1], order, ops.Size(values))


@register(
    "SparseFillEmptyRows",
    "indices: int64, values: T, dense_shape: int64, default_value: T -> "
    "output_indices: int64, output_values: T, empty_row_indicator: bool, reverse_index_map: int64",
)
class SparseFillEmptyRows(IrregularOp):
    def kernel(
        self, xp: ArrayNamespace, indices: Array, values: Array, shape: Array, default: Array
    ) -> list[Array]:
        match_shapes("SparseFillEmptyRows", "nr,n,r,", indices, values, shape, default)
        check_bounds(indices[:, :1], shape[:1])
        is_empty = np.ones(shape[0], bool)
        is_empty[indices[:, 0]] = False
        added = np.zeros((np.count_nonzero(is_empty), len(shape)), INT64)
        added[:, 0] = np.flatnonzero(is_empty)
        all_indices = np.concatenate([indices, added])
        all_values = np.concatenate([values, np.full(len(added), default, values.dtype)])
        order = np.argsort(all_indices[:, 0], kind="stable")
        places = np.argsort(order)[: len(values)].astype(INT64, copy=False)
        return [all_indices[order], all_values[order], is_empty, places]

    def gradient(self, dys: list[Value], ys: list[Value], *inputs: Value) -> Any:
        by_values, by_default = ops.SparseFillEmptyRowsGrad(ys[3], dys[1])
        return None, by_values, None, by_default


@register(
    "RaggedFillEmptyRows",
    "value_rowids: int64, values: T, nrows: int64, default_value: T -> output_value_rowids: int64, "
    "output_values: T, empty_row_indicator: bool, reverse_index_map: int64",
)
class RaggedFillEmptyRows(IrregularOp):
    def expand(self, rows: Value, values: Value, count: Value, default: Value) -> list[Value]:
        indices, *others = ops.SparseFillEmptyRows(
            ops.ExpandDims(rows, -1), values, ops.Pack([count]), default
        )
        return [ops.Reshape(indices, [-1]), *others]


@register(
    "SparseFillEmptyRowsGrad RaggedFillEmptyRowsGrad",
    "reverse_index_map: int64, grad_values: T -> d_values: T, d_default_value: T",
)
class SparseFillEmptyRowsGrad(IrregularOp):
    def expand(self, places: Value, dy: Value) -> list[Value]:
        by_values = ops.GatherV2(dy, places, 0)
        added = ops.TensorScatterUpdate(dy, ops.ExpandDims(places, -1), ops.ZerosLike(by_values))
        return [by_values, ops.Sum(added, 0)]


@register(
    "SparseTensorDenseMatMul",
    "a_indices: Tindices, a_values: T, a_shape: int64, b: T -> product: T",
    T=NUMERIC,
    Tindices=INDEX,
)
class SparseDenseMatMul(IrregularOp):
    Tindices: DType = INT64
    adjoint_a: bool = False
    adjoint_b: bool = False
    static = ("a_shape",)
    data_dependent = False
    fresh = True

    def _shape(self, indices: Any, values: Any, shape: Array, b: Any) -> tuple[int, int]:
        match_shapes("SparseTensorDenseMatMul", "n2,n,2,ij", indices, values, shape, b)
        rows, inner = shape.tolist()[:: -1 if self.adjoint_a else 1]
        b_rows, columns = b.shape[:: -1 if self.adjoint_b else 1]
        if inner != b_rows:
            raise InvalidArgumentError(f"Cannot multiply: inner sizes are {inner} and {b_rows}")
        return rows, columns

    def infer(self, indices: Value, values: Value, shape: Value, b: Value) -> Any:
        return self._shape(indices, values, shape.constant, b)

    def kernel(
        self, xp: ArrayNamespace, indices: Array, values: Array, shape: Array, b: Array
    ) -> Array:
        product = np.zeros(self._shape(indices, values, shape, b), accumulator_dtype(b.dtype))
        check_bounds(indices, shape)
        rows, inner = indices.T[::-1] if self.adjoint_a else indices.T
        values = (values.conj() if self.adjoint_a else values).astype(product.dtype, copy=False)
        matrix = b.T.conj() if self.adjoint_b else b
        for part in batches_of_rows(len(rows), product.shape[1]):
            combine_rows(np.add, product, rows[part], values[part, None] * matrix[inner[part]])
        return product.astype(b.dtype, copy=False)

    def gradient(
        self, dy: Value, y: Value, indices: Value, values: Value, shape: Value, b: Value
    ) -> Any:
        by_b = ops.SparseTensorDenseMatMul(indices, values, shape, dy, adjoint_a=not self.adjoint_a)
        if self.adjoint_b:
            by_b, b = (conj(ops.Transpose(matrix, (1, 0))) for matrix in (by_b, b))
        rows, inner = ops.Unpack(indices, num=2, axis=1)[:: -1 if self.adjoint_a else 1]
        by_values = ops.Sum(ops.GatherV2(dy, rows, 0) * conj(ops.GatherV2(b, inner, 0)), 1)
        return None, conj(by_values) if self.adjoint_a else by_values, None, by_b


@register("SparseConcat", f"indices: N * int64, values: N * T, shapes: N * int64 -> {_OUTPUTS}")
class SparseConcat(IrregularOp):
    concat_dim: int

    def kernel(self, xp: ArrayNamespace, indices: Any, values: Any, shapes: Any) -> list[Array]:
        axis = np.lib.array_utils.normalize_axis_index(self.concat_dim, shapes[0].size)
        along = np.arange(shapes[0].size) == axis
        moved, offset = [], 0
        for part, part_values, shape in zip(indices, values, shapes, strict=True):
            match_shapes("SparseConcat", "nr,n,r,r", part, part_values, shape, shapes[0])
            if (shape != shapes[0])[~along].any():
                raise InvalidArgumentError(
                    f"Shapes {shapes[0].tolist()} and {shape.tolist()} differ off axis {axis}"
                )
            moved.append(part + along * offset)
            offset += shape[axis]
        joined = np.concatenate(moved)
        order = _row_major_order(joined)
        return [joined[order], np.concatenate(values)[order], np.where(along, offset, shapes[0])]

    def gradient(self, dys: Any, ys: Any, indices: Any, values: list[Value], shapes: Any) -> Any:
        sizes, count = ops.Pack([ops.Size(part) for part in values]), len(values)
        numbers = ops.SplitV(_numbers(ys[1]), sizes, 0, num_split=count)
        order = ops.SparseConcat(indices, numbers, shapes, concat_dim=self.concat_dim)[1]
        joined = ops.UnsortedSegmentSum(dys[1], order, ops.Size(order))
        return None, ops.SplitV(joined, sizes, 0, num_split=count)


@register(
    "SparseSlice",
    f"indices: int64, values: T, shape: int64, start: int64, size: int64 -> {_OUTPUTS}",
)
class SparseSlice(IrregularOp):
    def kernel(self, xp: ArrayNamespace, indices: Array, values: Array, *vectors: Array) -> Any:
        match_shapes("SparseSlice", "nr,n,r,r,r", indices, values, *vectors)
        shape, start, size = vectors
        kept = ((indices >= start) & (indices - start < size)).all(axis=1)
        return [indices[kept] - start, values[kept], np.maximum(np.minimum(size, shape - start), 0)]

    def gradient(self, dys: Any, ys: Any, indices: Value, values: Value, *vectors: Value) -> Any:
        kept = ops.SparseSlice(indices, _numbers(values), *vectors)[1]
        return None, ops.UnsortedSegmentSum(dys[1], kept, ops.Size(values))


class _Bincount(IrregularOp):
    binary_output: bool = False

    def count(self, rows: Array, height: int, values: Array, size: Array, weights: Array) -> Array:
        patterns = "n,n,,n" if weights.size else "n,n,,*"
        match_shapes(self.definition.name, patterns, rows, values, size, weights)
        if size < 0 or (values < 0).any():
            raise InvalidArgumentError("The size and the values to count cannot be negative")
        counts = np.zeros((height, size), weights.dtype)
        kept = values < size
        if self.binary_output:
            counts[rows[kept], values[kept]] = 1
        else:
            np.add.at(counts, (rows[kept], values[kept]), weights[kept] if weights.size else 1)
        return counts


@register(
    "RaggedBincount", "splits: int64, values: Tidx, size: Tidx, weights: T -> output: T", Tidx=INDEX
)
class RaggedBincount(_Bincount):
    def kernel(self, xp: ArrayNamespace, splits: Array, values: Array, *others: Array) -> Array:
        check_splits(splits, values.size)
        rows, _ = positions_in_rows(np.diff(splits))
        return self.count(rows, len(splits) - 1, values.ravel(), *others)


@register(
    "SparseBincount",
    "indices: int64, values: Tidx, dense_shape: int64, size: Tidx, weights: T -> output: T",
    Tidx=INDEX,
)
class SparseBincount(_Bincount):
    def kernel(
        self, xp: ArrayNamespace, indices: Array, values: Array, shape: Array, *others: Array
    ) -> Array:
        match_shapes("SparseBincount", "nr,n,r", indices, values, shape)
        check_bounds(indices, shape)
        if len(shape) == 1:
            return self.count(np.zeros_like(values), 1, values, *others)[0]
        return self.count(indices[:, 0], shape[0], values, *others)
