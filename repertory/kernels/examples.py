"""Parsing serialised `tf.train.Example` messages into dense, sparse and ragged tensors."""

from __future__ import annotations

import functools
import itertools
import math
import operator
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
    dtype_name,
)
from repertory.kernels._schema import message_classes
from repertory.kernels.ragged import by_part, positions_in_rows, sparse_rows, splits_of
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.strings import StringOp, items_of
from repertory.mailbox.breathing import breathe

_SCHEMA = """
message BytesList { repeated bytes value = 1; }
message FloatList { repeated float value = 1; }
message Int64List { repeated int64 value = 1; }
message Feature { oneof kind { BytesList string = 1; FloatList float = 2; Int64List int64 = 3; } }
message Features { map<string, Feature> feature = 1; }
message Example { Features features = 1; }
message Steps { repeated Feature feature = 1; }
message FeatureLists { map<string, Steps> entry = 1; }
message SequenceExample { Features context = 1; FeatureLists lists = 2; }
"""
FEATURE_DTYPES = {FLOAT32, INT64, STRING}
_OUTPUTS = (
    "sparse_indices: {0} * int64, sparse_values: *sparse_types, sparse_shapes: {0} * int64, "
    "dense_values: *Tdense"
)


@functools.cache
def messages() -> Any:
    return message_classes("repertory.examples", _SCHEMA)


def parse_messages(serialized: Array, kind: str) -> list[Any]:
    from google.protobuf.message import DecodeError

    if serialized.ndim > 1:
        raise InvalidArgumentError(
            f"Expected serialized to be a scalar or a vector, got shape {serialized.shape}"
        )
    parse, parsed = getattr(messages(), kind).FromString, []
    for text in items_of(serialized):
        try:
            parsed.append(parse(text))
        except DecodeError:
            raise InvalidArgumentError(
                f"Could not parse example input, value: {text!r:.60}. Pass the bytes of a "
                f"serialised tf.train.{kind}."
            ) from None
    return parsed


def name_of(key: bytes) -> str:
    return key.decode(errors="replace")


class Batch:
    """The features of some examples. A lone example gives tensors that have no batch axis."""

    def __init__(self, examples: list[Any], shape: tuple[int, ...]) -> None:
        self.examples, self.shape = examples, shape

    @classmethod
    def of(cls, serialized: Array) -> Batch:
        parsed = parse_messages(serialized, "Example")
        return cls([example.features.feature for example in parsed], serialized.shape)

    def rows(self, key: bytes, dtype: DType) -> list[Any]:
        """Each example's values for a key, or None where it has none."""
        breathe()
        wanted = dtype_name(dtype)
        features: list[Any] = list(map(operator.methodcaller("get", name_of(key)), self.examples))
        values_of = operator.attrgetter(f"{wanted}.value")
        rows = [None if feature is None else values_of(feature)[:] for feature in features]
        for place in [] if all(rows) else [n for n, row in enumerate(rows) if row == []]:
            if (kind := features[place].WhichOneof("kind")) is None:
                rows[place] = None
            elif kind != wanted:
                raise InvalidArgumentError(
                    f"Feature {key!r} holds {kind}, but {wanted} is expected"
                )
        return rows

    def ragged(self, key: bytes, dtype: DType) -> tuple[Array, list[int]]:
        rows = [row or () for row in self.rows(key, dtype)]
        return np.fromiter(itertools.chain.from_iterable(rows), dtype), [len(row) for row in rows]

    def sparse(self, key: bytes, dtype: DType) -> tuple[Array, Array, Array]:
        values, lengths = self.ragged(key, dtype)
        indices, shape = sparse_rows(lengths)
        return (indices, values, shape) if self.shape else (indices[:, 1:], values, shape[1:])

    def tensors(
        self, sparse: Iterable[Any], dense: Iterable[Any], ragged: Iterable[Any] = ()
    ) -> list[Array]:
        """Each argument lists those of the method of its name; `ragged` adds the splits' dtype."""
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
        size, values, fallback = math.prod(shape), [], default.ravel().tolist()
        for row in self.rows(key, default.dtype):
            if row is None and not default.size:
                raise InvalidArgumentError(f"Feature {key!r} is required but could not be found")
            if row is not None and len(row) != size:
                raise InvalidArgumentError(
                    f"Feature {key!r} has {len(row)} values, but its shape is {list(shape)}"
                )
            values += fallback if row is None else row
        return np.fromiter(values, default.dtype, len(values)).reshape(self.shape + shape)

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
