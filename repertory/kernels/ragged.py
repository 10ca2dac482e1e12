"""Ragged tensors: flat values, with `splits` that say where each row starts and ends."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    INDEX,
    INT32,
    INT64,
    INTEGER,
    REAL,
    Array,
    ArrayNamespace,
    DType,
)
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.shape_patterns import match_shapes


def splits_of(lengths: Any, dtype: DType = INT64) -> Array:
    splits = np.zeros(len(lengths) + 1, INT64)
    np.cumsum(lengths, dtype=INT64, out=splits[1:])
    if splits[-1] > np.iinfo(dtype).max:
        raise InvalidArgumentError(f"{splits[-1]} values are too many for splits of {dtype}")
    return splits.astype(dtype, copy=False)


def check_splits(splits: Array, count: int) -> None:
    is_vector = splits.ndim == 1 and len(splits)
    if not is_vector or splits[0] or splits[-1] != count or (splits[1:] < splits[:-1]).any():
        raise InvalidArgumentError(
            f"Row splits must be a vector that ascends from 0 to the number of values, {count}"
        )


def positions_in_rows(lengths: Any) -> tuple[Array, Array]:
    """The row and the column of each value, in rows of these lengths."""
    lengths = np.asarray(lengths, INT64)
    rows = np.arange(len(lengths), dtype=INT64).repeat(lengths)
    return rows, np.arange(len(rows), dtype=INT64) - (lengths.cumsum() - lengths)[rows]


def sparse_rows(lengths: Any) -> tuple[Array, Array]:
    """The indices and the dense shape of a sparse matrix whose rows are filled from the left."""
    lengths = np.asarray(lengths, INT64)
    shape = np.array([len(lengths), lengths.max(initial=0)], INT64)
    rows, columns = positions_in_rows(lengths)
    indices = np.empty((len(rows), 2), INT64)
    indices[:, 0], indices[:, 1] = rows, columns
    return indices, shape


def by_part(tensors: Iterable[Sequence[Array]]) -> list[Array]:
    """Several sparse or ragged tensors as an op returns them: all the first parts, and so on."""
    return [part for parts in zip(*tensors, strict=True) for part in parts]


def check_nested(nested: list[Array], values: Array) -> None:
    if not (nested and values.ndim):
        raise InvalidArgumentError("A ragged tensor needs row splits, and values that have rows")
    counts = [*(splits.size - 1 for splits in nested[1:]), len(values)]
    for splits, count in zip(nested, counts, strict=True):
        check_splits(splits, count)


def _coordinates(nested: list[Array]) -> list[Array]:
    """Where each flat value is, along the outer axis and each ragged one."""
    coordinates = [np.arange(len(nested[0]) - 1, dtype=INT64)]
    for splits in nested:
        rows, columns = positions_in_rows(np.diff(splits))
        coordinates = [*(outer[rows] for outer in coordinates), columns]
    return coordinates


def _bounding_shape(nested: list[Array], values: Array) -> list[int]:
    widths = [int(np.diff(splits).max(initial=0)) for splits in nested]
    return [len(nested[0]) - 1, *widths, *values.shape[1:]]


class IrregularOp(Op):
    data_dependent = True
    portable = False


@register(
    "RaggedTensorToTensor",
    "shape: Tshape, values: T, default_value: T, "
    "row_partition_tensors: num_row_partition_tensors * Tindex -> result: T",
    Tshape=INDEX,
    Tindex=INDEX,
)
class RaggedToDense(IrregularOp):
    row_partition_types: tuple[str, ...]

    def _nested_splits(self, partitions: list[Array]) -> list[Array]:
        nested: list[Array] = []
        rows = None
        for kind, tensor in zip(self.row_partition_types, partitions, strict=True):
            if kind == "FIRST_DIM_SIZE" and rows is None:
                rows = tensor.item()
                continue
            if kind == "VALUE_ROWIDS" and rows is not None:
                if tensor.size and (np.diff(tensor, prepend=0, append=rows - 1) < 0).any():
                    raise InvalidArgumentError(f"Row ids must ascend within [0, {rows})")
                tensor = splits_of(np.bincount(tensor, minlength=rows))
            elif kind != "ROW_SPLITS":
                raise InvalidArgumentError(f"Cannot partition rows by {self.row_partition_types}")
            nested.append(tensor)
            rows = tensor.ravel()[-1] if tensor.size else 0
        return nested

    def kernel(
        self, xp: ArrayNamespace, shape: Array, values: Array, default: Array, partitions: Any
    ) -> Array:
        nested = self._nested_splits(partitions)
        check_nested(nested, values)
        sizes = bounds = _bounding_shape(nested, values)
        if shape.ndim:
            if shape.shape != (len(sizes),) or shape.min() < -1:
                raise InvalidArgumentError(f"Cannot give {sizes} the shape {shape.tolist()}")
            sizes = np.where(shape < 0, sizes, shape).tolist()
        outer = len(nested) + 1
        if tuple(sizes[outer:]) != values.shape[1:]:
            raise InvalidArgumentError(f"Values of shape {list(values.shape)} do not suit {sizes}")
        dense = np.empty(sizes, values.dtype)
        dense[...] = np.broadcast_to(default, values.shape[1:]) if default.ndim else default
        if len(nested) == 1 and all(map(operator.ge, sizes, bounds)):
            is_filled = np.arange(sizes[1]) < np.diff(nested[0])[:, None]
            dense[: bounds[0]][is_filled] = values
            return dense
        coordinates = np.array(_coordinates(nested))
        kept = (sizes[:outer] > coordinates.T).all(axis=1)
        dense[tuple(coordinates[:, kept])] = values[kept]
        return dense

    def gradient(
        self, dy: Value, y: Value, shape: Value, values: Value, default: Value, partitions: Any
    ) -> Any:
        """Densify the values' own numbers, to learn where each one went."""
        count = ops.Size(values)
        numbers = ops.Reshape(ops.Range(0, count, 1), ops.Shape(values))
        kinds = self.row_partition_types
        placed = ops.RaggedTensorToTensor(shape, numbers, -1, partitions, row_partition_types=kinds)
        by_values = ops.Reshape(ops.UnsortedSegmentSum(dy, placed, count), ops.Shape(values))
        return None, by_values, unbroadcast(ops.SelectV2(ops.Less(placed, 0), dy, 0), default)


