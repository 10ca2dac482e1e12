"""Ops that take each row along the last axis of a sparse tensor as a set, or as a sequence."""

from __future__ import annotations

import collections
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import (
    FLOAT32,
    INDEX,
    INT32,
    INT64,
    INTEGER,
    STRING,
    Array,
    ArrayNamespace,
)
from repertory.kernels.layout import check_rank
from repertory.kernels.ragged import IrregularOp, check_splits, positions_in_rows
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.sparse import check_bounds, distinct_rows
from repertory.kernels.strings import items_of
from repertory.mailbox.breathing import breathe

_OPERATIONS = {
    "a-b": operator.sub,
    "b-a": lambda a, b: b - a,
    "intersection": operator.and_,
    "union": operator.or_,
}
_RESULT = "result_indices: int64, result_values: T, result_shape: int64"
_SETS = {"T": INTEGER | {STRING}, "set_operation": set(_OPERATIONS)}


def _sparse(name: str) -> str:
    return f"{name}_indices: int64, {name}_values: T, {name}_shape: int64"


class _Rows(NamedTuple):
    shape: tuple[int, ...]
    """Without the last axis."""
    items: dict[tuple[int, ...], list[Any]]


def _dense_rows(x: Array) -> _Rows:
    check_rank(x.shape, 2, "A set")
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).tolist()
    return _Rows(x.shape[:-1], dict(zip(np.ndindex(x.shape[:-1]), rows, strict=True)))


def _sparse_rows(indices: Array, values: Array, shape: Array, *, in_order: bool = False) -> _Rows:
    if match_shapes("A sparse tensor", "nr,n,r", indices, values, shape)["r"] < 2:
        raise InvalidArgumentError(f"Rows need two dimensions, not shape {shape.tolist()}")
    check_bounds(indices, shape)
    if in_order and (distinct_rows(indices)[1] != np.arange(len(indices))).any():
        raise InvalidArgumentError("Sparse indices are repeated or out of order")
    items = collections.defaultdict(list)
    for index, value in zip(indices[:, :-1].tolist(), items_of(values), strict=True):
        items[tuple(index)].append(value)
    return _Rows(tuple(shape[:-1].tolist()), items)


class _OfRows(IrregularOp):
    differentiable = False


class _OfSets(_OfRows):
    validate_indices: bool = True

    def read(self, *parts: Array) -> _Rows:
        if len(parts) == 1:
            return _dense_rows(*parts)
        return _sparse_rows(*parts, in_order=self.validate_indices)


@register("DenseToDenseSetOperation", f"set1: T, set2: T -> {_RESULT}", **_SETS)
@register("DenseToSparseSetOperation", f"set1: T, {_sparse('set2')} -> {_RESULT}", **_SETS)
@register(
    "SparseToSparseSetOperation", f"{_sparse('set1')}, {_sparse('set2')} -> {_RESULT}", **_SETS
)
class SetOperation(_OfSets):
    set_operation: str

    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> list[Array]:
        count = 3 if len(inputs) == 6 else 1
        first, second = self.read(*inputs[:count]), self.read(*inputs[count:])
        if first.shape != second.shape:
            raise InvalidArgumentError(f"Cannot pair sets of {first.shape} and {second.shape}")
        places = sorted({*first.items, *second.items})
        sets = []
        for place in places:
            breathe()
            pair = (set(rows.items.get(place, ())) for rows in (first, second))
            sets.append(sorted(_OPERATIONS[self.set_operation](*pair)))
        lengths = [len(members) for members in sets]
        rows, columns = positions_in_rows(lengths)
        outer = np.array(places, INT64).reshape(-1, len(first.shape))
        return [
            np.column_stack([outer[rows], columns]),
            np.fromiter((item for members in sets for item in members), self.output_dtypes[1]),
            np.array([*first.shape, max(lengths, default=0)], INT64),
        ]


