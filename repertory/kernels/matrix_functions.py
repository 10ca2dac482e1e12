"""Least squares, banded systems, and the rarer factorisations and functions of matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import COMPLEX, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import broadcast_shapes
from repertory.kernels.extras import NeedsExtra
from repertory.kernels.layout import index_types, read_scalar
from repertory.kernels.linalg import (
    LAPACK_DTYPES,
    MATRIX_FUNCTION,
    Lapack,
    adjoint,
    matrix_shape,
    without_infinities,
)
from repertory.kernels.shape_patterns import expect_shapes
from repertory.kernels.slicing import strided_slice
from repertory.mailbox.breathing import breathe


def _scipy_linalg() -> Any:
    import scipy.linalg

    return scipy.linalg


def _fill_each(function: Callable[..., Any], result: Array, *stacks: Array) -> Array:
    """Set each matrix of `result` from the matrices at its place in the stacks."""
    batch = result.shape[:-2]
    stacks = tuple([np.broadcast_to(x, batch + x.shape[-2:]) for x in stacks])
    for index in np.ndindex(batch) if result.size else ():
        breathe()
        result[index] = function(*[x[index] for x in stacks])
    return result


@register(
    "MatrixSolveLs", "matrix: T, rhs: T, l2_regularizer: double -> output: T", T=LAPACK_DTYPES
)
class LeastSquares(Lapack):
    """Only the `fast` way, by the normal equations, is regularised."""

    fast: bool = True

    def infer(self, matrix: Any, rhs: Any, penalty: Any) -> tuple[int, ...]:
        left, right = matrix_shape(matrix, square=False), matrix_shape(rhs, square=False)
        if left[:-1] != right[:-1]:
            raise InvalidArgumentError(f"Matrices of shape {left} do not fit a rhs of {right}")
        return (*left[:-2], left[-1], right[-1])

    def kernel(self, xp: ArrayNamespace, matrix: Array, rhs: Array, penalty: Array) -> Array:
        self.infer(matrix, rhs, penalty)
        if (ridge := read_scalar(penalty, "l2_regularizer")) < 0:
            raise InvalidArgumentError(f"l2_regularizer must not be negative, but is {ridge}")
        if not self.fast:
            finite, spoilt = without_infinities(matrix)
            cutoff = max(matrix.shape[-2:]) * np.finfo(matrix.dtype).eps
            return (np.linalg.pinv(finite, cutoff) + spoilt) @ rhs
        flipped, is_tall = matrix.conj().mT, matrix.shape[-2] >= matrix.shape[-1]
        gram = flipped @ matrix if is_tall else matrix @ flipped
        gram = gram + ridge * np.eye(gram.shape[-1], dtype=gram.dtype)
        try:
            if is_tall:
                return np.linalg.solve(gram, flipped @ rhs)
            return flipped @ np.linalg.solve(gram, rhs)
        except np.linalg.LinAlgError:
            raise InvalidArgumentError(
                "The matrix is rank deficient; set fast=False, or a positive l2_regularizer"
            ) from None


@register("Eig", "input: T -> e: Tout, v: Tout", T=LAPACK_DTYPES, Tout=COMPLEX)
class Eig(Lapack):
    """A complex matrix's eigenvalues ascend in magnitude. Other orders and phases are LAPACK's."""

    compute_v: bool = True

    def infer(self, x: Any) -> list[tuple[int, ...]]:
        shape = matrix_shape(x)
        return [shape[:-1], shape if self.compute_v else ()]

    def kernel(self, xp: ArrayNamespace, x: Array) -> list[Array]:
        matrix_shape(x)
        if not np.isfinite(x).all():
            raise InvalidArgumentError("Eigenvalues need a matrix that is finite")
        values, vectors = np.linalg.eig(x) if self.compute_v else (np.linalg.eigvals(x), None)
        order = (np.abs(values) * (x.dtype in COMPLEX)).argsort(stable=True)
        columns = 0 if vectors is None else np.take_along_axis(vectors, order[..., None, :], -1)
        results = np.take_along_axis(values, order, -1), columns
        return [np.asarray(result, self.output_dtypes[0]) for result in results]


@register(
    "Lu", "input: T -> lu: T, p: output_idx_type", T=LAPACK_DTYPES, **index_types("output_idx_type")
)
class Lu(NeedsExtra, Lapack):
    def infer(self, x: Any) -> list[tuple[int, ...]]:
        return [matrix_shape(x), x.shape[:-1]]

    def kernel(self, xp: ArrayNamespace, x: Array) -> list[Array]:
        if 0 in matrix_shape(x):
            return [x.copy(), np.zeros(x.shape[:-1], self.output_dtypes[1])]
        places, lower, upper = _scipy_linalg().lu(x, check_finite=False, p_indices=True)
        if not upper.diagonal(0, -2, -1).all():
            raise InvalidArgumentError("Input is not invertible")
        rows = places.reshape(x.shape[:-1]).argsort().astype(self.output_dtypes[1])
        return [np.tril(lower, -1) + upper, rows]


@register("MatrixSquareRoot", MATRIX_FUNCTION, T=LAPACK_DTYPES)
@register("MatrixLogarithm", MATRIX_FUNCTION, T=COMPLEX)
class PrincipalValue(NeedsExtra, Lapack):
    """A real matrix that has no real root gives NaN."""

    def infer(self, x: Any) -> tuple[int, ...]:
        return matrix_shape(x)

    def _of_one(self, matrix: Array) -> Any:
        if not np.isfinite(matrix).all():
            return np.nan
        linalg = _scipy_linalg()
        is_root = self.definition.name == "MatrixSquareRoot"
        result = (linalg.sqrtm if is_root else linalg.logm)(matrix)
        return np.nan if result.dtype.kind == "c" != matrix.dtype.kind else result

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return _fill_each(self._of_one, np.empty(self.infer(x), x.dtype), x)


class _Banded(NeedsExtra, Lapack):
    def infer(self, bands: Any, rhs: Any) -> tuple[int, ...]:
        left, right = matrix_shape(bands, square=False), matrix_shape(rhs, square=False)
        if left[-1] != right[-2] or not self.takes(*left[-2:]):
            raise InvalidArgumentError(f"Bands of shape {left} do not fit a rhs of {right}")
        return (*broadcast_shapes(left[:-2], right[:-2]), *right[-2:])

    def takes(self, count: int, size: int) -> bool:
        raise NotImplementedError

    def diagonals(self, bands: Array) -> dict[int, Array]:
        """Each diagonal, by how far it is above the main one."""
        raise NotImplementedError

    def _solve(self, bands: Array, rhs: Array) -> Any:
        diagonals = self.diagonals(bands)
        below, above = -min(diagonals), max(diagonals)
        packed = np.zeros(bands.shape, bands.dtype)
        for offset, values in diagonals.items():
            packed[above - offset, max(offset, 0) :][: len(values)] = values
        try:
            return _scipy_linalg().solve_banded((below, above), packed, rhs, check_finite=False)
        except np.linalg.LinAlgError:
            return np.nan

    def kernel(self, xp: ArrayNamespace, bands: Array, rhs: Array) -> Array:
        return _fill_each(self._solve, np.empty(self.infer(bands, rhs), rhs.dtype), bands, rhs)


@register("TridiagonalSolve", "diagonals: T, rhs: T -> output: T", T=LAPACK_DTYPES)
class TridiagonalSolve(_Banded):
    """It always pivots. A singular system gives NaN."""

    def takes(self, count: int, size: int) -> bool:
        return count == 3

    def diagonals(self, bands: Array) -> dict[int, Array]:
        return {1: bands[0, :-1], 0: bands[1], -1: bands[2, 1:]}


@register("BandedTriangularSolve", "matrix: T, rhs: T -> output: T", T=LAPACK_DTYPES)
class BandedTriangularSolve(_Banded):
    lower: bool = True
    adjoint: bool = False

    def takes(self, count: int, size: int) -> bool:
        return 0 < count <= size

    def diagonals(self, bands: Array) -> dict[int, Array]:
        if self.lower:
            found = {-depth: band[depth:] for depth, band in enumerate(bands)}
        else:
            found = {rise: band[: len(band) - rise] for rise, band in enumerate(bands[::-1])}
        return {-offset: band.conj() for offset, band in found.items()} if self.adjoint else found


@register(
    "TridiagonalMatMul",
    "superdiag: T, maindiag: T, subdiag: T, rhs: T -> output: T",
    T=LAPACK_DTYPES,
)
class TridiagonalMatMul(Op):
    def expand(self, above: Value, main: Value, below: Value, rhs: Value) -> Any:
        def rows(x: Value, part: slice) -> Value:
            return strided_slice(x, [..., part, slice(None)])

        main = expect_shapes(self, "*,*,*", main, above, below)
        above, main, below = (ops.Conj(adjoint(band)) for band in (above, main, below))
        head, tail = slice(None, -1), slice(1, None)
        blank = ops.ZerosLike(rows(rhs, slice(None, 1)))
        from_next = ops.ConcatV2([rows(above, head) * rows(rhs, tail), blank], -2)
        from_last = ops.ConcatV2([blank, rows(below, tail) * rows(rhs, head)], -2)
        return main * rhs + from_next + from_last