@register(
    "RaggedTensorToSparse",
    "rt_nested_splits: RAGGED_RANK * Tsplits, rt_dense_values: T -> "
    "sparse_indices: int64, sparse_values: T, sparse_dense_shape: int64",
    Tsplits=INDEX,
)
class RaggedToSparse(IrregularOp):
    Tsplits: DType = INT64

    def kernel(self, xp: ArrayNamespace, nested: list[Array], values: Array) -> list[Array]:
        check_nested(nested, values)
        rows, *inner = np.indices(values.shape, INT64).reshape(values.ndim, values.size)
        indices = np.stack([*(outer[rows] for outer in _coordinates(nested)), *inner], axis=1)
        return [indices, values.reshape(-1), np.array(_bounding_shape(nested, values), INT64)]

    def gradient(self, dys: list[Value], ys: list[Value], nested: Any, values: Value) -> Any:
        return None, ops.Reshape(dys[1], ops.Shape(values))


@register(
    "RaggedRange",
    "starts: T, limits: T, deltas: T -> rt_nested_splits: Tsplits, rt_dense_values: T",
    T=REAL,
    Tsplits=INDEX,
)
class RaggedRange(IrregularOp):
    T: DType = INT32
    Tsplits: DType = INT64
    differentiable = False

    def kernel(self, xp: ArrayNamespace, *bounds: Array) -> list[Array]:
        match_shapes("RaggedRange", ",".join("n" if b.ndim else "" for b in bounds), *bounds)
        starts, limits, deltas = np.broadcast_arrays(*np.atleast_1d(*bounds))
        if not deltas.all():
            raise InvalidArgumentError("Requires delta != 0")
        if self.T in INTEGER:
            lengths = -((starts.astype(INT64) - limits) // deltas)
        else:
            lengths = np.ceil((limits - starts) / deltas)
        lengths = np.maximum(lengths, 0)
        if not lengths.sum(dtype=np.float64) <= np.iinfo(self.Tsplits).max:
            raise InvalidArgumentError(f"These ranges are too long for splits of {self.Tsplits}")
        lengths = lengths.astype(INT64)
        rows, columns = positions_in_rows(lengths)
        values = starts[rows] + deltas[rows] * columns.astype(self.T)
        return [splits_of(lengths, self.Tsplits), values]


@register(
    "RaggedGather",
    "params_nested_splits: PARAMS_RAGGED_RANK * Tsplits, params_dense_values: Tvalues, "
    "indices: Tindices -> output_nested_splits: OUTPUT_RAGGED_RANK * Tsplits, "
    "output_dense_values: Tvalues",
    Tindices=INDEX,
    Tsplits=INDEX,
)
class RaggedGather(IrregularOp):
    Tsplits: DType = INT64

    def kernel(self, xp: ArrayNamespace, nested: Any, values: Array, indices: Array) -> Any:
        check_nested(nested, values)
        if len(self.output_dtypes) != len(nested) + max(indices.ndim, 1):
            raise InvalidArgumentError("OUTPUT_RAGGED_RANK does not suit the indices' rank")
        picked = indices.ravel()
        if ((picked < 0) | (picked >= len(nested[0]) - 1)).any():
            raise InvalidArgumentError(f"An index is not in [0, {len(nested[0]) - 1})")
        results = [
            np.arange(np.prod(indices.shape[:axis]) + 1, dtype=self.Tsplits) * indices.shape[axis]
            for axis in range(1, indices.ndim)
        ]
        for splits in nested:
            starts = splits[picked]
            lengths = splits[picked + 1] - starts
            rows, columns = positions_in_rows(lengths)
            picked = starts[rows] + columns
            results.append(splits_of(lengths, self.Tsplits))
        return [*results, values[picked]]

    def gradient(
        self, dys: list[Value], ys: list[Value], nested: Any, values: Value, indices: Value
    ) -> Any:
        count = ops.GatherV2(ops.Shape(values), 0, 0)
        numbers = ops.Range(0, count, 1)
        picked = ops.RaggedGather(nested, numbers, indices, OUTPUT_RAGGED_RANK=len(ys) - 1)[-1]
        return None, ops.UnsortedSegmentSum(dys[-1], picked, count)