@register("SetSize", f"{_sparse('set')} -> size: int32", T=_SETS["T"])
class SetSize(_OfSets):
    def kernel(self, xp: ArrayNamespace, *sparse: Array) -> Array:
        rows = self.read(*sparse)
        sizes = np.zeros(rows.shape, INT32)
        for place, items in rows.items.items():
            sizes[place] = len(set(items))
        return sizes


def _levenshtein(first: list[Any], second: list[Any]) -> int:
    """A row of the table at a time. Its insertions are a running minimum."""
    shorter, longer = sorted((first, second), key=len)
    items, steps = np.fromiter(longer, object), np.arange(len(longer) + 1)
    costs = steps
    for item in shorter:
        breathe()
        best = costs + 1
        np.minimum(best[1:], costs[:-1] + (items != np.array(item, object)), out=best[1:])
        costs = np.minimum.accumulate(best - steps) + steps
    return int(costs[-1])


@register("EditDistance", f"{_sparse('hypothesis')}, {_sparse('truth')} -> output: float")
class EditDistance(_OfRows):
    normalize: bool = True

    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> Array:
        guesses, truths = _sparse_rows(*inputs[:3]), _sparse_rows(*inputs[3:])
        if len(guesses.shape) != len(truths.shape):
            raise InvalidArgumentError("The hypothesis and the truth must have the same rank")
        distances = np.zeros(np.maximum(guesses.shape, truths.shape), FLOAT32)
        for place in {*guesses.items, *truths.items}:
            truth = truths.items.get(place, [])
            distances[place] = _levenshtein(guesses.items.get(place, []), truth)
            if self.normalize:
                distances[place] /= len(truth)
        return distances


_COUNTED = (
    "weights: output_type -> output_indices: int64, output_values: output_type, "
    "output_dense_shape: int64"
)


@register("DenseCountSparseOutput", f"values: T, {_COUNTED}", T=INDEX)
@register("RaggedCountSparseOutput", f"splits: int64, values: T, {_COUNTED}", T=INDEX)
@register(
    "SparseCountSparseOutput", f"indices: int64, values: T, dense_shape: int64, {_COUNTED}", T=INDEX
)
class CountSparsely(_OfRows):
    """How often each value occurs in each row."""

    minlength: int = -1
    maxlength: int = -1
    binary_output: bool

    def _rows(self, inputs: tuple[Array, ...]) -> tuple[Array, Array, list[int]]:
        """The values, the row of each as a matrix of one column or none, and the count of rows."""
        if len(inputs) == 3:
            indices, values, shape = inputs
            match_shapes(self.definition.name, "nr,n,r", *inputs)
            check_bounds(indices, shape)
            return values, indices[:, : len(shape) > 1], shape[: len(shape) > 1].tolist()
        if len(inputs) == 2:
            splits, values = inputs
            check_splits(splits, values.size)
            return values, positions_in_rows(np.diff(splits))[0][:, None], [len(splits) - 1]
        (values,) = inputs
        if values.ndim not in (1, 2):
            raise InvalidArgumentError(f"Expected a vector or a matrix, not shape {values.shape}")
        indices = np.indices(values.shape, INT64).reshape(values.ndim, -1).T
        return values, indices[:, :-1], list(values.shape[:-1])

    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> list[Array]:
        (values, rows, height), weights = self._rows(inputs[:-1]), inputs[-1]
        if (weights.size and weights.shape != values.shape) or (values < 0).any():
            raise InvalidArgumentError(
                "Values cannot be negative, and need one weight each or none"
            )
        kept = (values.ravel() < self.maxlength) | (self.maxlength < 0)
        indices, ids = distinct_rows(np.column_stack([rows, values.ravel()])[kept].astype(INT64))
        counts = np.full(len(indices), self.binary_output, weights.dtype)
        if not self.binary_output:
            np.add.at(counts, ids, weights.ravel()[kept] if weights.size else 1)
        width = max(indices[:, -1].max(initial=0) + 1, self.minlength)
        width = width if self.maxlength < 0 else self.maxlength
        return [indices, counts, np.array([*height, width], INT64)]
