"""Factoring the matrices in the last two axes.

Cholesky and the eigendecomposition read only the lower triangle. TensorFlow's ops share the
gradient between the two triangles; `_Cholesky` and `_Eigh` give it to the one that was read.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.casts import real_part
from repertory.kernels.elementwise import cast, conj
from repertory.kernels.layout import shape_of
from repertory.kernels.linalg import (
    LAPACK_DTYPES,
    MATRIX_FUNCTION,
    Lapack,
    adjoint,
    matrix_shape,
    triangle,
    without_infinities,
)
from repertory.kernels.matmul import batch_matmul


def _diagonal_part(x: Value) -> Any:
    return ops.MatrixBandPart(x, 0, 0)


def _as_row(vector: Value) -> Any:
    return ops.ExpandDims(vector, -2)


def _real(x: Value) -> Value:
    return cast(real_part(x), x.dtype)


def _inverse_gaps(values: Value) -> Any:
    """1 / (values[j] - values[i]) at row i and column j, and zero where they are equal."""
    return ops.DivNoNan(1, _as_row(values) - ops.ExpandDims(values, -1))


class OfHermitian(Lapack):
    def shared_out(self, gradient: Value) -> Any:
        both = gradient + adjoint(gradient)
        if self.definition.name.startswith("_"):
            return triangle(both, lower=True) - _diagonal_part(both) * 0.5
        return both * 0.5


@register("Cholesky _Cholesky", MATRIX_FUNCTION, T=LAPACK_DTYPES)
class Cholesky(OfHermitian):
    """A matrix that is not positive definite gives NaN, or, from `_Cholesky`, an error."""

    def infer(self, x: Value) -> tuple[int, ...]:
        return matrix_shape(x)

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        matrix_shape(x)
        try:
            return np.linalg.cholesky(x)
        except np.linalg.LinAlgError:
            if self.definition.name == "_Cholesky":
                raise InvalidArgumentError("Matrix is not positive definite") from None
        if x.ndim == 2:
            return np.tril(np.full_like(x, np.nan))
        return np.stack([self.kernel(xp, matrices) for matrices in x])

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        middle = triangle(batch_matmul(y, dy, True), lower=True)
        middle -= _diagonal_part(middle) * 0.5
        half_solved = ops.MatrixTriangularSolve(y, middle, adjoint=True)
        return (self.shared_out(ops.MatrixTriangularSolve(y, adjoint(half_solved), adjoint=True)),)


@register("SelfAdjointEigV2 _Eigh", "input: T -> e: T, v: T", T=LAPACK_DTYPES)
class SelfAdjointEig(OfHermitian):
    compute_v: bool = True

    def infer(self, x: Value) -> list[tuple[int, ...]]:
        shape = matrix_shape(x)
        return [shape[:-1], shape if self.compute_v else ()]

    def kernel(self, xp: ArrayNamespace, x: Array) -> tuple[Array, Array]:
        matrix_shape(x)
        if not self.compute_v:
            return np.linalg.eigvalsh(x).astype(x.dtype), np.zeros((), x.dtype)
        values, vectors = np.linalg.eigh(x)
        return values.astype(x.dtype), vectors

    def gradient(self, dys: list[Value], ys: list[Value], x: Value) -> tuple[Value]:
        values, vectors = ys if self.compute_v else x.builder.add(self.definition.name, x)
        left = vectors * _as_row(_real(dys[0]))
        if self.compute_v:
            rotation = _inverse_gaps(values) * batch_matmul(vectors, dys[1], True)
            left += batch_matmul(vectors, rotation)
        return (self.shared_out(batch_matmul(left, vectors, False, True)),)


@register("_Reduced", "x: T, like: T -> y: T", T=LAPACK_DTYPES)
class Reduced(Lapack):
    """Passes on the gradient of a factor, provided that its shape is that of the reduced form."""

    fresh = False

    def infer(self, x: Value, like: Value) -> Any:
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array, like: Array) -> Array:
        if like.shape[-1] != like.shape[-2]:
            raise InvalidArgumentError(
                "With full_matrices, the extra vectors of a matrix that is not square are not "
                "unique, so they have no gradient; set full_matrices=False"
            )
        return x

    def gradient(self, dy: Value, y: Value, x: Value, like: Value) -> tuple[Value]:
        return (dy,)


@register("Qr", "input: T -> q: T, r: T", T=LAPACK_DTYPES)
class Qr(Lapack):
    full_matrices: bool = False

    def infer(self, x: Value) -> list[tuple[int, ...]]:
        *batch, rows, columns = matrix_shape(x, square=False)
        inner = rows if self.full_matrices else min(rows, columns)
        return [(*batch, rows, inner), (*batch, inner, columns)]

    def kernel(self, xp: ArrayNamespace, x: Array) -> Any:
        matrix_shape(x, square=False)
        return np.linalg.qr(x, "complete" if self.full_matrices else "reduced")

    def gradient(self, dys: list[Value], ys: list[Value], x: Value) -> tuple[Value]:
        (dq, dr), (q, r) = dys, ys
        if self.full_matrices:
            q, r = ops._Reduced(q, x), ops._Reduced(r, x)
        # The leading columns alone decide q. Those of a wide matrix beyond them follow from it.
        leading = ops.StridedSlice(shape_of(q), [-1], [0], [1], end_mask=1)
        square, d_square = ops._FitTrailing(r, leading), ops._FitTrailing(dr, leading)
        d_beyond = dr - ops._FitTrailing(d_square, shape_of(r))
        dq += batch_matmul(x, d_beyond, False, True)
        mixed = batch_matmul(square, d_square, False, True) - batch_matmul(dq, q, True)
        lower = triangle(mixed, lower=True) - _diagonal_part(mixed) * 0.5
        scaled = dq + batch_matmul(q, lower + adjoint(lower))
        d_leading = adjoint(ops.MatrixTriangularSolve(square, adjoint(scaled), lower=False))
        return (ops._FitTrailing(d_leading, shape_of(x)) + batch_matmul(q, d_beyond),)


@register("Svd", "input: T -> s: T, u: T, v: T", T=LAPACK_DTYPES)
class Svd(Lapack):
    """The input is `u @ diag(s) @ adjoint(v)`."""

    compute_uv: bool = True
    full_matrices: bool = False

    def infer(self, x: Value) -> list[tuple[int, ...]]:
        *batch, rows, columns = matrix_shape(x, square=False)
        rank = min(rows, columns)
        vectors = [(*batch, n, n if self.full_matrices else rank) for n in (rows, columns)]
        return [(*batch, rank), *(vectors if self.compute_uv else [(), ()])]

    def kernel(self, xp: ArrayNamespace, x: Array) -> tuple[Array, Array, Array]:
        matrix_shape(x, square=False)
        x, spoilt = without_infinities(x)
        if not self.compute_uv:
            unused = np.zeros((), x.dtype)
            return np.linalg.svdvals(x) + spoilt[..., 0], unused, unused.copy()
        u, s, vh = np.linalg.svd(x, self.full_matrices)
        return s + spoilt[..., 0], u + spoilt, vh.conj().mT + spoilt

    def gradient(self, dys: list[Value], ys: list[Value], x: Value) -> tuple[Value]:
        s, u, v = ys if self.compute_uv else ops.Svd(x)
        if self.compute_uv and self.full_matrices:
            s, u, v = (ops._Reduced(factor, x) for factor in ys)
        left = u * _as_row(_real(dys[0]))
        if not self.compute_uv:
            return (batch_matmul(left, v, False, True),)
        _, du, dv = dys
        turn_u, turn_v = batch_matmul(u, du, True), batch_matmul(v, dv, True)
        row, column = _as_row(s), ops.ExpandDims(s, -1)
        skew = (turn_u - adjoint(turn_u)) * row + column * (turn_v - adjoint(turn_v))
        phases = ops.DivNoNan(_diagonal_part(turn_u - conj(turn_u)), row * 2)
        left += batch_matmul(u, _inverse_gaps(s * s) * skew + phases)
        # What lies outside the span of the vectors. For the shorter side there is nothing.
        left += ops.DivNoNan(du - batch_matmul(u, turn_u), row)
        right = ops.DivNoNan(dv - batch_matmul(v, turn_v), row)
        return (batch_matmul(left, v, False, True) + batch_matmul(u, right, False, True),)
