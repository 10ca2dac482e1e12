"""Ops on the diagonals of matrices.

Diagonal `k` lies `k` places above the main one. A band of them is stored as rows, highest first,
each as long as the longest; `align` says where the short ones sit, above and below the main one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.builder import MAX_FOLDED_BYTES
from repertory.graph.op import Op, register
from repertory.graph.tensors import INT64, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.filling import sum_all
from repertory.kernels.layout import (
    Canonical,
    Sizes,
    check_rank,
    index_types,
    read_scalar,
    zero,
    zeros,
)

_ALIGNMENTS = {"LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"}


def _read_range(k: Array) -> tuple[int, int]:
    bounds = k.ravel().tolist()
    if k.ndim > 1 or len(bounds) not in (1, 2) or bounds[0] > bounds[-1]:
        raise InvalidArgumentError(
            f"k must be one diagonal, or [lowest, highest], not {k.tolist()}"
        )
    return bounds[0], bounds[-1]


class Band(NamedTuple):
    low: int
    high: int
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: Sizes, k: Array) -> Band:
        check_rank(shape, 2, "input")
        band = cls(*_read_range(k), *shape[-2:])
        if not all(-band.rows < d < band.columns or d == 0 for d in (band.low, band.high)):
            raise InvalidArgumentError(
                f"A matrix of shape {shape[-2:]} has no diagonal {k.tolist()}"
            )
        return band

    @property
    def longest(self) -> int:
        return min(self.rows + min(self.high, 0), self.columns - max(self.low, 0))

    @property
    def shape(self) -> Sizes:
        count = self.high - self.low + 1
        return (self.longest,) if count == 1 else (count, self.longest)

    def keys(self, align: str) -> Iterator[tuple[Any, Any]]:
        """For each diagonal, its key in the matrix and its key in the stored band."""
        above, below = align.split("_")
        for row, d in enumerate(range(self.high, self.low - 1, -1)):
            length = min(self.rows + min(d, 0), self.columns - max(d, 0))
            is_left = (d >= 0 and above == "LEFT") or (d <= 0 and below == "LEFT")
            span = slice(length) if is_left else slice(self.longest - length, None)
            steps = np.arange(length)
            stored = (..., span) if self.low == self.high else (..., row, span)
            yield (..., steps - min(d, 0), steps + max(d, 0)), stored


class _Banded(Op):
    portable = False
    fresh = True

    @property
    def alignment(self) -> str:
        return str(self.attrs.get("align", "LEFT_LEFT"))

    def write(self, matrix: Array, band: Band, diagonals: Array) -> Array:
        for in_matrix, stored in band.keys(self.alignment):
            matrix[in_matrix] = diagonals[stored]
        return matrix

    def filled(self, shape: Sizes, padding: Array) -> Array:
        read_scalar(padding, "padding_value")
        return np.full(shape, padding)

    def part(self, matrix: Value, k: Value, padding: Any) -> Any:
        return ops.MatrixDiagPartV3(matrix, k, padding, align=self.alignment)

    def replace(self, matrix: Value, diagonals: Value, k: Value) -> Any:
        return ops.MatrixSetDiagV3(matrix, diagonals, k, align=self.alignment)


_PART = "input: T, k: int32, padding_value: T -> diagonal: T"
_DIAG = "diagonal: T, k: int32, num_rows: int32, num_cols: int32, padding_value: T -> output: T"
_SET = "input: T, diagonal: T, k: int32 -> output: T"
_ALIGN = AttrDef("align", "string", "RIGHT_LEFT", frozenset(_ALIGNMENTS))


@register("MatrixDiagPartV2", _PART)
@register("MatrixDiagPartV3", _PART, align=_ALIGN)
class MatrixDiagPart(_Banded):
    static = ("k",)

    def infer(self, x: Value, k: Value, padding: Value) -> Sizes:
        return (*x.shape[:-2], *Band.of(x.shape, k.constant).shape)

    def kernel(self, xp: ArrayNamespace, x: Array, k: Array, padding: Array) -> Array:
        band = Band.of(x.shape, k)
        result = self.filled(x.shape[:-2] + band.shape, padding)
        for in_matrix, stored in band.keys(self.alignment):
            result[stored] = x[in_matrix]
        return result

    def gradient(self, dy: Value, y: Value, x: Value, k: Value, padding: Value) -> Any:
        blank = ops.ZerosLike(x)
        is_padding = self.part(blank, k, np.ones((), x.dtype))
        return self.replace(blank, dy, k), None, sum_all(dy * is_padding)


@register("MatrixDiagV2", _DIAG)
@register("MatrixDiagV3", _DIAG, align=_ALIGN)
class MatrixDiag(_Banded):
    static = ("k", "num_rows", "num_cols")

    def plan(self, shape: Sizes, k: Array, *sizes: Array) -> tuple[Band, Sizes]:
        check_rank(shape, 1, "diagonal")
        low, high = _read_range(k)
        least = (shape[-1] - min(high, 0), shape[-1] + max(low, 0))
        given = (read_scalar(sizes[0], "num_rows"), read_scalar(sizes[1], "num_cols"))
        if given == (-1, -1):
            rows = columns = max(least)
        else:
            rows, columns = (a if b == -1 else b for a, b in zip(least, given, strict=True))
        band = Band(low, high, rows, columns)
        if shape[-len(band.shape) :] != band.shape:
            raise InvalidArgumentError(
                f"Diagonals {low} to {high} of a {rows} by {columns} matrix have shape "
                f"{list(band.shape)}, which is not how {list(shape)} ends"
            )
        return band, (*shape[: -len(band.shape)], rows, columns)

    def infer(self, diagonals: Value, *others: Value) -> Sizes:
        return self.plan(diagonals.shape, *(value.constant for value in others[:3]))[1]

    def kernel(self, xp: ArrayNamespace, diagonals: Array, *others: Array) -> Array:
        band, shape = self.plan(diagonals.shape, *others[:3])
        return self.write(self.filled(shape, others[3]), band, diagonals)

    def gradient(self, dy: Value, y: Value, diagonals: Value, k: Value, *others: Value) -> Any:
        outside = self.replace(dy, ops.ZerosLike(diagonals), k)
        return self.part(dy, k, zero(dy.dtype)), None, None, None, sum_all(outside)


@register("MatrixSetDiagV2", _SET)
@register("MatrixSetDiagV3", _SET, align=_ALIGN)
class MatrixSetDiag(_Banded):
    static = ("k",)

    def band(self, shape: Sizes, diagonals: Sizes, k: Array) -> Band:
        band = Band.of(shape, k)
        if diagonals != (wanted := shape[:-2] + band.shape):
            raise InvalidArgumentError(f"diagonal has shape {list(diagonals)}, not {list(wanted)}")
        return band

    def infer(self, x: Value, diagonals: Value, k: Value) -> Any:
        self.band(x.shape, diagonals.shape, k.constant)
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array, diagonals: Array, k: Array) -> Array:
        return self.write(np.array(x), self.band(x.shape, diagonals.shape, k), diagonals)

    def gradient(self, dy: Value, y: Value, x: Value, diagonals: Value, k: Value) -> Any:
        return self.replace(dy, ops.ZerosLike(diagonals), k), self.part(dy, k, zero(dy.dtype))


@register("MatrixDiag", "diagonal: T -> output: T")
class MainDiag(Op):
    def expand(self, diagonal: Value) -> Any:
        return ops.MatrixDiagV3(diagonal, 0, -1, -1, zero(diagonal.dtype))


@register("MatrixDiagPart", "input: T -> diagonal: T")
class MainDiagPart(Op):
    def expand(self, x: Value) -> Any:
        return ops.MatrixDiagPartV3(x, 0, zero(x.dtype))


@register("MatrixSetDiag", "input: T, diagonal: T -> output: T")
class MainSetDiag(Op):
    def expand(self, x: Value, diagonal: Value) -> Any:
        return ops.MatrixSetDiagV3(x, diagonal, 0)


@register("Diag", "diagonal: T -> output: T")
class Diag(Op):
    portable = False
    fresh = True

    def infer(self, x: Any) -> Sizes:
        check_rank(x.shape, 1, "diagonal")
        return (*x.shape, *x.shape)

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        result = zeros(np, self.infer(x), x.dtype)
        result.reshape(-1)[:: x.size + 1] = x.reshape(-1)
        return result

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops.DiagPart(dy),)


@register("DiagPart", "input: T -> diagonal: T")
class DiagPart(Op):
    def infer(self, x: Any) -> Sizes:
        half: Sizes = x.shape[: len(x.shape) // 2]
        if not half or half + half != x.shape:
            raise InvalidArgumentError(f"Shape {list(x.shape)} is not one shape written twice")
        return half

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        shape = self.infer(x)
        return x.reshape(math.prod(shape), math.prod(shape)).diagonal().reshape(shape)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops.Diag(dy),)


@register(
    "MatrixBandPart",
    "input: T, num_lower: Tindex, num_upper: Tindex -> band: T",
    **index_types("Tindex", default=INT64),
)
class MatrixBandPart(Canonical):
    """A negative count keeps the whole triangle."""

    static = ("num_lower", "num_upper")
    fresh = True

    def mask(self, shape: Sizes, *counts: Array) -> Array:
        check_rank(shape, 2, "input")
        rows, columns = shape[-2:]
        lower, upper = map(read_scalar, counts, self.static)
        if lower > rows or upper > columns:
            raise InvalidArgumentError(
                f"A {rows} by {columns} matrix has no band from -{lower} to {upper}"
            )
        row, column = np.arange(rows)[:, None], np.arange(columns)
        first, last = row - (rows if lower < 0 else lower), row + (columns if upper < 0 else upper)
        return (first <= column) & (column <= last)

    def infer(self, x: Value, lower: Value, upper: Value) -> Any:
        return x.shape

    def canonical(self, x: Value, lower: Value, upper: Value) -> Value | None:
        if math.prod(x.shape[-2:]) > MAX_FOLDED_BYTES:
            return None
        mask = self.mask(x.shape, lower.constant, upper.constant)
        return x if mask.all() else ops.SelectV2(mask, x, zero(x.dtype))

    def kernel(self, xp: ArrayNamespace, x: Array, lower: Array, upper: Array) -> Array:
        return xp.where(self.mask(x.shape, lower, upper), x, zero(x.dtype))

    def gradient(self, dy: Value, y: Value, x: Value, lower: Value, upper: Value) -> tuple[Value]:
        return (ops.MatrixBandPart(dy, lower, upper),)
