"""Ragged tensors packed into variants, which is how `tf.map_fn` walks over their rows."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import INDEX, INT64, Array, ArrayNamespace, DType, Tensor, Variant
from repertory.graph.value import Value
from repertory.kernels.containers import VariantVector
from repertory.kernels.layout import check_rank
from repertory.kernels.ragged import IrregularOp, check_nested, splits_of
from repertory.mailbox.breathing import breathe


class RaggedValue(Variant):
    """Without splits, it is just a dense tensor."""

    __slots__ = ("nested", "values")

    def __init__(self, nested: list[Array], values: Array) -> None:
        self.nested, self.values = nested, values

    def __len__(self) -> int:
        return len(self.nested[0]) - 1 if self.nested else len(self.values)

    def row(self, index: int) -> RaggedValue:
        breathe()
        if not self.nested:
            return RaggedValue([], self.values[index, ...])
        start, stop = self.nested[0][index : index + 2]
        inner = []
        for splits in self.nested[1:]:
            inner.append(splits[start : stop + 1] - splits[start])
            start, stop = splits[start], splits[stop]
        return RaggedValue(inner, self.values[start:stop])


class _Packing(IrregularOp):
    Tsplits: DType = INT64
    foldable = False


@register(
    "RaggedTensorToVariant",
    "rt_nested_splits: RAGGED_RANK * Tsplits, rt_dense_values: Tvalues -> encoded_ragged: variant",
    Tsplits=INDEX,
)
class ToVariant(_Packing):
    batched_input: bool

    def infer(self, nested: list[Value], values: Value) -> Any:
        if not self.batched_input:
            return ()
        return (nested[0].shape[0] - 1,) if nested else values.shape[:1]

    def kernel(self, xp: ArrayNamespace, nested: list[Array], values: Array) -> Tensor:
        if nested:
            check_nested(nested, values)
        whole = RaggedValue(nested, values)
        if not self.batched_input:
            return whole
        check_rank(values.shape, 1, "rt_dense_values")
        return VariantVector([whole.row(index) for index in range(len(whole))])


@register(
    "RaggedTensorFromVariant",
    "encoded_ragged: variant -> "
    "output_nested_splits: output_ragged_rank * Tsplits, output_dense_values: Tvalues",
    Tsplits=INDEX,
)
class FromVariant(_Packing):
    input_ragged_rank: int
    output_ragged_rank: int

    def _check(self, item: Any, rank: int) -> RaggedValue:
        is_fit = type(item) is RaggedValue and len(item.nested) == rank
        if not (is_fit and self.input_ragged_rank in (-1, rank)) or self.output_dtypes[
            -1 - rank :
        ] != (
            *[splits.dtype for splits in item.nested],
            item.values.dtype,
        ):
            raise InvalidArgumentError(
                f"The variant is not a ragged tensor of {self.output_dtypes[-1]} with {rank} "
                f"levels of {self.Tsplits} splits"
            )
        return item  # type: ignore[no-any-return]

    def kernel(self, xp: ArrayNamespace, encoded: Tensor) -> list[Array]:
        if type(encoded) is not VariantVector:
            whole = self._check(encoded, self.output_ragged_rank)
            return [*whole.nested, whole.values]
        rank = max(self.output_ragged_rank - 1, 0)
        rows = [self._check(item, rank) for item in encoded.items]
        parts = [row.values for row in rows] or [np.empty(0, self.output_dtypes[-1])]
        if not self.output_ragged_rank:
            return [np.stack(parts) if rows else parts[0]]
        lengths = [[len(row) for row in rows]]
        for level in range(rank):
            lengths.append([*itertools.chain(*(np.diff(row.nested[level]) for row in rows))])
        # An empty row need not have the shape of the others.
        values = np.concatenate([part for part in parts if len(part)] or parts[:1])
        return [*[splits_of(each, self.Tsplits) for each in lengths], values]
