"""Inverses, linear systems and determinants of the matrices in the last two axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    COMPLEX,
    FLOAT32,
    FLOAT64,
    INEXACT,
    NUMERIC,
    Array,
    ArrayNamespace,
)
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.casts import real_part
from repertory.kernels.elementwise import broadcast_shapes, cast, conj
from repertory.kernels.matmul import batch_matmul

LAPACK_DTYPES = COMPLEX | {FLOAT32, FLOAT64}
MATRIX_FUNCTION = "input: T -> output: T"
_SYSTEM = "matrix: T, rhs: T -> output: T"
_SMALL_TRIANGLE = 48


def matrix_shape(x: Any, *, square: bool = True) -> tuple[int, ...]:
    shape: tuple[int, ...] = x.shape
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise InvalidArgumentError(f"Expected {kind} in the last two axes, but got shape {shape}")
    return shape


def adjoint(x: Value) -> Value:
    result: Value = ops._Einsum([conj(x)], equation="...ij->...ji")
    return result


def triangle(x: Value, *, lower: bool) -> Value:
    result: Value = ops.MatrixBandPart(x, -1, 0) if lower else ops.MatrixBandPart(x, 0, -1)
    return result


def _for_each_matrix(x: Value) -> Any:
    return ops.ExpandDims(ops.ExpandDims(x, -1), -1)


class Lapack(Op):
    """JAX's routines give NaN where these have to raise, so they stay with NumPy."""

    fresh = True
    portable = False


def without_infinities(x: Array) -> tuple[Array, Array]:
    """LAPACK's iterations may never end on a matrix that is not finite, so put zeros in its place.

    The second result is to be added to what comes of each matrix: NaN for those, or else zero.
    """
    is_finite = np.isfinite(x).all(axis=(-2, -1), keepdims=True)
    spoilt = np.where(is_finite, 0, np.nan).astype(x.dtype)
    return x if is_finite.all() else np.where(is_finite, x, 0), spoilt


def _solve(matrix: Array, rhs: Array | None = None) -> Array:
    try:
        return np.linalg.inv(matrix) if rhs is None else np.linalg.solve(matrix, rhs)
    except np.linalg.LinAlgError:
        raise InvalidArgumentError("Input matrix is not invertible: it is singular") from None


@register("MatrixInverse", MATRIX_FUNCTION, T=INEXACT)
class MatrixInverse(Lapack):
    adjoint: bool = False

    def infer(self, x: Value) -> tuple[int, ...]:
        return matrix_shape(x)

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        matrix_shape(x)
        wide = x.astype(np.promote_types(x.dtype, FLOAT32), copy=False)
        return _solve(wide.conj().mT if self.adjoint else wide).astype(x.dtype, copy=False)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        right = batch_matmul(dy, y, self.adjoint, not self.adjoint)
        return (-batch_matmul(y, right, not self.adjoint),)


@register("MatrixSolve _MatrixSolve", _SYSTEM, T=LAPACK_DTYPES)
class MatrixSolve(Lapack):
    """`_MatrixSolve` broadcasts the batch axes."""

    adjoint: bool = False

    def infer(self, matrix: Any, rhs: Any) -> tuple[int, ...]:
        left, right = matrix_shape(matrix), matrix_shape(rhs, square=False)
        must_match = slice(-1) if self.definition.name == "MatrixSolve" else slice(-2, -1)
        if left[must_match] != right[must_match]:
            raise InvalidArgumentError(f"Matrices of shape {left} do not fit a rhs of {right}")
        return (*broadcast_shapes(left[:-2], right[:-2]), *right[-2:])

    def kernel(self, xp: ArrayNamespace, matrix: Array, rhs: Array) -> Array:
        if 0 in (shape := self.infer(matrix, rhs)):
            return np.empty(shape, rhs.dtype)
        return self.solve(matrix.conj().mT if self.adjoint else matrix, rhs)

    def solve(self, matrix: Array, rhs: Array) -> Array:
        return _solve(matrix, rhs)

    def gradient(self, dx: Value, x: Value, matrix: Value, rhs: Value) -> tuple[Value, Value]:
        attrs = {**self.attrs, "adjoint": not self.adjoint}
        d_rhs = x.builder.add(self.definition.name, matrix, dx, **attrs)
        left, right = (x, d_rhs) if self.adjoint else (d_rhs, x)
        d_matrix = -batch_matmul(left, right, False, True)
        return unbroadcast(d_matrix, matrix), unbroadcast(d_rhs, rhs)


