"""Parsing `tf.train.SequenceExample`: a context, and lists that have a feature for each step."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import INT64, Array, ArrayNamespace, DType, Shape
from repertory.kernels.example_columns import name_of, parse_messages
from repertory.kernels.examples import FEATURE_DTYPES, Batch
from repertory.kernels.layout import zeros
from repertory.kernels.ragged import by_part, positions_in_rows, splits_of
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.strings import StringOp

_CONTEXT = (
    "context_sparse_indices: Ncontext_sparse * int64, "
    "context_sparse_values: *context_sparse_types, "
    "context_sparse_shapes: Ncontext_sparse * int64, context_dense_values: *Tcontext_dense"
)
_LISTS = (
    "feature_list_sparse_indices: Nfeature_list_sparse * int64, "
    "feature_list_sparse_values: *feature_list_sparse_types, "
    "feature_list_sparse_shapes: Nfeature_list_sparse * int64, "
    "feature_list_dense_values: *feature_list_dense_types"
)


class _Lists:
    """The feature lists of some examples. A lone example gives tensors that have no batch axis."""

    def __init__(self, parsed: list[Any], shape: tuple[int, ...]) -> None:
        self._examples = [example.lists.entry for example in parsed]
        self._shape = shape

    def _steps(self, key: bytes) -> tuple[Batch, Array]:
        """Every step as an example of its own, and how many each example has."""
        name = name_of(key)
        lists = [lists[name].feature if name in lists else () for lists in self._examples]
        steps = [{name: feature} for features in lists for feature in features]
        return Batch(steps, (len(steps),)), np.array([len(each) for each in lists], INT64)

    def sparse(self, key: bytes, dtype: DType) -> tuple[Array, Array, Array]:
        steps, counts = self._steps(key)
        indices, values, (_, width) = steps.sparse(key, dtype)
        owners = np.stack(positions_in_rows(counts), axis=1)[indices[:, 0]]
        kept = slice(1 - len(self._shape), None)
        shape = np.array([len(counts), counts.max(initial=0), width], INT64)
        return np.column_stack([owners, indices[:, 1]])[:, kept], values, shape[kept]

    def dense(self, key: bytes, dtype: DType, shape: Any, may_lack: bool) -> tuple[Array, Array]:
        if not (may_lack or all(name_of(key) in lists for lists in self._examples)):
            raise InvalidArgumentError(f"Feature list {key!r} is required but could not be found")
        if shape is None or None in shape:
            raise InvalidArgumentError(f"The shape of feature list {key!r} must be known")
        steps, counts = self._steps(key)
        padded = zeros(np, (len(counts), counts.max(initial=0), *shape), dtype)
        padded[positions_in_rows(counts)] = steps.dense(key, shape, np.empty(0, dtype))
        return padded.reshape(self._shape + padded.shape[1:]), counts.reshape(self._shape)

    def ragged(self, key: bytes, dtype: DType, split_dtype: DType) -> tuple[Array, Array, Array]:
        steps, counts = self._steps(key)
        values, lengths = steps.ragged(key, dtype)
        return values, splits_of(counts, split_dtype), splits_of(lengths, split_dtype)


class _Parse(StringOp):
    Ncontext_sparse: int = 0
    Nfeature_list_sparse: int = 0
    Nfeature_list_dense: int = 0
    Tcontext_dense: tuple[DType, ...] = ()
    context_sparse_types: tuple[DType, ...] = ()
    context_dense_shapes: tuple[Shape, ...] = ()
    context_ragged_value_types: tuple[DType, ...] = ()
    context_ragged_split_types: tuple[DType, ...] = ()
    feature_list_sparse_types: tuple[DType, ...] = ()
    feature_list_dense_types: tuple[DType, ...] = ()
    feature_list_dense_shapes: tuple[Shape, ...] = ()
    feature_list_ragged_value_types: tuple[DType, ...] = ()
    feature_list_ragged_split_types: tuple[DType, ...] = ()
    data_dependent = True

    def parse(self, serialized: Array, keys: Any, may_lack: Any, defaults: Any) -> list[Array]:
        """`keys` has the sparse, dense and ragged keys of the context, and then of the lists."""

        def each(*columns: Any) -> Any:
            return zip(*columns, strict=True)

        parsed = parse_messages(serialized, "SequenceExample")
        context = Batch([example.context.feature for example in parsed], serialized.shape)
        results = context.tensors(
            each(keys[0], self.context_sparse_types),
            each(keys[1], self.context_dense_shapes, defaults),
            each(keys[2], self.context_ragged_value_types, self.context_ragged_split_types),
        )
        lists = _Lists(parsed, serialized.shape)
        dense = self.feature_list_dense_types, self.feature_list_dense_shapes, may_lack
        ragged = self.feature_list_ragged_value_types, self.feature_list_ragged_split_types
        for read, features in (
            (lists.sparse, each(keys[3], self.feature_list_sparse_types)),
            (lists.dense, each(keys[4], *dense)),
            (lists.ragged, each(keys[5], *ragged)),
        ):
            results += by_part(read(*feature) for feature in features)
        return results


_TYPES = dict.fromkeys(
    (
        "Tcontext_dense",
        "context_sparse_types",
        "feature_list_sparse_types",
        "feature_list_dense_types",
    ),
    FEATURE_DTYPES,
)


@register(
    "ParseSequenceExampleV2",
    "serialized: string, debug_name: string, context_sparse_keys: string, "
    "context_dense_keys: string, context_ragged_keys: string, feature_list_sparse_keys: string, "
    "feature_list_dense_keys: string, feature_list_ragged_keys: string, "
    "feature_list_dense_missing_assumed_empty: bool, context_dense_defaults: *Tcontext_dense -> "
    f"{_CONTEXT}, context_ragged_values: *context_ragged_value_types, "
    f"context_ragged_row_splits: *context_ragged_split_types, {_LISTS}, "
    "feature_list_dense_lengths: Nfeature_list_dense * int64, "
    "feature_list_ragged_values: *feature_list_ragged_value_types, "
    "feature_list_ragged_outer_splits: *feature_list_ragged_split_types, "
    "feature_list_ragged_inner_splits: *feature_list_ragged_split_types",
    **_TYPES,
)
class ParseSequences(_Parse):
    def kernel(self, xp: ArrayNamespace, serialized: Array, names: Array, *inputs: Any) -> Any:
        *keys, may_lack = (tensor.ravel().tolist() for tensor in inputs[:-1])
        return self.parse(serialized, keys, may_lack, inputs[-1])


@register(
    "ParseSingleSequenceExample",
    "serialized: string, feature_list_dense_missing_assumed_empty: string, "
    "context_sparse_keys: Ncontext_sparse * string, context_dense_keys: Ncontext_dense * string, "
    "feature_list_sparse_keys: Nfeature_list_sparse * string, "
    "feature_list_dense_keys: Nfeature_list_dense * string, "
    f"context_dense_defaults: *Tcontext_dense, debug_name: string -> {_CONTEXT}, {_LISTS}",
    Ncontext_dense=0,
    **_TYPES,
)
class ParseSequence(_Parse):
    def kernel(self, xp: ArrayNamespace, serialized: Array, optional: Array, *inputs: Any) -> Any:
        match_shapes("ParseSingleSequenceExample", ",n", serialized, optional)
        keys = [[key.item() for key in group] for group in inputs[:4]]
        may_lack = [key in optional.tolist() for key in keys[3]]
        results = self.parse(serialized, [*keys[:2], (), *keys[2:], ()], may_lack, inputs[4])
        return results[: len(self.output_dtypes)]
