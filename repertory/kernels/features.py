"""Crossing categorical features: for each row, every way to take one from each column."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import INDEX, INT64, STRING, Array, ArrayNamespace, string_array
from repertory.kernels.hashing import MASK, chain_fingerprints, fast_hash, hashes_of, keyed_hash
from repertory.kernels.layout import read_scalar, read_vector
from repertory.kernels.ragged import check_splits, positions_in_rows, sparse_rows, splits_of
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.strings import StringOp, items_of

MAX_CROSSES = 2**31

_COLUMNS = (
    "indices: N * int64, values: *sparse_types, shapes: N * int64, dense_inputs: *dense_types"
)
_CROSSES = "output_indices: int64, output_values: {}, output_shape: int64"
_DTYPES = {INT64, STRING}
_COLUMN_TYPES = {"sparse_types": _DTYPES, "dense_types": _DTYPES}


class _Column(NamedTuple):
    values: Array
    splits: Array


def _sparse_column(indices: Array, values: Array, shape: Array) -> _Column:
    match_shapes("A sparse column", "n2,n,2", indices, values, shape)
    rows, count = indices[:, 0], shape[0]
    if (np.diff(rows, prepend=0, append=count - 1) < 0).any() and (rows.size or count < 0):
        raise InvalidArgumentError(f"The rows of a sparse column must ascend in [0, {count})")
    return _Column(values, splits_of(np.bincount(rows, minlength=count)))


def _dense_column(matrix: Array) -> _Column:
    sizes = match_shapes("A dense column", "nk", matrix)
    return _Column(matrix.reshape(-1), np.arange(sizes["n"] + 1) * sizes["k"])


def _ragged_column(values: Array, splits: Array) -> _Column:
    check_splits(splits, match_shapes("A ragged column", "n", values)["n"])
    return _Column(values, splits.astype(INT64))


def _cross(columns: Sequence[_Column]) -> tuple[list[Array], Array]:
    """The features that each cross takes from each column, and the crosses in each row."""
    if len(counts := {len(column.splits) - 1 for column in columns}) != 1:
        raise InvalidArgumentError(f"The columns need one batch size, not {sorted(counts)}")
    widths = np.array([np.diff(column.splits) for column in columns])
    if widths.prod(axis=0, dtype=np.float64).sum() > MAX_CROSSES:
        raise InvalidArgumentError(f"These columns would give over {MAX_CROSSES} crosses")
    lengths = widths.prod(axis=0)
    rows, numbers = positions_in_rows(lengths)
    chosen = []
    for column, width in zip(columns[::-1], widths[::-1], strict=True):
        numbers, place = np.divmod(numbers, width[rows])
        chosen.append(column.values[column.splits[rows] + place])
    return chosen[::-1], lengths


def _joined(columns: Sequence[_Column], separator: bytes) -> tuple[Array, Array]:
    def texts(values: Array) -> Array:
        return (
            values if values.dtype == STRING else string_array(b"%d" % n for n in items_of(values))
        )

    chosen, lengths = _cross([_Column(texts(values), splits) for values, splits in columns])
    return string_array(map(separator.join, zip(*map(items_of, chosen), strict=True))), lengths


def _hashed(
    columns: Sequence[_Column], function: Callable[[bytes], int], buckets: int, *start: int
) -> tuple[Array, Array]:
    """An integer feature is its own hash."""

    def hashes(values: Array) -> Array:
        return hashes_of(values, function) if values.dtype == STRING else values.astype(np.uint64)

    chosen, lengths = _cross([_Column(hashes(values), splits) for values, splits in columns])
    chained = functools.reduce(chain_fingerprints, chosen, *start)
    return (chained % np.uint64(buckets if buckets > 0 else 2**63 - 1)).astype(INT64), lengths


class _Cross(StringOp):
    num_buckets: int = 0
    hash_key: int = 0
    data_dependent = True

    def combine(self, columns: Sequence[_Column], separator: bytes = b"_X_") -> tuple[Array, Array]:
        if STRING not in self.output_dtypes:  # As in TensorFlow, `hashed_output` has no say.
            return _hashed(columns, fast_hash(), self.num_buckets, self.hash_key & MASK)
        return _joined(columns, separator)


def _as_sparse(crosses: Array, lengths: Array) -> list[Array]:
    indices, shape = sparse_rows(lengths)
    return [indices, crosses, shape]


@register(
    "SparseCross", f"{_COLUMNS} -> {_CROSSES.format('out_type')}", out_type=_DTYPES, **_COLUMN_TYPES
)
@register(
    "SparseCrossV2", f"{_COLUMNS}, sep: string -> {_CROSSES.format('string')}", **_COLUMN_TYPES
)
class SparseCross(_Cross):
    def kernel(self, xp: ArrayNamespace, *inputs: Any) -> list[Array]:
        columns = [*map(_sparse_column, *inputs[:3]), *map(_dense_column, inputs[3])]
        return _as_sparse(*self.combine(columns, *[read_scalar(s, "sep") for s in inputs[4:]]))


@register(
    "SparseCrossHashed",
    f"{_COLUMNS}, num_buckets: int64, strong_hash: bool, salt: int64 -> {_CROSSES.format('int64')}",
    **_COLUMN_TYPES,
)
class SparseCrossHashed(StringOp):
    data_dependent = True

    def kernel(self, xp: ArrayNamespace, *inputs: Any) -> list[Array]:
        def as_bytes(column: _Column) -> _Column:
            """TensorFlow hashes only the low four bytes of an integer."""
            if column.values.dtype == STRING:
                return column
            words = column.values.astype("<u4").view("V4")
            return _Column(string_array(items_of(words)), column.splits)

        buckets, is_strong, salt = inputs[4:]
        sparse, dense = map(_sparse_column, *inputs[:3]), map(_dense_column, inputs[3])
        columns = [*map(as_bytes, sparse), *(map(as_bytes, dense) if is_strong else dense)]
        function = keyed_hash(read_vector(salt, "salt")) if is_strong else fast_hash()
        return _as_sparse(*_hashed(columns, function, read_scalar(buckets, "num_buckets")))


@register(
    "RaggedCross",
    "ragged_values: *ragged_values_types, ragged_row_splits: *ragged_splits_types, "
    "sparse_indices: Nsparse * int64, sparse_values: *sparse_values_types, "
    "sparse_shape: Nsparse * int64, dense_inputs: *dense_types -> "
    "output_values: out_values_type, output_row_splits: out_row_splits_type",
    ragged_values_types=_DTYPES,
    ragged_splits_types=INDEX,
    sparse_values_types=_DTYPES,
    dense_types=_DTYPES,
    out_values_type=_DTYPES,
    out_row_splits_type=INDEX,
)
class RaggedCross(_Cross):
    input_order: str

    def kernel(self, xp: ArrayNamespace, *inputs: Any) -> list[Array]:
        waiting = {
            "R": [*map(_ragged_column, *inputs[:2])],
            "S": [*map(_sparse_column, *inputs[2:5])],
            "D": [*map(_dense_column, inputs[5])],
        }
        if sorted(self.input_order) != sorted(k for k, group in waiting.items() for _ in group):
            raise InvalidArgumentError(f"input_order {self.input_order!r} does not fit the inputs")
        crosses, lengths = self.combine([waiting[kind].pop(0) for kind in self.input_order])
        return [crosses, splits_of(lengths, self.output_dtypes[1])]