def _back_substitute(upper: Array, rhs: Array) -> Array:
    """NumPy has no triangular solver, so halve the system until matrix products do the work."""
    size = upper.shape[-1]
    if size <= _SMALL_TRIANGLE and upper.diagonal(0, -2, -1).all():
        return _solve(np.triu(upper), rhs)  # With nothing below the diagonal, it never pivots.
    if size == 1:
        return rhs / upper
    head, tail = slice(size // 2), slice(size // 2, None)
    last = _back_substitute(upper[..., tail, tail], rhs[..., tail, :])
    first = _back_substitute(
        upper[..., head, head], rhs[..., head, :] - upper[..., head, tail] @ last
    )
    return np.concatenate([first, last], axis=-2)


@register("MatrixTriangularSolve", _SYSTEM, T=LAPACK_DTYPES)
class MatrixTriangularSolve(MatrixSolve):
    """The other triangle is never read."""

    lower: bool = True

    def solve(self, matrix: Array, rhs: Array) -> Array:
        if self.lower == self.adjoint:
            return _back_substitute(matrix, rhs)
        return _back_substitute(matrix[..., ::-1, ::-1], rhs[..., ::-1, :])[..., ::-1, :].copy()

    def gradient(self, dx: Value, x: Value, matrix: Value, rhs: Value) -> tuple[Value, Value]:
        d_matrix, d_rhs = super().gradient(dx, x, matrix, rhs)
        return triangle(d_matrix, lower=self.lower), d_rhs


@register("MatrixDeterminant", MATRIX_FUNCTION, T=LAPACK_DTYPES)
class MatrixDeterminant(Lapack):
    def infer(self, x: Value) -> tuple[int, ...]:
        return matrix_shape(x)[:-2]

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        matrix_shape(x)
        return np.linalg.det(x)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (_for_each_matrix(dy * conj(y)) * ops.MatrixInverse(x, adjoint=True),)


@register("LogMatrixDeterminant", "input: T -> sign: T, log_abs_determinant: T", T=LAPACK_DTYPES)
class LogMatrixDeterminant(Lapack):
    def infer(self, x: Value) -> list[tuple[int, ...]]:
        return [matrix_shape(x)[:-2]] * 2

    def kernel(self, xp: ArrayNamespace, x: Array) -> tuple[Array, Array]:
        matrix_shape(x)
        sign, logarithm = np.linalg.slogdet(x)
        return sign, logarithm.astype(x.dtype)

    def gradient(self, dys: list[Value], ys: list[Value], x: Value) -> tuple[Value]:
        scale = cast(real_part(dys[1]), x.dtype)
        if x.dtype in COMPLEX:  # Then the sign is a phase, which turns as the matrix changes.
            turn = dys[0] * conj(ys[0])
            scale += (turn - conj(turn)) * 0.5
        return (_for_each_matrix(scale) * ops.MatrixInverse(x, adjoint=True),)


@register("Cross", "a: T, b: T -> product: T", T=NUMERIC)
class Cross(Op):
    fresh = True

    def infer(self, a: Any, b: Any) -> Any:
        if a.shape != b.shape or a.shape[-1:] != (3,):
            raise InvalidArgumentError(f"Expected one shape that ends in 3: {a.shape}, {b.shape}")
        return a.shape

    def kernel(self, xp: ArrayNamespace, a: Array, b: Array) -> Array:
        self.infer(a, b)
        return xp.cross(a, b)

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return ops.Cross(conj(b), dy), ops.Cross(dy, conj(a))
