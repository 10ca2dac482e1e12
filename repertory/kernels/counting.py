"""Finding which bin each value falls in, and counting what each bin gets."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    INTEGER,
    NUMERIC,
    REAL,
    Array,
    ArrayNamespace,
    DType,
)
from repertory.graph.value import Value
from repertory.kernels.layout import index_type


def _bin_count(size: Array) -> int:
    if size.ndim or size < 0:
        raise InvalidArgumentError(f"The number of bins must be a scalar, not negative: {size}")
    return int(size)


def _totals(bins: Array, weights: Array | None, size: int, dtype: DType) -> Array:
    if weights is None:
        return np.bincount(bins, minlength=size).astype(dtype, copy=False)
    totals = np.zeros(size, dtype)
    np.add.at(totals, bins, weights)
    return totals


@register("Bincount", "arr: int32, size: int32, weights: T -> bins: T", T=NUMERIC)
class Bincount(Op):
    """Values of `size` or more are ignored. Empty `weights` stand for ones."""

    static = ("size",)
    fresh = True
    portable = False

    def infer(self, values: Value, size: Value, weights: Value) -> tuple[int, ...]:
        return (_bin_count(size.constant),)

    def kernel(self, xp: ArrayNamespace, values: Array, size: Array, weights: Array) -> Array:
        return self.count_rows(values, 1, _bin_count(size), weights)

    def count_rows(self, values: Array, rows: int, size: int, weights: Array) -> Array:
        """The bins of each row, one after another."""
        if weights.size and weights.shape != values.shape:
            raise InvalidArgumentError(
                f"weights must be empty or have the shape {values.shape}, not {weights.shape}"
            )
        if (values < 0).any():
            raise InvalidArgumentError("The values to count must not be negative")
        matrix = values.reshape(rows, values.size // max(rows, 1))
        is_counted = matrix < size
        bins = (matrix + np.arange(rows)[:, None] * size)[is_counted]
        counted_weights = weights.reshape(matrix.shape)[is_counted] if weights.size else None
        return _totals(bins, counted_weights, rows * size, weights.dtype)


@register(
    "DenseBincount", "input: Tidx, size: Tidx, weights: T -> output: T", T=NUMERIC, Tidx=INDEX
)
class DenseBincount(Bincount):
    """Each row of a matrix is counted by itself."""

    binary_output: bool = False

    def infer(self, values: Value, size: Value, weights: Value) -> tuple[int, ...]:
        return self._shape(values.shape, size.constant)

    def kernel(self, xp: ArrayNamespace, values: Array, size: Array, weights: Array) -> Array:
        shape = self._shape(values.shape, size)
        rows = shape[0] if len(shape) == 2 else 1
        if self.binary_output:
            counts = self.count_rows(values, rows, shape[-1], np.empty(0, np.intp))
            return (counts > 0).astype(weights.dtype).reshape(shape)
        return self.count_rows(values, rows, shape[-1], weights).reshape(shape)

    def _shape(self, given: tuple[int, ...], size: Array) -> tuple[int, ...]:
        if len(given) > 2:
            raise InvalidArgumentError(f"The input must be at most a matrix, not of shape {given}")
        return (*given[:-1], _bin_count(size))


class Binning(Op):
    differentiable = False
    fresh = True
    portable = False


@register(
    "HistogramFixedWidth",
    "values: T, value_range: T, nbins: int32 -> out: dtype",
    T=REAL,
    dtype=index_type("dtype"),
)
class HistogramFixedWidth(Binning):
    """Values outside the range count towards the bins at its ends."""

    static = ("nbins",)

    def infer(self, values: Value, bounds: Value, size: Value) -> tuple[int]:
        return (_bin_count(size.constant),)

    def kernel(self, xp: ArrayNamespace, values: Array, bounds: Array, size: Array) -> Array:
        if not (count := _bin_count(size)) or bounds.shape != (2,) or not bounds[0] < bounds[1]:
            raise InvalidArgumentError("A histogram needs a bin, and a range of [low, high]")
        if np.isnan(values).any():
            raise InvalidArgumentError("Histogram values must not contain NaN")
        low, high = bounds.tolist()
        wide = np.maximum(values, bounds[0]).astype(
            FLOAT64 if bounds.dtype in INTEGER else bounds.dtype
        )
        offsets = (wide - low).astype(FLOAT64)
        bins = np.minimum(offsets / (high / count - low / count), count - 1).astype(np.intp)
        return _totals(bins.ravel(), None, count, self.output_dtypes[0])


@register("Bucketize", "input: T -> output: int32", T=REAL)
class Bucketize(Binning):
    boundaries: tuple[float, ...]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._edges = np.array(self.boundaries, FLOAT32)
        if (self._edges[1:] < self._edges[:-1]).any():
            raise InvalidArgumentError("Expected sorted boundaries")

    def infer(self, x: Value) -> Any:
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        compared = x if x.dtype == FLOAT64 else x.astype(FLOAT32, copy=False)
        return self._edges.searchsorted(compared, side="right").astype(INT32)


@register(
    "UpperBound LowerBound",
    "sorted_inputs: T, values: T -> output: out_type",
    T=REAL | {BOOL},
    out_type=index_type("out_type"),
)
class SearchSorted(Binning):
    def infer(self, rows: Any, values: Any) -> Any:
        if len(rows.shape) != 2 or len(values.shape) != 2 or rows.shape[0] != values.shape[0]:
            raise InvalidArgumentError(
                f"Expected matrices with as many rows, not {rows.shape} and {values.shape}"
            )
        return values.shape

    def kernel(self, xp: ArrayNamespace, rows: Array, values: Array) -> Array:
        side = "right" if self.definition.name == "UpperBound" else "left"
        places = np.empty(self.infer(rows, values), self.output_dtypes[0])
        for index, row in enumerate(rows):
            places[index] = row.searchsorted(values[index], side)
        if side == "left":  # Nothing is less than NaN, which NumPy puts last.
            places[values != values] = 0
        return places
