"""Parsing serialised `tf.train.Example` messages into dense, sparse and ragged tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import (
    FLOAT32,
    INT64,
    STRING,
    Array,
    ArrayNamespace,
    DType,
    Shape,
)
from repertory.kernels.example_columns import Column, parse_messages, read_columns
from repertory.kernels.ragged import by_part, positions_in_rows, sparse_rows, splits_of
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.strings import StringOp

FEATURE_DTYPES = {FLOAT32, INT64, STRING}
_OUTPUTS = (
    "sparse_indices: {0} * int64, sparse_values: *sparse_types, sparse_shapes: {0} * int64, "
    "dense_values: *Tdense"
)


class Batch:
    """The features of some examples. A lone example gives tensors that have no batch axis."""

    def __init__(self, examples: list[Any], shape: tuple[int, ...]) -> None:
        self.examples, self.shape = examples, shape
        self._read_ahead: dict[tuple[bytes, DType], Column] = {}

    @classmethod
    def of(cls, serialized: Array) -> Batch:
        parsed = parse_messages(serialized, "Example")
        return cls([example.features.feature for example in parsed], serialized.shape)

    def _column(self, key: bytes, dtype: DType) -> Column:
        column = self._read_ahead.pop((key, dtype), None)
        return column or next(read_columns(self.examples, [key], dtype))

    def _read_together(self, wanted: list[tuple[bytes, DType]]) -> None:
        for dtype in dict.fromkeys(dtype for _, dtype in wanted):
            keys = [key for key, own in wanted if own == dtype]
            for key, column in zip(keys, read_columns(self.examples, keys, dtype), strict=True):
                self._read_ahead[key, dtype] = column

    def ragged(self, key: bytes, dtype: DType) -> tuple[Array, list[int]]:
        return self._column(key, dtype)[1:]

    def sparse(self, key: bytes, dtype: DType) -> tuple[Array, Array, Array]:
        values, lengths = self.ragged(key, dtype)
        indices, shape = sparse_rows(lengths)
        return (indices, values, shape) if self.shape else (indices[:, 1:], values, shape[1:])

    def tensors(
        self, sparse: Iterable[Any], dense: Iterable[Any], ragged: Iterable[Any] = ()
    ) -> list[Array]:
        """Each argument lists those of the method of its name; `ragged` adds the splits' dtype."""
        sparse, dense, ragged = list(sparse), list(dense), list(ragged)
        wanted = [(key, dtype) for key, dtype, *_ in sparse + ragged]
        self._read_together(wanted + [(key, default.dtype) for key, _, default in dense])
        results = by_part(itertools.starmap(self.sparse, sparse))
        results += itertools.starmap(self.dense, dense)
        pairs = []
        for key, dtype, split_dtype in ragged:
            values, lengths = self.ragged(key, dtype)
            pairs.append((values, splits_of(lengths, split_dtype)[: None if self.shape else 0]))
        return results + by_part(pairs)

    def dense(self, key: bytes, shape: Any, default: Array) -> Array:
        if shape is None or None in shape[1:]:
            raise InvalidArgumentError(f"Only the first size of feature {key!r} may be unknown")
        if None in shape:
            return self._padded(key, shape[1:], default)
        if default.size and default.shape != shape:
            raise InvalidArgumentError(
                f"The default of feature {key!r} has shape {list(default.shape)}, not {list(shape)}"
            )
        size = math.prod(shape)
        features, values, lengths = self._column(key, default.dtype)
        if size and lengths.count(size) == len(lengths):
            return values.reshape(self.shape + shape)
        is_held = np.fromiter(map(bool, features), bool, len(features))
        if not (default.size or is_held.all()):
            raise InvalidArgumentError(f"Feature {key!r} is required but could not be found")
        if wrong := set(itertools.compress(lengths, features)) - {size}:
            raise InvalidArgumentError(
                f"Feature {key!r} has {min(wrong)} values, but its shape is {list(shape)}"
            )
        rows = np.empty((len(features), size), default.dtype)
        if default.size:
            rows[:] = default.ravel()
        if size:
            rows[is_held] = values.reshape(-1, size)
        return rows.reshape(self.shape + shape)

    def _padded(self, key: bytes, inner: tuple[int, ...], padding: Array) -> Array:
        values, lengths = self.ragged(key, padding.dtype)
        stride = math.prod(inner)
        if padding.size != 1 or not stride or any(length % stride for length in lengths):
            raise InvalidArgumentError(
                f"Feature {key!r} needs one value to pad with, and a multiple of {stride} values"
            )
        longest = max(lengths, default=0)
        dense = np.full((len(lengths), longest), padding.reshape(()), padding.dtype)
        dense[positions_in_rows(lengths)] = values
        return dense.reshape(*self.shape, longest // stride, *inner)


class _Parse(StringOp):
    sparse_types: tuple[DType, ...]
    dense_shapes: tuple[Shape, ...]
    data_dependent = True

    def parse(
        self, serialized: Array, sparse_keys: Any, dense_keys: Any, defaults: Any, ragged: Any = ()
    ) -> list[Array]:
        sparse = zip(sparse_keys, self.sparse_types, strict=True)
        dense = zip(dense_keys, self.dense_shapes, defaults, strict=True)
        return Batch.of(serialized).tensors(sparse, dense, ragged)

    def shapes(self, batch: tuple[int, ...]) -> list[Shape]:
        """Those of the dense outputs are known, which keeps what follows them static."""
        dense = [None if shape is None else batch + shape for shape in self.dense_shapes]
        before = 3 * len(self.sparse_types)
        return [None] * before + dense + [None] * (len(self.output_dtypes) - before - len(dense))

    def infer(self, serialized: Any, *others: Any) -> list[Shape]:
        return self.shapes(serialized.shape)


@register(
    "ParseExample",
    "serialized: string, names: string, sparse_keys: Nsparse * string, "
    f"dense_keys: Ndense * string, dense_defaults: *Tdense -> {_OUTPUTS.format('Nsparse')}",
    sparse_types=FEATURE_DTYPES,
    Tdense=FEATURE_DTYPES,
)
class ParseExample(_Parse):
    def kernel(self, xp: ArrayNamespace, serialized: Array, names: Array, *lists: Any) -> Any:
        match_shapes("ParseExample", "n", serialized)
        sparse_keys, dense_keys = ([key.item() for key in keys] for keys in lists[:2])
        return self.parse(serialized, sparse_keys, dense_keys, lists[2])


@register(
    "ParseExampleV2",
    "serialized: string, names: string, sparse_keys: string, dense_keys: string, "
    f"ragged_keys: string, dense_defaults: *Tdense -> {_OUTPUTS.format('num_sparse')}, "
    "ragged_values: *ragged_value_types, ragged_row_splits: *ragged_split_types",
    sparse_types=FEATURE_DTYPES,
    Tdense=FEATURE_DTYPES,
    ragged_value_types=FEATURE_DTYPES,
)
class ParseExampleV2(_Parse):
    ragged_value_types: tuple[DType, ...]
    ragged_split_types: tuple[DType, ...]

    def kernel(self, xp: ArrayNamespace, serialized: Array, names: Array, *inputs: Any) -> Any:
        sparse_keys, dense_keys, ragged_keys = (keys.ravel().tolist() for keys in inputs[:3])
        ragged = zip(ragged_keys, self.ragged_value_types, self.ragged_split_types, strict=True)
        return self.parse(serialized, sparse_keys, dense_keys, inputs[3], ragged)


@register(
    "ParseSingleExample",
    f"serialized: string, dense_defaults: *Tdense -> {_OUTPUTS.format('num_sparse')}",
    sparse_types=FEATURE_DTYPES,
    Tdense=FEATURE_DTYPES,
)
class ParseSingleExample(_Parse):
    sparse_keys: tuple[bytes, ...]
    dense_keys: tuple[bytes, ...]

    def kernel(self, xp: ArrayNamespace, serialized: Array, defaults: Any) -> Any:
        match_shapes("ParseSingleExample", "", serialized)
        return self.parse(serialized, self.sparse_keys, self.dense_keys, defaults)
