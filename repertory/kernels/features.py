"""Crossing categorical features, and decoding sequences of class scores."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import FLOAT32, FLOATING, INT64, STRING, Array, ArrayNamespace, DType
from repertory.kernels.ragged import sparse_rows
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.strings import StringOp, items_of
from repertory.mailbox.breathing import breathe

_COLUMNS = (
    "indices: N * int64, values: *sparse_types, shapes: N * int64, dense_inputs: *dense_types"
)
_CROSSES = "output_indices: int64, output_values: {}, output_shape: int64"
_DTYPES = {INT64, STRING}
_MULTIPLIER = 0xC6A4A7935BD1E995
_MASK = 2**64 - 1


def _scramble(number: int) -> int:
    product = number * _MULTIPLIER & _MASK
    return product ^ (product >> 47)


def _chain_fingerprints(first: int, second: int) -> int:
    """TensorFlow's own way to combine two fingerprints, which is no part of FarmHash."""
    return _scramble(_scramble(first ^ _MULTIPLIER ^ (_scramble(second) * _MULTIPLIER)))


@register(
    "SparseCross",
    f"{_COLUMNS} -> {_CROSSES.format('out_type')}",
    sparse_types=_DTYPES,
    dense_types=_DTYPES,
    out_type=_DTYPES,
)
@register(
    "SparseCrossV2",
    f"{_COLUMNS}, sep: string -> {_CROSSES.format('string')}",
    sparse_types=_DTYPES,
    dense_types=_DTYPES,
)
class SparseCross(StringOp):
    """For each row, every way to take one feature from each column, joined or hashed."""

    hashed_output: bool = False
    num_buckets: int = 0
    hash_key: int = 0
    data_dependent = True

    def _features(self, tensor: Array) -> list[Any]:
        from farmhash import fingerprint64

        items = items_of(tensor)
        if self.hashed_output:
            return list(map(fingerprint64, items) if tensor.dtype == STRING else items)
        return list(items) if tensor.dtype == STRING else [b"%d" % item for item in items]

    def _column(self, rows: Array, values: Array, count: int) -> list[list[Any]]:
        if (np.diff(rows, prepend=0) < 0).any() or (rows >= count).any():
            raise InvalidArgumentError(f"The rows of a sparse column must ascend in [0, {count})")
        features = self._features(values)
        splits = np.searchsorted(rows, np.arange(count + 1)).tolist()
        return [features[start:end] for start, end in itertools.pairwise(splits)]

    def _hash(self, features: tuple[int, ...]) -> int:
        chained = functools.reduce(_chain_fingerprints, features, self.hash_key & _MASK)
        return chained % (self.num_buckets or 2**63 - 1)

    def kernel(self, xp: ArrayNamespace, *inputs: Any) -> list[Array]:
        indices, values, shapes, dense, *separator = inputs
        for parts in zip(indices, values, shapes, strict=True):
            match_shapes("SparseCross", "n2,n,2", *parts)
        counts = {int(shape[0]) for shape in shapes}
        counts |= {match_shapes("SparseCross", "nk", matrix)["n"] for matrix in dense}
        if len(counts) != 1:
            raise InvalidArgumentError(f"The columns need one batch size, not {sorted(counts)}")
        count = counts.pop()
        columns = [self._column(i[:, 0], v, count) for i, v in zip(indices, values, strict=True)]
        columns += [self._column(np.indices(m.shape)[0].ravel(), m, count) for m in dense]
        join = (separator[0].item() if separator else b"_X_").join
        crosses, lengths = [], [0] * count
        for row, features in enumerate(zip(*columns, strict=True)):
            for choice in itertools.product(*features):
                breathe()
                crosses.append(self._hash(choice) if self.hashed_output else join(choice))
                lengths[row] += 1
        positions, shape = sparse_rows(lengths)
        return [positions, np.fromiter(crosses, self.output_dtypes[1]), shape]


@register(
    "CTCGreedyDecoder",
    "inputs: T, sequence_length: int32 -> "
    "decoded_indices: int64, decoded_values: int64, decoded_shape: int64, log_probability: T",
    T=FLOATING,
)
class GreedyDecoder(StringOp):
    T: DType = FLOAT32
    merge_repeated: bool = False
    blank_index: int = -1
    data_dependent = True

    def kernel(self, xp: ArrayNamespace, logits: Array, lengths: Array) -> list[Array]:
        sizes = match_shapes("CTCGreedyDecoder", "tnc,n", logits, lengths)
        steps, classes = sizes["t"], sizes["c"]
        if not steps or (lengths > steps).any() or not -classes <= self.blank_index < classes:
            raise InvalidArgumentError(
                f"A sequence length or the blank index does not fit logits of {list(logits.shape)}"
            )
        best = logits.argmax(axis=2).T.astype(INT64)
        within = np.arange(steps) < lengths[:, None]
        kept = within & (best != self.blank_index % classes)
        if self.merge_repeated:
            kept &= np.diff(best, prepend=-1) != 0
        indices, shape = sparse_rows(kept.sum(axis=1).tolist())
        scores = -logits.max(axis=2).T.sum(axis=1, where=within, keepdims=True)
        return [indices, best[kept], shape, scores]
